"""A module's state between calls, as the tensors that a handle holds and a form that says what they mean."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from fuseline import trace as t
from fuseline.embed.reasons import refusal
from fuseline.export.modules import attributes_of, leaves_of
from fuseline.ir import dims
from fuseline.ir.dims import Application, Dim, Expr, Shape, Symbol
from fuseline.ir.objects import Item, ScriptObject, map_leaves, memory_owner
from fuseline.lower.lowering import Lowering
from fuseline.lower.state import Slot
from fuseline.trace import numbers, strides, views
from fuseline.trace.context import is_tracing
from fuseline.trace.views import Number, TorchTensor

_MOST_VALUES = 2  # A number that takes more values than this is held as a tensor, and not compiled in.


# A tensor's strides in PyTorch, which decide whether a later reshape is a view. It has each axis from the fastest, and
# its stride over the span of those before it: 0 if it is broadcast, 1, or 2 for any gap. It is empty for row-major.
Layout: TypeAlias = tuple[tuple[int, int], ...]


class StateChanged(Exception):
    """More of the module changes than was known, so every version must be lowered again."""


@dataclass(frozen=True)
class Held:
    """A leaf of the state: the handle's tensor at `place`, the number in it, or its size on `axis`."""

    place: int
    is_number: bool = False
    axis: int | None = None
    layout: Layout = ()


@dataclass
class Form:
    """`slots` has each changing attribute's value, with `Held` for the leaves that are not compiled in.

    Code for one form serves any state with the same `key`. `examples` are the tensors of one such state.
    """

    slots: dict[Slot, Item] = field(default_factory=dict)
    examples: list[t.Example] = field(default_factory=list)

    @property
    def key(self) -> Hashable:
        shapes = [[name or size for name, size in zip(x.symbols, x.array.shape, strict=True)] for x in self.examples]
        return repr((list(self.slots.values()), [x.array.dtype for x in self.examples], shapes))

    def values(self, tensors: Sequence[t.Tensor]) -> dict[Slot, Item]:
        def take(leaf: Item) -> Item:
            if not isinstance(leaf, Held):
                return leaf
            if leaf.axis is not None:
                return tensors[leaf.place].shape[leaf.axis]
            x = tensors[leaf.place]
            return numbers.from_tensor(x) if leaf.is_number else views.wrap(x, _strides_of(x.shape, leaf.layout))

        return {slot: map_leaves(value, take) for slot, value in self.slots.items()}


class ModuleState:
    """Everything starts as a constant. Lowering shows which attributes change, and which of their sizes and numbers."""

    def __init__(self, root: ScriptObject) -> None:
        self._names = dict(attributes_of(root, "", set()))
        self._changing: list[Slot] = []
        self._seen: dict[Hashable, set[Hashable]] = defaultdict(set)
        self._varying: set[Hashable] = set()
        self._shared: list[str] = []
        self._written: list[str] = []

    def first(self) -> Form:
        """Its examples are the state that a new handle has."""
        return self._form({slot: slot.get() for slot in self._changing}, {})[0]

    def after(self, lowering: Lowering, before: Sequence[tuple[str, Item]]) -> tuple[Form, list[t.Tensor]]:
        """The state that a lowered call leaves. `before` is what `leaves` gave for the state that it was given."""
        found = [*lowering.assigned, *lowering.missing]
        found += [self._holder(array) for x, array in lowering.weights if x.base.written or x.steps]
        if fresh := [slot for slot in dict.fromkeys(found) if slot not in self._changing]:
            self._changing += fresh
            raise StateChanged
        values = {slot: lowering.slots[slot] for slot in self._changing}
        tensors = [(name, x) for name, x in self.leaves(values) if isinstance(x, TorchTensor)]
        bases = [x.base for x in {id(x): x for x, _ in lowering.weights}.values()] + [x.base for _, x in tensors]
        self._shared += [name for name, x in tensors if bases.count(x.base) > 1]
        self._written += [name for name, x in before if isinstance(x, TorchTensor) and x.base.written]
        if self._shared and self._written:
            sharer, written = self._shared[0], self._written[0]
            raise refusal([f"attribute '{sharer}' shares memory with another, and '{written}' is written in place"])
        return self._form(values, _equal_symbols(t.current().guards))

    def leaves(self, values: Mapping[Slot, Item]) -> list[tuple[str, Item]]:
        return [leaf for slot, value in values.items() for leaf in leaves_of(value, self._names.get(slot, slot.name))]

    def _holder(self, array: Item) -> Slot:
        holders = [
            slot
            for slot in self._names
            for _, leaf in leaves_of(slot.get(), "")
            if isinstance(leaf, np.ndarray) and memory_owner(leaf) is memory_owner(array)
            if leaf is array or np.may_share_memory(leaf, array)
        ]
        if len(holders) != 1:
            raise refusal(["it writes in place to a tensor of its own that is not just one attribute's"])
        return holders[0]

    def _varies(self, key: Hashable, value: Hashable, most: int) -> bool:
        self._seen[key].add(value)
        if len(self._seen[key]) > most:
            self._varying.add(key)
        return key in self._varying

    def _form(self, values: Mapping[Slot, Item], equal: Mapping[Dim, Dim]) -> tuple[Form, list[t.Tensor]]:
        form, tensors, known = Form(), list[Item](), len(self._varying)
        leaves, held, sizes = self.leaves(values), dict[str, Held](), dict[Dim, Held]()
        for name, x in leaves:
            if isinstance(x, (np.ndarray, TorchTensor)):
                held[name] = Held(len(tensors), layout=_layout_of(x))
                form.examples.append(self._tensor_example(name, x, form.examples, sizes, equal))
                tensors.append(t.Tensor(x.content.value) if isinstance(x, TorchTensor) else x)
            elif isinstance(x, ScriptObject) and not any(slot.holder is x.attributes for slot in self._names):
                raise refusal([f"attribute '{name}' is assigned a new object"])
        for name, x in leaves:
            if isinstance(x, Expr) and (size := sizes.get(dims.substitute(x, equal))):
                held[name] = size
            elif isinstance(x, (Expr, Number)) or (
                type(x) in (int, float) and self._varies(name, repr(x), _MOST_VALUES)
            ):
                held[name], dtype = Held(len(tensors), is_number=True), numbers.dtype_of(x)
                value = 0 if isinstance(x, Number) else dims.traced_value(x) if isinstance(x, Expr) else x
                form.examples.append(t.Example(name, np.array(value, dtype), ()))
                tensors.append(numbers.to_tensor(x, dtype) if is_tracing() else x)
        if len(self._varying) > known:
            raise StateChanged
        names = (name for name, _ in leaves)
        form.slots = {slot: map_leaves(x, lambda leaf: held.get(next(names), leaf)) for slot, x in values.items()}
        return form, tensors

    def _tensor_example(
        self, name: str, x: Item, earlier: Sequence[t.Example], sizes: dict[Dim, Held], equal: Mapping[Dim, Dim]
    ) -> t.Example:
        """Equal sizes share a symbol, which `sizes` keeps track of."""
        if x.dtype.kind == "c":
            raise refusal([f"attribute '{name}' is complex, and only real tensors are kept between calls"])
        symbols: list[str | None] = []
        for axis, size in enumerate(x.shape):
            varies = self._varies((name, len(x.shape), axis), isinstance(size, Expr) or str(size), 1)
            if isinstance(size, Expr):
                first = sizes.setdefault(dims.substitute(size, equal), Held(len(earlier), axis=axis))
                symbols.append(f"{name if first.place == len(earlier) else earlier[first.place].name}_{first.axis}")
            else:
                symbols.append(f"{name}_{axis}" if varies else None)
        array = x if isinstance(x, np.ndarray) else x.array
        if array is None:
            array = np.broadcast_to(np.zeros((), x.dtype), [dims.traced_value(size) for size in x.shape])
        return t.Example(name, array, tuple(symbols))


def _layout_of(x: Item) -> Layout:
    steps = views.observed_strides(x) if isinstance(x, TorchTensor) else tuple(views.array_strides(x))
    layout, span, order = [], dims.product(()), strides.memory_order(steps)
    for axis in reversed(order):
        size, step = x.shape[axis], steps[axis]
        spacing = 1 if size in (0, 1) else 0 if step == 0 else 1 if t.holds(dims.equal(step, span)) else 2
        # A size of 1 may have any stride. For the slowest axis that need not be asked, which saves a version.
        if size in (0, 1) or (spacing == 2 and axis != order[0] and t.holds(dims.equal(size, 1))):
            spacing = 1
        elif spacing:
            span = step * size
        layout.append((axis, spacing))
    agreement = strides.agreement(x.shape, _strides_of(x.shape, tuple(layout)), strides.contiguous(x.shape))
    return () if all(condition == 1 for condition in agreement) else tuple(layout)


def _strides_of(shape: Shape, layout: Layout) -> Shape:
    steps, span = list(strides.contiguous(shape)), dims.product(())
    for axis, spacing in layout:
        steps[axis] = span * spacing
        span = steps[axis] * shape[axis] if spacing else span
    return tuple(steps)


def _equal_symbols(guards: Iterable[Dim]) -> dict[Dim, Dim]:
    """One name for the symbols that guards equate, so that a state has one form however its sizes were spelled."""
    equal: dict[Dim, Dim] = {}
    for guard in guards:
        if isinstance(guard, Application) and guard.function == "==":
            old, new = (equal.get(side, side) for side in (guard.left, guard.right))
            if isinstance(old, Symbol) and isinstance(new, Symbol):
                equal = {symbol: new if name == old else name for symbol, name in equal.items()} | {old: new}
    return equal
