"""What stands for a call's arguments, and for a module's state, while a graph is profiled."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fuseline import trace as t
from fuseline.formats.source import Port
from fuseline.ir.dims import LARGEST_SIZE, Dim, Shape, Symbol
from fuseline.ir.graph import Value
from fuseline.ir.objects import Item, like, map_leaves
from fuseline.ir.types import BOOL, BOOLEAN, FLOAT, FLOAT64, INT, NATIVE_DTYPES, TensorType, Type
from fuseline.lower.guards import ANYTHING, number_type
from fuseline.prims.define import Array
from fuseline.runtime.session import BOUNDED_AXES
from fuseline.runtime.tracer import Tracer
from fuseline.trace import strides, views

_MOST_VALUES = 2  # Each costs a profile and a compilation, so the third is left open.
_MOST_PLACES = 1 << 16


class Variation:
    """The values that earlier profiles of one function have seen in each place."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, set[Hashable]] = defaultdict(set)

    def keeps_changing(self, place: Hashable, value: Hashable) -> bool:
        if len(self._seen) >= _MOST_PLACES:
            self._seen.clear()
        if len(seen := self._seen[place]) <= _MOST_VALUES:
            seen.add(value)
        return len(seen) > _MOST_VALUES


def is_plain_array(item: Item) -> bool:
    return isinstance(item, np.ndarray) and (item.dtype in NATIVE_DTYPES or item.dtype in views.PART_OF)


def tensor_type(dtype: Item, shape: Sequence[Dim | None], layout: Item, is_functional: bool) -> TensorType:
    layout = None if layout is None else tuple(layout)
    return TensorType(dtype, tuple(shape), layout, *(() if is_functional else (False, "cpu")))


class StandIns:
    """Each is an input of the current trace. `knows_strides` is false once one of them may have other strides.

    `tensors` has those made so far, by identity.
    """

    def __init__(self, variation: Variation, is_functional: bool) -> None:
        self.variation, self._is_functional = variation, is_functional
        self.symbols: set[Symbol] = set()  # Those that a type in the profiled graph may have.
        self.knows_strides = True
        self.tensors: dict[int, t.Tensor] = {}

    def symbol(self, stem: str, bound: int | None = None, hint: int | None = None) -> Symbol:
        self.symbols.add(symbol := t.current().symbol(stem, 0, LARGEST_SIZE if bound is None else bound, hint))
        return symbol

    def type_of(self, array: Array, shape: Shape) -> TensorType:
        """The type of `array`, with the sizes of `shape`."""
        actual, layout = tuple(views.array_strides(array)), None
        order = strides.memory_order(actual)
        if self._is_functional or array.flags.c_contiguous:
            layout = strides.contiguous(shape)
        elif shape == array.shape:
            layout = actual
        elif strides.dense(array.shape, order) == actual:
            layout = strides.dense(shape, order)
        return tensor_type(array.dtype, shape, layout, self._is_functional)

    def form_of(self, item: Item, place: Hashable, may_grow: bool) -> Item:
        """As a guard's `form`. With `may_grow`, a size that keeps changing becomes a symbol."""
        numbers = itertools.count()

        def form(leaf: Item) -> Item:
            if not is_plain_array(leaf):
                return leaf if leaf is None or isinstance(leaf, (str, bool)) else number_type(leaf) or ANYTHING
            where = place, next(numbers)
            varies = (may_grow and self.variation.keeps_changing((where, n), x) for n, x in enumerate(leaf.shape))
            shape = (self.symbol("size") if flag else size for flag, size in zip(varies, leaf.shape, strict=True))
            return self.type_of(leaf, tuple(shape))

        whole = map_leaves(item, form)
        outline = map_leaves(whole, lambda leaf: (leaf.dtype, len(leaf.shape or ())) if _is_tensor(leaf) else leaf)
        is_open = ANYTHING in _leaves(whole) or self.variation.keeps_changing(place, repr(outline))
        return ANYTHING if is_open else whole

    def make(self, form: Item) -> Item:
        if isinstance(form, (list, tuple)):
            return like(form, list(map(self.make, form)))
        if isinstance(form, dict):
            return {key: self.make(member) for key, member in form.items()}
        if isinstance(form, TensorType):
            return self._tensor(form)
        if form == INT:
            return t.current().symbol("number", -(2**63), 2**63 - 1)
        if form in (FLOAT, BOOLEAN):
            return views.Number(t.current().graph.add_input(TensorType(FLOAT64 if form == FLOAT else BOOL, ())))
        return form

    def _tensor(self, type: Item) -> t.Tensor:
        is_complex = type.dtype in views.PART_OF
        content = TensorType(views.PART_OF.get(type.dtype, type.dtype), (*type.shape, *[2] * is_complex))
        x = t.Tensor(t.current().graph.add_input(content))
        self.knows_strides &= type.strides is not None
        x = x if self._is_functional else views.wrap(x, type.strides, is_complex)
        return self.tensors.setdefault(id(x), x)


def _is_tensor(form: Item) -> bool:
    return isinstance(form, TensorType)


def _leaves(form: Item) -> Iterator[Item]:
    found: list[Item] = []
    map_leaves(form, found.append)
    return iter(found)


class InputSizes:
    """A size of a tensor input is a symbol if the file declares it dynamic, or if a bound covers it."""

    def __init__(self, arrays: Mapping[Value, Array], ports: Mapping[Value, Port], bounds: Mapping[str, int]) -> None:
        self._arrays = arrays
        covered = [_covered(ports[value], array, bounds) for value, array in arrays.items()]
        self._tracer = Tracer(lambda inputs: ((), None), covered, bounds)

    def types(self, stand_ins: StandIns, allows_symbols: bool) -> dict[Value, Type]:
        tracer, symbols, types = self._tracer, dict[tuple[str, int], Symbol](), dict[Value, Type]()
        examples = tracer.examples(list(self._arrays.values()))
        for value, port, example in zip(self._arrays, tracer.ports, examples, strict=True):
            shape: list[Dim] = list(example.array.shape)
            is_declared = getattr(value.type, "shape", None) is not None
            for axis, (name, size) in enumerate(zip(example.symbols, example.array.shape, strict=True)):
                if allows_symbols and name and (is_declared or tracer.bound_name(port, axis)):
                    if (name, size) not in symbols:
                        symbols[name, size] = stand_ins.symbol(name, example.bounds[axis], size).as_input_axis(axis)
                    shape[axis] = symbols[name, size]
            types[value] = stand_ins.type_of(example.array, tuple(shape))
        return types

    def check_bounds(self) -> None:
        """Once the inputs have their types, which show the sizes that the model fixes."""
        shapes = [value.shape for value in self._arrays]
        self._tracer.check_bounds(list(self._arrays.values()), lambda place, axis: type(shapes[place][axis]) is int)


def _covered(port: Port, array: Array, bounds: Mapping[str, int]) -> Port:
    if port.shape is not None or not bounds:
        return port
    batch = BOUNDED_AXES[0] if BOUNDED_AXES[0] in bounds else None
    return replace(port, shape=tuple(None if axis else batch for axis in range(array.ndim)))
