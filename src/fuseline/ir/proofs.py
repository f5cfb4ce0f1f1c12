"""The types that are proved at each point of a graph, by its guards, its constants and the operators' rules.

A type that the graph merely states, as a trace states every one, proves nothing: another call may differ.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fuseline.errors import FuselineError
from fuseline.ir.alias import AliasAnalysis, is_mutable
from fuseline.ir.constants import CONSTANT, make_constant, type_of_constant
from fuseline.ir.effects import GRAD_OF, GUARD, IF, all_within, assumed_effects, with_contents
from fuseline.ir.graph import Block, Node, Value
from fuseline.ir.inference import infer_types
from fuseline.ir.registry import operator_of
from fuseline.ir.types import (
    BOOLEAN,
    INT,
    INT64,
    TENSOR,
    ListType,
    OptionalType,
    TensorType,
    TupleType,
    Type,
    common,
    contradicts,
    implies,
    refine,
    without_requires_grad,
)

_LIST = "prim::ListConstruct"
_GRAD_MODE = ("prim::Enter", "aten::set_grad_enabled")
_MOST_FLAGS = 3

# A trace computes sizes with these, on integers and on the tensors of rank 0 that it makes of them.
_ARITHMETIC: dict[tuple[str, int], Callable[..., int]] = {
    ("prim::NumToTensor", 1): int,
    ("aten::Int", 1): int,
    ("aten::ScalarImplicit", 1): int,
    ("aten::neg", 1): operator.neg,
    ("aten::add", 2): operator.add,
    ("aten::sub", 2): operator.sub,
    ("aten::add", 3): lambda a, b, alpha: a + alpha * b,
    ("aten::sub", 3): lambda a, b, alpha: a - alpha * b,
    ("aten::mul", 2): operator.mul,
    ("aten::floordiv", 2): operator.floordiv,
    ("aten::floor_divide", 2): operator.floordiv,
}


def unguarded(value: Value) -> Value:
    """The value that guards pass on as `value`."""
    while value.node and value.node.kind == GUARD:
        (value,) = value.node.inputs
    return value


def is_lowered_gradient(node: Node) -> bool:
    condition = node.inputs[0].node if node.kind == IF else None
    return condition is not None and condition.kind == "prim::AutogradAnyNonZero"


class Prover:
    """Tracks each value's proved type along a walk. For a list or tuple that is a `TupleType` of its members'."""

    def __init__(self, graph: Block, aliases: AliasAnalysis) -> None:
        self._graph = graph
        self._aliases = aliases
        self._known: dict[Value, Type] = {}
        self._derived: dict[Value, Type] = {}  # The part of what is known that follows from the value's producer.
        self._written: set[Value] = set()
        self._integers: dict[Value, int | list[int]] = {}
        self._grad_mode_varies = any(inner.kind in _GRAD_MODE for inner in all_within(graph.nodes))

    def walk(self) -> Iterator[Node]:
        """Every node in order. Answers hold for the point just before the node last yielded, which may be erased."""
        return self._walk(self._graph)

    def follows_from_producer(self, value: Value, type: Type) -> bool:
        derived = self._derived.get(unguarded(value))
        return derived is not None and implies(derived, type)

    def _type_of(self, value: Value) -> Type:
        return self._known.get(unguarded(value), TENSOR)

    def _walk(self, block: Block, results: list[Type] | None = None) -> Iterator[Node]:
        before: dict[Value, Type] = {}
        for node in block.nodes:
            yield node
            if node.block is None:
                continue
            if node.kind == GUARD:
                value, type = unguarded(node.output), node.output.type
                known = self._type_of(value)
                if value.block is not block:
                    before.setdefault(value, known)
                if isinstance(type, TensorType):
                    self._learn(value, type if contradicts(type, known) else refine(type, known))
            elif node.bodies:
                yield from self._walk_bodies(node)
            else:
                types = self._result_types(node)
                self._compute_integer(node)
                self._forget_changes(node)
                if types is None and assumed_effects(node).keeps_types:  # It returns the tensor that it wrote to.
                    types = [self._type_of(node.inputs[0])]
                self._derive(node.outputs, types)
        if results is not None:
            results.extend(map(self._type_of, block.outputs))
        for value, known in before.items():
            self._known[value] = common(known, self._type_of(value))  # A block's guards prove nothing after it.

    def _walk_bodies(self, node: Node) -> Iterator[Node]:
        if node.kind not in (IF, GRAD_OF) and not node.subgraph:
            # A write late in a loop's body also precedes the start of the next iteration, so apply it up front.
            for inner in with_contents(node):
                self._forget_changes(inner, trust=False)
        results: list[list[Type]] = [[] for _ in node.bodies]
        for body, types in zip(node.bodies, results, strict=True):
            yield from self._walk(body, types)
        gradients = node.inputs if node.kind == GRAD_OF else ()
        if is_lowered_gradient(node) and node.inputs[0].node:
            gradients = node.inputs[0].node.inputs
        if any(_is_defined(self._type_of(value)) for value in gradients):
            self._derive(node.outputs, results[0])
        elif node.kind == IF:
            self._derive(node.outputs, list(map(common, *results)))

    def _learn(self, value: Value, type: Type) -> None:
        self._known[value] = type
        if self._aliases.has_writers(value):
            self._written.add(value)

    def _derive(self, values: Sequence[Value], types: Sequence[Type] | None) -> None:
        for value, type in zip(values, types or (), strict=False):
            if isinstance(type, TensorType) or (isinstance(type, TupleType) and self._keeps_members(value)):
                if self._grad_mode_varies:
                    type = without_requires_grad(type, True)
                self._learn(value, type)
                self._derived[value] = type

    def _forget_changes(self, node: Node, trust: bool = True) -> None:
        effects = assumed_effects(node)
        if not effects.writes:
            return
        # Writing a tensor that requires a gradient into one that does not makes that one require it too.
        operands = [self._type_of(value) for value in node.inputs if not _is_plain(value.type)]
        spreads = not trust or any(getattr(type, "requires_grad", None) is not False for type in operands)
        if effects.keeps_types and not spreads:
            return
        for value in list(self._written):
            if self._aliases.may_write(node, value):
                for facts in (self._known, self._derived):
                    if value in facts:
                        facts[value] = without_requires_grad(facts[value], False) if effects.keeps_types else TENSOR
                if not effects.keeps_types:
                    self._written.remove(value)

    def _keeps_members(self, container: Value) -> bool:
        if not isinstance(container.type, ListType) or not self._aliases.has_writers(container):
            return True
        for user, position in container.uses:
            effects = assumed_effects(user)
            passed_on = user.bodies or position in (*effects.aliases, *effects.writes, *effects.stores)
            if passed_on and user.kind not in ("prim::ListUnpack", "aten::__getitem__"):
                return False
        return True

    def _result_types(self, node: Node) -> Sequence[Type] | None:
        first = self._type_of(node.inputs[0]) if node.inputs else TENSOR
        if node.kind == CONSTANT and len(node.outputs) == 1:
            actual = type_of_constant(node.attrs.get("value")) or TENSOR
            return [refine(node.output.type, actual)] if isinstance(node.output.type, TensorType) else None
        if node.kind in (_LIST, "prim::TupleConstruct"):
            return [TupleType(tuple(map(self._type_of, node.inputs)))]
        if node.kind in ("prim::ListUnpack", "prim::TupleUnpack"):
            return first.elements if isinstance(first, TupleType) and len(first.elements) == len(node.outputs) else None
        if node.kind in ("aten::__getitem__", "prim::TupleIndex") and isinstance(first, TupleType):
            index, count = self._integers.get(node.inputs[-1]), len(first.elements)
            return [first.elements[index]] if isinstance(index, int) and -count <= index < count else None
        if all(_is_plain(value.type) for value in node.outputs):
            return None
        inputs = [self._stand_in(value) for value in node.inputs]
        return _probe(node, inputs) or _probe_each_flag(node, inputs)

    def _stand_in(self, value: Value) -> Value:
        """A detached copy of `value` for a type rule to read, which states only what has been proved."""
        known, producer = self._type_of(value), value.node
        if isinstance(value.type, TensorType):
            return Value(known if isinstance(known, TensorType) else TENSOR)
        if self._keeps_members(value):
            if value in self._integers:
                return make_constant(self._integers[value]).output
            if producer and producer.kind in (CONSTANT, _LIST):
                return Node(producer.kind, map(self._stand_in, producer.inputs), [value.type], producer.attrs).output
            if isinstance(known, TupleType) and isinstance(value.type, ListType):
                return Node(_LIST, map(Value, known.elements), [value.type]).output
        return Value(_unrefined(value.type))

    def _compute_integer(self, node: Node) -> None:
        if len(node.outputs) != 1:
            return
        result = self._integer_result(node)
        if isinstance(result, list) and self._keeps_members(node.output):
            self._integers[node.output] = result
        if isinstance(result, int) and -(2**63) <= result < 2**63 and not self._aliases.has_writers(node.output):
            self._integers[node.output] = result

    def _integer_result(self, node: Node) -> int | list[int] | None:
        operands: list[Any] = [self._integers.get(unguarded(value)) for value in node.inputs]
        shape = getattr(self._type_of(node.inputs[0]), "shape", None) if node.inputs else None
        try:
            match node.kind, operands:
                case "prim::Constant", []:
                    value = node.attrs.get("value")
                    if isinstance(value, np.ndarray) and value.dtype == INT64 and not value.shape:
                        return int(value)
                    return value if node.output.type == INT else None
                case "aten::size", [_] if shape is not None and all(isinstance(size, int) for size in shape):
                    return list(shape)
                case "aten::size", [_, int(axis)] if shape and isinstance(shape[axis], int):
                    return int(shape[axis])
                case "aten::numel", [_] if shape is not None and all(isinstance(size, int) for size in shape):
                    return int(math.prod(shape))
                case "aten::len", [list(items)]:
                    return len(items)
                case "aten::dim", [_] if shape is not None:
                    return len(shape)
                case "aten::__getitem__", [list(items), int(index)]:
                    return int(items[index])
                case kind, _ if (kind, len(operands)) in _ARITHMETIC and all(type(x) is int for x in operands):
                    return _ARITHMETIC[kind, len(operands)](*operands)
        except (IndexError, ZeroDivisionError):
            pass  # The node would raise, which is for the run to report.
        return None


def _probe(node: Node, inputs: Sequence[Value]) -> Sequence[Type] | None:
    """The types that the node's operator gives for these inputs."""
    types = [TENSOR if isinstance(value.type, TensorType) else value.type for value in node.outputs]
    probe = Node(node.kind, inputs, types, node.attrs)
    definition = operator_of(probe)
    try:
        if definition and definition.members and len(types) == 1 and isinstance(types[0], ListType):
            members = definition.members(probe)
            return None if members is None else [TupleType(tuple(members))]
        return infer_types(probe)
    except FuselineError:
        return None  # The node would raise, which is for the run to report.


def _probe_each_flag(node: Node, inputs: Sequence[Value]) -> Sequence[Type] | None:
    """What holds of the results whichever way each flag that is not constant turns out."""
    flags = [value for value in inputs if value.type == BOOLEAN and value.node is None]
    if not 0 < len(flags) <= _MOST_FLAGS:
        return None
    found = []
    for choice in itertools.product((False, True), repeat=len(flags)):
        settled = {flag: make_constant(truth).output for flag, truth in zip(flags, choice, strict=True)}
        types = _probe(node, [settled.get(value, value) for value in inputs])
        if types is None:
            return None
        found.append(types)
    return [functools.reduce(common, column) for column in zip(*found, strict=True)]


def _is_plain(type: Type) -> bool:
    """Whether a value of this type holds no tensor."""
    return _is_plain(type.element) if isinstance(type, ListType) else not is_mutable(type)


def _is_defined(type: Type) -> bool:
    return isinstance(type, TensorType) and type.dtype is not None and not type.undefined


def _unrefined(type: Type) -> Type:
    """`type` without what it states of the tensors in it."""
    if isinstance(type, (ListType, OptionalType)):
        return dataclasses.replace(type, element=_unrefined(type.element))
    if isinstance(type, TupleType):
        return TupleType(tuple(map(_unrefined, type.elements)))
    return TENSOR if isinstance(type, TensorType) else type
