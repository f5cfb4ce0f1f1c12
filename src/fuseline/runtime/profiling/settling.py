"""Writes what a profile found into the graph: types, constants, decided branches and guards."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fuseline.ir import dims
from fuseline.ir.call_sites import read_only
from fuseline.ir.constants import CONSTANT, ONNX_CONSTANT, is_constant, make_constant
from fuseline.ir.custom import Operators
from fuseline.ir.dims import Application, Dim, Symbol
from fuseline.ir.effects import GUARD, IF, all_within, is_pure
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.ir.objects import Item, ScriptObject, map_leaves
from fuseline.ir.printer import value_names
from fuseline.ir.types import TENSOR, NamedType, TensorType, TupleType, Type
from fuseline.lower.guards import ANYTHING, ASSUMES, FORM, MIDWAY
from fuseline.runtime.profiling.memory_use import MemoryUse
from fuseline.runtime.profiling.pruning import inline_branch, prune
from fuseline.runtime.profiling.recorder import VARIES, Recorder
from fuseline.runtime.profiling.stand_ins import tensor_type
from fuseline.trace import strides, views


@dataclass
class Findings:
    """symbols: those that a type may have. Any other is private to the trace, and leaves its size unknown.
    inputs, forms, state: what the tensor inputs, the other inputs and the changing attributes were taken to be.
    assumptions: conditions on the inputs' sizes, under which the rest holds.
    observed: the values whose types were seen in a run.
    proved_guards: the graph's own guards that follow from those at the entry.
    """

    recorder: Recorder
    symbols: Collection[Symbol]
    inputs: dict[Value, Type] = field(default_factory=dict)
    forms: dict[Value, Item] = field(default_factory=dict)
    state: list[tuple[ScriptObject, str, Item]] = field(default_factory=list)
    assumptions: list[Dim] = field(default_factory=list)
    observed: list[Value] = field(default_factory=list)
    proved_guards: list[Node] = field(default_factory=list)


def settle(graph: Graph, found: Findings, memory: MemoryUse, operators: Operators) -> Graph:
    """Gives a graph of just the guards at the entry."""
    equal, assumptions = _solve(found)
    for guard in found.proved_guards:
        guard.output.replace_uses(guard.inputs[0])
        guard.erase()
    _retype(graph, found, equal, operators)
    for value in found.observed:
        assert value.node is not None
        _guard(value, value.type, {MIDWAY: 1}).insert_after(value.node)
    _fold(graph, found.recorder, memory, operators)
    for node in reversed(list(_nodes(graph))):
        if node.kind in (IF, "onnx::If") and len(blocks := found.recorder.taken.get(node, ())) == 1:
            inline_branch(node, *blocks)
    prune(graph)  # A branch that could not be lowered may still have a constant for its condition.
    for node in reversed(list(_nodes(graph))):
        is_unused = node.block and node.kind != GUARD and not any(value.use_count for value in node.outputs)
        if is_unused and node not in found.recorder.may_fail and is_pure(node) and not operators.names_in([node]):
            node.erase()
    for node in _nodes(graph):
        if node.kind == "prim::TupleConstruct" and isinstance(node.output.type, TupleType):
            node.output.type = replace(node.output.type, elements=tuple(value.type for value in node.inputs))
    entry = _guard_entry(graph, found, assumptions)
    for value, name in value_names(graph).items():  # Inlining repeats names, and a group's inputs must differ.
        value.name = value.name and name
    return entry


def _nodes(graph: Block) -> Iterator[Node]:
    return all_within(graph.nodes)


def _solve(found: Findings) -> tuple[dict[Symbol, Dim], list[Dim]]:
    """The symbols that the model ties to a number or to an earlier symbol, and the assumptions that are left."""
    order = [*dict.fromkeys(size for type in found.inputs.values() for size in getattr(type, "shape", ()))]
    equal: dict[Symbol, Dim] = {}
    for assumed in found.assumptions:
        condition = dims.substitute(assumed, equal)
        if not isinstance(condition, Application) or condition.function != "==":
            continue
        for old, new in (condition.left, condition.right), (condition.right, condition.left):
            is_earlier = isinstance(new, Symbol) and old in order and order.index(new) < order.index(old)
            if isinstance(old, Symbol) and (
                isinstance(new, int) or (is_earlier and dims.interval(new) == old.interval)
            ):
                equal = {symbol: dims.substitute(size, {old: new}) for symbol, size in equal.items()} | {old: new}
    left = dict.fromkeys(dims.substitute(assumed, equal) for assumed in found.assumptions)
    return equal, [condition for condition in left if condition != 1]


def _retype(graph: Graph, found: Findings, equal: dict[Symbol, Dim], operators: Operators) -> None:
    def restated(sizes: Sequence[Dim | None] | None) -> tuple[Dim | None, ...] | None:
        known = (size if size is not None and dims.symbols_of(size) <= found.symbols else None for size in sizes or ())  # type: ignore[operator]
        return None if sizes is None else tuple(None if n is None else dims.substitute(n, equal) for n in known)

    types = found.recorder.types | found.inputs
    for value, type in types.items():
        if isinstance(type, TensorType):
            types[value] = replace(type, shape=restated(type.shape), strides=restated(type.strides))
    for value in found.inputs:
        value.type = types[value]
    for node in _nodes(graph):
        if is_constant(node) and isinstance(node.attrs.get("value"), np.ndarray):
            node.output.type = types.get(node.output) or _array_type(node.attrs["value"], found.recorder.is_functional)
        elif node.kind != GUARD and not is_constant(node):
            for value in (*node.outputs, *(value for body in node.bodies for value in body.inputs)):
                if value in types:
                    value.type = types[value]
                elif isinstance(value.type, TensorType) and not operators.runs(node):
                    value.type = TENSOR  # What the file states, as a trace does of its own call, may not hold of this.


def _array_type(array: Item, is_functional: bool) -> TensorType:
    is_row_major = is_functional or array.flags.c_contiguous
    layout = strides.contiguous(array.shape) if is_row_major else views.array_strides(array)
    return tensor_type(array.dtype, array.shape, layout, is_functional)


def _fold(graph: Graph, recorder: Recorder, memory: MemoryUse, operators: Operators) -> None:
    """A pass gets no weight that it could write to, since the next profile starts from the same ones."""
    values = (value for node in _nodes(graph) if node.kind != GUARD for value in node.outputs)
    frozen = set(filter(memory.is_frozen, values))
    for node in list(_nodes(graph)):
        if is_constant(node):
            if node.output in frozen and type(item := node.attrs.get("value")) in (np.ndarray, list):
                node.attrs["value"] = map_leaves(item, _protected)
            continue
        if node.bodies or node.kind in (GUARD, "prim::GetAttr") or operators.runs(node):
            continue
        if recorder.idle.get(node) and not node.outputs:
            node.erase()
        for value in node.outputs if is_pure(node) else ():
            known = recorder.known.get(value, VARIES)
            if known is not VARIES and (value in frozen or not isinstance(known, (list, np.ndarray))):
                value.replace_uses(
                    _constant(_protected(known), value, recorder.is_functional).insert_before(node).output
                )


def _protected(leaf: Item) -> Item:
    return read_only(leaf) if isinstance(leaf, np.ndarray) else leaf


def _constant(item: Item, value: Value, is_functional: bool) -> Node:
    node = make_constant(item)
    if isinstance(item, np.ndarray):
        node.kind, node.output.type = ONNX_CONSTANT if is_functional else CONSTANT, value.type
    node.output.name = value.name
    return node


def _guard(value: Value, type: Type, attrs: dict[str, Item]) -> Node:
    """A guard that is in no block yet, and that all the users of `value` already go through."""
    uses, guard = value.uses, Node(GUARD, [value], [type], attrs)
    for user, position in uses:
        user.set_input(position, guard.output)
    return guard


def _guard_entry(graph: Graph, found: Findings, assumptions: Sequence[Dim]) -> Graph:
    nodes = [_guard(value, value.type, {}) for value in found.inputs]
    if assumptions:
        nodes[-1].attrs[ASSUMES] = tuple(assumptions)
    nodes += [_guard(value, value.type, {FORM: form}) for value, form in found.forms.items()]
    for owner, name, form in found.state:
        type = form if isinstance(form, Type) else ANYTHING
        nodes.append(holder := Node(CONSTANT, (), [NamedType(owner.script_class.name)], {"value": owner}))
        nodes.append(read := Node("prim::GetAttr", holder.outputs, [type], {"name": name}))
        read.output.name = name  # For the message of a guard that fails.
        nodes.append(Node(GUARD, read.outputs, [type], {FORM: form}))
    entry, first = Graph(), graph.end.next
    values = {value: entry.add_input(value.type, value.name) for value in graph.inputs}
    for node in nodes:
        entry.append(node.insert_before(first).copy(values))
    return entry
