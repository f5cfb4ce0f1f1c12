"""Patterns, written as graphs or as Python functions over `op`, and the search for their matches."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fuseline.errors import GraphError
from fuseline.ir.constants import is_constant, same_attribute
from fuseline.ir.graph import Graph, Node, Value, in_order
from fuseline.ir.registry import VERSION, operator_of
from fuseline.ir.sealed import is_array, opened
from fuseline.ir.types import FLOATS, TENSOR, TensorType, contradicts

LITERAL = "pattern::Literal"  # A Python constant in an input's place.
_TOLERANCE = 1e-6

Bindings: TypeAlias = dict[Value | Node, Any]  # From a pattern's values and nodes to the graph's.
Goals: TypeAlias = tuple[tuple[Value, Value], ...]  # Pairs of a pattern's value and the graph's, still to match.

_built: ContextVar[list[Node]] = ContextVar("built")


@contextmanager
def recording() -> Iterator[list[Node]]:
    """Collects the nodes that `op` builds. They are in no block."""
    nodes: list[Node] = []
    token = _built.set(nodes)
    try:
        yield nodes
    finally:
        _built.reset(token)


class Operators:
    """`op.aten.add(x, y, 1)` builds a node and returns its result, or with `_outputs=n` a tuple of `n` results."""

    def __init__(self, path: tuple[str, ...] = ()) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Operators:
        if name.startswith("__") and not self._path:
            raise AttributeError(name)
        return Operators((*self._path, name))

    def __call__(self, *inputs: Any, _outputs: int | None = None, **attrs: Any) -> Any:
        if len(self._path) != 2:
            raise GraphError(f"an operator is written op.DOMAIN.NAME, not {'.'.join(('op', *self._path))}")
        values = [x if isinstance(x, Value) else _build(LITERAL, (), 1, {"value": x}).output for x in inputs]
        node = _build("::".join(self._path), values, 1 if _outputs is None else _outputs, attrs)
        return node.output if _outputs is None else node.outputs


op = Operators()


def _build(kind: str, inputs: Sequence[Value], results: int, attrs: dict[str, Any]) -> Node:
    node = Node(kind, inputs, [TENSOR] * results, attrs)
    _built.get([]).append(node)
    return node


@dataclass(frozen=True)
class Match:
    """One occurrence of a pattern. `match["x"]` is the value, or the attribute, that the pattern calls `x`."""

    captures: dict[str, Any]
    root: Node  # The node that matched the pattern's last node.
    nodes: tuple[Node, ...]  # In the order of the graph, without the constants.
    outputs: tuple[Value, ...]  # The values to replace.
    bindings: Bindings

    @property
    def anchor(self) -> Node:
        """The match's last node. The replacement goes just before it."""
        return self.nodes[-1]

    def __getitem__(self, name: str) -> Any:
        if name not in self.captures:
            raise GraphError(f"the pattern captures no '{name}'; it has {', '.join(self.captures)}")
        return self.captures[name]


class Pattern:
    """A graph to look for. As a `Graph` it must state every attribute; as a function, only those that matter."""

    def __init__(self, source: Graph | Callable[..., Any]) -> None:
        self.exact = isinstance(source, Graph)
        if isinstance(source, Graph):
            self.inputs, self.outputs, self.nodes = source.inputs, source.outputs, list(source.nodes)
        else:
            self.inputs = tuple(Value(TENSOR, name) for name in inspect.signature(source).parameters)
            with recording():
                results = source(**{value.name: value for value in self.inputs})
            self.outputs = tuple(results) if isinstance(results, (tuple, list)) else (results,)
            self.nodes = []
        if not self.outputs or not all(isinstance(value, Value) and value.node for value in self.outputs):
            raise GraphError("a pattern must return results of its own operators")
        for value in self.outputs:
            self._collect(value)
        if any(node.bodies for node in self.nodes):
            raise GraphError("a pattern cannot hold blocks or groups")
        members = set(self.nodes)
        self.sinks = [
            node
            for node in reversed(self.nodes)
            if not any(use.node in members for value in node.outputs for use in value.uses)
            and (not is_constant(node) or node.output in self.outputs)
        ]
        self.root = self.sinks[0]
        self.named = [
            value for value in (*self.inputs, *(x for node in self.nodes for x in node.outputs)) if value.name
        ]
        self.named = [value for value in self.named if value.node or value.use_count or self._is_attribute(value)]
        self._routes = self._plan_routes()
        # A quick test that most nodes fail: for each of these sets, an operand of the root has one of its kinds.
        self.operand_kinds = [{x.node.kind} for x in self.root.inputs if x.node and x.node.kind != LITERAL]

    def _is_attribute(self, value: Value) -> bool:
        pending = [attribute for node in self.nodes for attribute in node.attrs.values()]
        for attribute in pending:
            if isinstance(attribute, (list, tuple)):
                pending.extend(attribute)
        return any(attribute is value for attribute in pending)

    def _collect(self, value: Value) -> None:
        if value.node and value.node not in self.nodes:
            for source in value.node.inputs:
                self._collect(source)
            self.nodes.append(value.node)

    def _plan_routes(self) -> list[tuple[Value, list[Node]]]:
        """For each further sink, a value that is bound by then and the nodes that lead from it to the sink."""
        bound = set(_ancestry(self.root))
        routes = []
        pending = self.sinks[1:]
        while pending:
            found = (
                (value, path)
                for sink in pending
                for value, path in _ancestry(sink).items()
                if value in bound and not _is_constant_or_literal(value.node)
            )
            route = min(found, key=lambda route: len(route[1]), default=None)
            if route is None:
                raise GraphError("the parts of a pattern must be connected through its values")
            routes.append(route)
            pending.remove(route[1][-1])
            bound.update(_ancestry(route[1][-1]))
        return routes

    def matches(self, root: Node) -> Iterator[Match]:
        """Every way in which the pattern fits with its last node at `root`."""
        for partial in self._match_node(self.root, root, (), {}):
            for bindings in self._match_sinks(0, partial):
                nodes = {
                    bindings[node] for node in self.nodes if node in bindings and not _is_constant_or_literal(node)
                } | {root}
                if all(node.block is root.block for node in nodes):
                    captures = {value.name: bindings[value] for value in self.named if value in bindings}
                    outputs = tuple(bindings[value] for value in self.outputs)
                    yield Match(captures, root, tuple(in_order(nodes)), outputs, bindings)

    def _match_sinks(self, done: int, bindings: Bindings) -> Iterator[Bindings]:
        if done == len(self._routes):
            yield bindings
            return
        start, path = self._routes[done]
        for candidate in _follow([bindings[start]], path):
            for extended in self._match_node(path[-1], candidate, (), bindings):
                yield from self._match_sinks(done + 1, extended)

    def _match_node(self, wanted: Node, node: Node, goals: Goals, bindings: Bindings) -> Iterator[Bindings]:
        if wanted.kind != node.kind or len(wanted.inputs) != len(node.inputs) or node.bodies:
            return
        if len(wanted.outputs) != len(node.outputs):
            return
        if (self.exact or wanted in self.sinks) and not is_constant(node) and any(x is node for x in bindings.values()):
            return
        bindings = {**bindings, wanted: node, **dict(zip(wanted.outputs, node.outputs, strict=True))}
        if not self._match_attributes(wanted, node, bindings):
            return
        yield from self._match_values((*zip(wanted.inputs, node.inputs, strict=True), *goals), bindings)
        if not self.exact and len(node.inputs) == 2 and node.inputs[0] is not node.inputs[1]:
            operator = operator_of(node)
            if operator and operator.commutative:
                yield from self._match_values((*zip(wanted.inputs, node.inputs[::-1], strict=True), *goals), bindings)

    def _match_values(self, goals: Goals, bindings: Bindings) -> Iterator[Bindings]:
        for done, (wanted, value) in enumerate(goals, 1):
            if wanted in bindings:
                if bindings[wanted] is not value and not _equal_constants(wanted, bindings[wanted], value):
                    return
            elif wanted.node is None:
                if (
                    wanted.type != TENSOR
                    and isinstance(wanted.type, TensorType)
                    and contradicts(wanted.type, value.type)
                ):
                    return
                bindings = {**bindings, wanted: value}
            elif value.node is None:
                return
            elif wanted.node.kind == LITERAL:
                if not is_constant(value.node) or not _is_literal(
                    value.node.attrs.get("value"), wanted.node.attrs["value"]
                ):
                    return
                bindings = {**bindings, wanted.node: value.node}
            else:
                if wanted.node.outputs.index(wanted) == value.node.outputs.index(value):
                    yield from self._match_node(wanted.node, value.node, goals[done:], bindings)
                return
        yield bindings

    def _match_attributes(self, wanted: Node, node: Node, bindings: Bindings) -> bool:
        if self.exact and not node.attrs.keys() - {VERSION} <= wanted.attrs.keys():
            return False
        return all(_match_attribute(value, node.attrs.get(key), bindings) for key, value in wanted.attrs.items())


def _is_constant_or_literal(node: Node | None) -> bool:
    return node is not None and (node.kind == LITERAL or is_constant(node))


def _ancestry(sink: Node) -> dict[Value, list[Node]]:
    """Every value that matching `sink` binds, with a shortest path of nodes from it to `sink`."""
    paths: dict[Value, list[Node]] = {}
    pending = [[sink]]
    for path in pending:
        for value in path[0].inputs:
            if value not in paths:
                paths.update(dict.fromkeys(value.node.outputs if value.node else [value], path))
                if value.node:
                    pending.append([value.node, *path])
    return paths


def _follow(values: Sequence[Value], path: Sequence[Node]) -> Iterator[Node]:
    for value in values:
        for user, _ in value.uses:
            if user.kind == path[0].kind:
                yield from _follow(user.outputs, path[1:]) if path[1:] else [user]


def _equal_constants(wanted: Value, a: Any, b: Value) -> bool:
    """Whether two constants of the graph can both stand for one constant of the pattern."""
    if not is_constant(wanted.node) or b.node is None or not is_constant(b.node):
        return False
    return same_attribute(a.node.attrs.get("value"), b.node.attrs.get("value"))


def _match_attribute(wanted: Any, actual: Any, bindings: Bindings) -> bool:
    if isinstance(wanted, Value):
        return same_attribute(bindings.setdefault(wanted, actual), actual)
    if isinstance(wanted, (list, tuple)) and isinstance(actual, (list, tuple)):
        return len(wanted) == len(actual) and all(
            _match_attribute(x, y, bindings) for x, y in zip(wanted, actual, strict=True)
        )
    return same_attribute(wanted, actual)


def _is_literal(constant: Any, literal: Any) -> bool:
    if not isinstance(literal, (int, float)):
        return same_attribute(constant, literal)
    if is_array(constant) and constant.size == 1:
        constant = opened(constant)
        if constant.dtype in FLOATS and constant.itemsize == 2 and isinstance(literal, float):
            literal = _rounded(literal, constant)
        constant = constant.item()
    if isinstance(constant, float) and isinstance(literal, float):
        return math.isclose(constant, literal, rel_tol=_TOLERANCE)
    return isinstance(constant, (int, float)) and constant == literal


def _rounded(number: float, like: np.ndarray[Any, Any]) -> float:
    """The nearest number that a narrow float can hold, unless it overflows or vanishes there."""
    with np.errstate(over="ignore"):
        rounded = float(np.asarray(number, like.dtype))
    return rounded if rounded and math.isfinite(rounded) else number
