"""The way out of a partition: what native code must return, and recipes that rebuild the host's values from that."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from fuseline import trace as t
from fuseline.ir.dims import Dim, Expr
from fuseline.ir.objects import Item, ScriptObject, like, members
from fuseline.ir.types import DType
from fuseline.lower.lowering import Lowering
from fuseline.lower.state import Slot
from fuseline.prims.define import Array
from fuseline.trace import Tensor, rows, strides, views
from fuseline.trace.mutation import Base
from fuseline.trace.views import Number, TorchTensor


class Run:
    """One call's native outputs and shared arguments, and what has been made of them so far."""

    __slots__ = ("made", "outputs", "shared")

    def __init__(self, outputs: Sequence[Array], shared: Sequence[Item]) -> None:
        self.outputs, self.shared = outputs, shared
        self.made: dict[object, Item] = {}


Recipe: TypeAlias = Callable[[Run], Item]


@dataclass
class Epilogue:
    """What the host does after a version has run.

    results: the partition's results.
    writes: the place of each shared argument that was written, and of the output that holds its new elements.
    patched: the place of each one of which only a part was written, so that it is better written in place.
    reshapes: the place of each one whose shape changed in place, and what it became.
    only_reads: it changes nothing, and does not depend on which arguments are one and the same.
    is_plain: the native outputs are the one result, or the members of the one tuple, and there is nothing else to do.
    """

    results: list[Recipe] = field(default_factory=list)
    writes: list[tuple[int, int]] = field(default_factory=list)
    patched: list[int] = field(default_factory=list)
    reshapes: list[tuple[int, Recipe]] = field(default_factory=list)
    assignments: list[tuple[Slot, Recipe]] = field(default_factory=list)
    only_reads: bool = False
    is_plain: bool = False


def view_over(root: Array, dtype: DType, offset: int, shape: Sequence[int], steps: Sequence[int]) -> Array:
    """A view of the memory that `root` spans. `offset` counts from its first element, and `steps` are in elements."""
    if 0 in shape:
        return np.empty(shape, dtype)
    reaches = [(size - 1) * stride for size, stride in zip(root.shape, root.strides, strict=True)]
    lowest = root[(*(slice(-1, None) if reach < 0 else slice(1) for reach in reaches), None)].view(np.uint8)
    memory = np.lib.stride_tricks.as_strided(lowest, [sum(map(abs, reaches)) + root.itemsize], [1])
    start = offset * dtype.itemsize - sum(reach for reach in reaches if reach < 0)
    return np.ndarray(shape, dtype, memory, start, [step * dtype.itemsize for step in steps])


def _is_patched(base: Base) -> bool:
    value = base.content.value
    while value.node is not None and value.node.kind in ("fsl::update", "fsl::scatter", "fsl::reshape", "fsl::slice"):
        value = value.node.inputs[0]
    return value is base.initial.value


def _once(recipe: Recipe) -> Recipe:
    """A recipe whose value keeps its identity wherever it appears."""
    return lambda run: run.made[recipe] if recipe in run.made else run.made.setdefault(recipe, recipe(run))


class EpilogueBuilder:
    """`outputs` are the tensors that the traced function returns. `inputs` are the shared arguments as they came in."""

    def __init__(self, lowering: Lowering, inputs: Sequence[Item]) -> None:
        self.outputs: list[Tensor] = []
        self._lowering = lowering
        self._places = {id(item): place for place, item in enumerate(inputs)}
        self._inputs = [(x, x.base, place) for place, x in enumerate(inputs) if isinstance(x, TorchTensor)]
        self._roots: dict[Base, Recipe] = {base: self._shared(place) for _, base, place in self._inputs}
        self._recipes: dict[int, Recipe] = {}
        self._sharers: collections.Counter[Base] = collections.Counter()
        self._bare: list[TorchTensor] = []

    def build(self, results: Sequence[Item], is_last: bool, writable: Collection[int]) -> Epilogue:
        """Unless the partition `is_last`, the host could write to a result, so it must know what that shares.

        Native code may write to the `writable` arguments itself.
        """
        lowering = self._lowering
        self._weights = {x.base: array for x, array in lowering.weights}
        state = [lowering.slots[slot] for slot in lowering.assigned]
        tensors = list({id(x): x for x in self._tensors_in((*results, *state))}.values())
        if not is_last:
            lowering.control.give_up_sealed(tensors)
        self._sharers.update(x.base for x in tensors)
        # The model goes on with these, and their strides decide which of its later reshapes are views.
        self._lasting = {id(x) for x in (self._tensors_in(state) if is_last else tensors)}
        epilogue = Epilogue([self._recipe(value) for value in results])
        epilogue.assignments = list(zip(lowering.assigned, map(self._recipe, state), strict=True))
        for x, base, place in self._inputs:
            if base.written and _is_patched(base):
                epilogue.patched.append(place)
            if place in epilogue.patched and place in writable:
                t.write_back(base.initial, base.content)
            elif base.written:
                epilogue.writes.append((place, self._output(base.content)))
            if x.steps or x.base is not base:
                epilogue.reshapes.append((place, self._recipe(x)))
        returned = results[0] if len(results) == 1 and type(results[0]) is tuple and len(results[0]) > 1 else results
        is_bare = len(returned) == len(self._bare) == len(self.outputs) and all(map(operator.is_, returned, self._bare))
        # The entry cannot tell `f(x, y)` from `f(x, x)`, which only the form does.
        sees_identity = any(id(a) in self._places and id(b) in self._places for a, b in lowering.compared)
        has_more_to_do = epilogue.assignments or epilogue.reshapes or epilogue.patched or sees_identity
        epilogue.only_reads = not (has_more_to_do or epilogue.writes)
        epilogue.is_plain = is_bare and bool(returned) and not has_more_to_do
        return epilogue

    def _tensors_in(self, value: Item) -> Iterator[TorchTensor]:
        if isinstance(value, TorchTensor):
            yield value
        elif not self._is_the_hosts(value):
            if rows.has_rows(value):
                value[:] = rows.expanded(value)
            for member in members(value):
                yield from self._tensors_in(member)

    def _is_the_hosts(self, value: Item) -> bool:
        key = id(value)
        return key in self._places or key in self._lowering.constants or key in self._lowering.state.fixed

    def _output(self, x: Tensor) -> int:
        self.outputs.append(Tensor(x.value))
        return len(self.outputs) - 1

    @staticmethod
    def _shared(place: int) -> Recipe:
        return lambda run: run.shared[place]

    def _recipe(self, value: Item) -> Recipe:
        if id(value) not in self._recipes:
            self._recipes[id(value)] = self._new_recipe(value)
        return self._recipes[id(value)]

    def _new_recipe(self, value: Item) -> Recipe:
        if self._is_the_hosts(value) and not (isinstance(value, TorchTensor) and self._was_reshaped(value)):
            if id(value) in self._places:
                t.current().sees_strides |= isinstance(value, TorchTensor)  # `contiguous` copies only a strided one.
                return self._shared(self._places[id(value)])
            original = self._lowering.constants.get(id(value), value)
            return lambda run: original
        if isinstance(value, TorchTensor):
            return self._tensor(value)
        if isinstance(value, (Expr, Number)):
            place = self._output(t.from_dims(value) if isinstance(value, Expr) else value)
            return lambda run: run.outputs[place].item()
        if isinstance(value, Tensor):
            place = self._output(value)
            return lambda run: run.outputs[place]
        parts = [self._recipe(member) for member in members(value)]
        if isinstance(value, (list, tuple)):
            sample = [] if isinstance(value, list) else tuple.__new__(type(value))
            return _once(lambda run: like(sample, [part(run) for part in parts]))
        if isinstance(value, dict):
            keys = list(value)
            return _once(lambda run: {key: part(run) for key, part in zip(keys, parts, strict=True)})
        if isinstance(value, ScriptObject):
            script_class, named = value.script_class, dict(zip(value.attributes, parts, strict=True))
            return _once(lambda run: ScriptObject(script_class, {name: part(run) for name, part in named.items()}))
        return lambda run: value

    def _was_reshaped(self, x: TorchTensor) -> bool:
        return bool(x.steps) or (x.base not in self._roots and x.base not in self._weights)

    def _tensor(self, x: TorchTensor) -> Recipe:
        base = x.base
        is_shared = base in self._weights or base in self._roots or self._sharers[base] > 1
        t.current().sees_strides |= base in self._roots
        layout = views.observed_strides(x) if id(x) in self._lasting else strides.contiguous(x.shape)
        keeps_strides = not strides.agree(x.shape, layout, strides.contiguous(x.shape))
        if not (is_shared or keeps_strides) or not views.has_true_strides(x):
            return self._own_output(x)
        if base in self._weights:
            weight, geometry = self._weights[base], (x.offset, *x.shape, *x.strides)
            if all(isinstance(number, int) for number in geometry):
                view = self._view(x, lambda run: weight)(Run((), ()))
                self._lowering.state.adopt(view)
                return lambda run: view
            return self._view(x, lambda run: weight)
        if base not in self._roots:
            if not views.has_dense_base(x):
                return self._own_output(x)
            memory = self._output(t.transpose(base.content, strides.memory_order(base.strides)))
            self._roots[base] = lambda run: run.outputs[memory]
        return self._view(x, self._roots[base])

    def _own_output(self, x: TorchTensor) -> Recipe:
        place, dtype = self._output(x.content), x.dtype
        if x.is_complex:
            return _once(lambda run: run.outputs[place].view(dtype)[..., 0])
        self._bare.append(x)
        return lambda run: run.outputs[place]

    def _view(self, x: TorchTensor, root: Recipe) -> Recipe:
        dtype, rank, geometry = x.dtype, x.rank, self._sizes([x.offset, *x.shape, *x.strides])

        def make(run: Run) -> Array:
            offset, *rest = geometry(run)
            return view_over(root(run), dtype, offset, rest[:rank], rest[rank:])

        return _once(make)

    def _sizes(self, sizes: list[Dim]) -> Recipe:
        if all(isinstance(size, int) for size in sizes):
            return lambda run: sizes
        place = self._output(t.from_dims(sizes))
        return lambda run: run.outputs[place].tolist()
