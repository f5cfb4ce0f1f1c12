"""Lowering a module's whole call for export, with the tensors that it keeps between calls as inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.export import trace_for_export
from fuseline.export.examples import Dynamic, make_examples
from fuseline.formats.source import Port
from fuseline.ir import dims
from fuseline.ir.dims import Expr, Symbol
from fuseline.ir.graph import Graph
from fuseline.ir.objects import Item, ScriptFunction, ScriptObject, map_leaves
from fuseline.lower.lowering import Lowering
from fuseline.lower.replan import History, Replan
from fuseline.lower.state import Slot, State
from fuseline.trace import numbers, rows, views
from fuseline.trace.views import Number, TorchTensor

_MOST_ATTEMPTS = 8


def leaves_of(value: Item, name: str) -> Iterator[tuple[str, Item]]:
    if isinstance(value, (list, tuple, dict)):
        if isinstance(value, list) and rows.has_rows(value):
            value[:] = rows.expanded(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves_of(item, f"{name}.{key}")
    else:
        yield name, value


def attributes_of(module: ScriptObject, prefix: str, seen: set[int]) -> Iterator[tuple[Slot, str]]:
    seen.add(id(module))
    for name, value in module.attributes.items():
        yield Slot(module.attributes, name), prefix + name
        if isinstance(value, ScriptObject) and id(value) not in seen:
            yield from attributes_of(value, f"{prefix}{name}.", seen)


def _tensor(leaf: Item, name: str) -> t.Tensor:
    if isinstance(leaf, TorchTensor):
        return t.Tensor(leaf.content.value)
    if not isinstance(leaf, (Number, Expr, int, float)):
        raise UnsupportedError(f"cannot export '{name}': it is a {type(leaf).__name__}, not a tensor")
    return numbers.to_tensor(leaf, numbers.dtype_of(leaf))


class _MethodTracer:
    """Traces a method, with the module's changing attributes as inputs and outputs.

    `before` has those attributes' values at the start of the call, with an `Example` in place of each tensor. Tracing
    fills `after` in the same way, for the attributes that the call assigned or wrote.
    """

    def __init__(self, owner: ScriptObject, function: ScriptFunction, args: Sequence[Item]) -> None:
        self.owner, self.function, self.args = owner, function, args
        self.paths = dict(attributes_of(owner, "", set()))
        self.before: dict[Slot, Item] = {}
        self.after: dict[Slot, Item] = {}
        self.output_names: list[str] = []
        self._history = History()

    def trace(self, inputs: Sequence[t.Example], for_export: bool = False) -> Graph:
        state = [
            leaf for value in self.before.values() for _, leaf in leaves_of(value, "") if isinstance(leaf, t.Example)
        ]
        for _ in range(_MOST_ATTEMPTS):
            try:
                return (trace_for_export if for_export else t.trace_function)(self._lower, [*inputs, *state])
            except Replan:
                continue
        raise UnsupportedError("cannot export the model: what its tensors share memory with depends on data")

    def _lower(self, tensors: list[t.Tensor]) -> list[t.Tensor]:
        state, given = State(), iter(tensors)
        state.adopt(self.owner)
        symbols = {size: size for x in tensors for size in x.shape if isinstance(size, Symbol)}

        def take(leaf: Item) -> Item:
            if isinstance(leaf, (np.ndarray, t.Example)):
                return views.wrap(next(given))
            return dims.substitute(leaf, symbols) if isinstance(leaf, Expr) else leaf

        lowering, args = Lowering(state, self._history), map_leaves(list(self.args), take)
        lowering.slots = {slot: map_leaves(value, take) for slot, value in self.before.items()}
        lowering.homes.settle(args, t.current().graph)
        starts = {slot: [leaf for _, leaf in leaves_of(value, "")] for slot, value in lowering.slots.items()}
        results = lowering.enter(self.function.graph, [self.owner, *args], {})
        if lowering.missing or not lowering.assigned.keys() <= self.paths.keys():
            raise UnsupportedError("cannot export the model: it changes an attribute in a way that cannot be followed")
        self.after = {slot: lowering.slots[slot] for slot in lowering.assigned}
        for slot, leaves in starts.items():
            if any(isinstance(x, TorchTensor) and x.base.written for x in leaves):
                self.after[slot] = lowering.slots[slot]
        for x, array in lowering.weights:
            if x.base.written:
                holders = [slot for slot in self.paths if slot.get() is array]
                if len(holders) != 1:
                    raise UnsupportedError("cannot export the model: it writes to a tensor that is not one attribute's")
                self.after.setdefault(holders[0], x)
        returned = leaves_of(results[0] if len(results) == 1 else results, "output")
        outputs = {name: _tensor(leaf, name) for name, leaf in returned if leaf is not None}
        for slot in self.before:
            kept = leaves_of(lowering.slots[slot], self.paths[slot])
            outputs |= {f"{name}.next": _tensor(x, name) for name, x in kept if isinstance(x, (TorchTensor, Number))}
        self.output_names = list(outputs)
        self.after = {slot: self._describe(slot, value) for slot, value in self.after.items()}
        return list(outputs.values())

    def _describe(self, slot: Slot, value: Item) -> Item:
        names = (name for name, _ in leaves_of(value, self.paths[slot]))

        def describe(leaf: Item) -> Item:
            name = next(names)
            if not isinstance(leaf, (TorchTensor, Number)):
                return leaf
            if not isinstance(leaf, TorchTensor) or leaf.is_complex:
                raise UnsupportedError(f"cannot export attribute '{name}': only real tensors can be kept between calls")
            labels = (
                None if isinstance(size, int) else size.name if isinstance(size, Symbol) else f"{name}_{axis}"
                for axis, size in enumerate(leaf.shape)
            )
            return t.Example(
                name, np.zeros([dims.traced_value(size) for size in leaf.shape], leaf.dtype), tuple(labels)
            )

        return map_leaves(value, describe)


def _examples_in(state: Mapping[Slot, Item]) -> dict[str, t.Example]:
    return {x.name: x for value in state.values() for _, x in leaves_of(value, "") if isinstance(x, t.Example)}


def _with_growing_axes(example: Item, later: Mapping[str, t.Example]) -> Item:
    """`example`, dynamic along each axis that the next call resizes, as it does a cache of keys."""
    if not isinstance(example, t.Example) or example.name not in later:
        return example
    array = later[example.name].array
    if (array.dtype, array.ndim) != (example.array.dtype, example.array.ndim):
        raise UnsupportedError(f"cannot export attribute '{example.name}': its rank or dtype changes between calls")
    sizes = enumerate(zip(example.symbols, example.array.shape, array.shape, strict=True))
    return replace(example, symbols=tuple(s if a == b else f"{example.name}_{axis}" for axis, (s, a, b) in sizes))


def trace_method(
    owner: ScriptObject, function: ScriptFunction, names: Sequence[str], args: list[Item], dynamic: Dynamic
) -> tuple[Graph, list[str]]:
    """The graph to write, and its outputs' names. The module is left as it was."""
    leaves = [leaf for name, value in zip(names, args, strict=True) for leaf in leaves_of(value, name)]
    arrays: dict[str, Any] = {name: leaf for name, leaf in leaves if isinstance(leaf, np.ndarray)}
    inputs = make_examples([Port(name) for name in arrays], list(arrays.values()), dynamic, names)
    tracer = _MethodTracer(owner, function, args)
    graph = tracer.trace(inputs, for_export=True)
    if not _examples_in(tracer.after):
        return graph, tracer.output_names
    first = graph, tracer.output_names
    while tracer.after.keys() - tracer.before.keys():
        tracer.before = tracer.after | tracer.before
        tracer.trace(inputs)
    later = _examples_in(tracer.after)
    if not later:  # Only the first call sets tensors, so they are a cache and not state.
        return first
    tracer.before = {
        slot: map_leaves(value, lambda x: _with_growing_axes(x, later)) for slot, value in tracer.before.items()
    }
    return tracer.trace(inputs, for_export=True), tracer.output_names
