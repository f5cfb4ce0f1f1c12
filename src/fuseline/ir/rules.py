"""A rewrite rule: a pattern, a condition and a replacement."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fuseline.errors import FormatError, FuselineError, GraphError
from fuseline.ir.constants import PRIMITIVE_CONSTANT, make_constant
from fuseline.ir.graph import PRIMITIVE, Graph, Node, Value
from fuseline.ir.inference import infer_types, query_type
from fuseline.ir.patterns import LITERAL, Match, Pattern, recording
from fuseline.ir.printer import print_type
from fuseline.ir.registry import VERSION
from fuseline.ir.types import FLOATS, TENSOR, ListType, TensorType, contradicts, refine

RuleSide: TypeAlias = str | Graph | Callable[..., Any]


class Rule:
    """Replaces `pattern` by `replacement` wherever `condition` holds.

    Each of the first two is IR text, a graph or a function. A replacement or condition that is a function gets the
    captures that its parameters name, and the `Match` for a parameter called `match`. A replacement returns the new
    values, built with `op` or inserted before `match.anchor`, or None to decline.

    With `shared=True`, a rule over pure nodes fires even where an inner value has other uses, and that node stays.
    """

    def __init__(
        self,
        pattern: RuleSide,
        replacement: RuleSide,
        condition: Callable[..., Any] | None = None,
        name: str | None = None,
        shared: bool = False,
    ) -> None:
        self.name = name or getattr(replacement, "__name__", "<lambda>")
        self.shared = shared
        try:
            self.pattern = Pattern(_parsed(pattern, "the pattern", name))
            if self.name == "<lambda>":
                self.name = self.pattern.root.kind
            self.condition = self._by_name(condition) if condition else None
            source = _parsed(replacement, "the replacement", name)
            self._replacement = self._from_graph(source) if isinstance(source, Graph) else self._by_name(source)
        except GraphError as error:
            raise self.error(str(error)) from None

    def __repr__(self) -> str:
        return f"<rule '{self.name}'>"

    def error(self, reason: str) -> GraphError:
        return GraphError(f"rule '{self.name}': {reason}")

    def build(self, match: Match) -> list[Value] | None:
        """Insert the replacement before the match's anchor, with inferred types, and return its results."""
        with recording() as built:
            try:
                results = self._replacement(match)
            finally:
                nodes = [node for node in built if node.kind != LITERAL]
                for node in nodes:
                    node.insert_before(match.anchor)
        if results is None:
            return None
        for node in nodes:
            for position, value in enumerate(node.inputs):
                if value.node and value.node.kind == LITERAL:
                    node.set_input(position, _constant(value.node.attrs["value"], node).insert_before(node).output)
            self._complete(node, match)
        values = list(results) if isinstance(results, (tuple, list)) else [results]
        if len(values) != len(match.outputs) or not all(isinstance(value, Value) for value in values):
            raise self.error(f"the replacement must return {len(match.outputs)} value(s), not {results!r}")
        return values

    def _complete(self, node: Node, match: Match) -> None:
        """Give a new node the version of the operators that it replaces, and its inferred types."""
        if VERSION in match.root.attrs and node.kind.partition("::")[0] == match.root.kind.partition("::")[0]:
            node.attrs.setdefault(VERSION, match.root.attrs[VERSION])
        for block in node.blocks:
            for inner in block.nodes:
                self._complete(inner, match)
        for value in node.outputs:
            packs = node.kind == "prim::ListConstruct" and value.type == ListType(TENSOR) and node.inputs
            if packs or node.kind == "prim::TupleConstruct":
                value.type = TENSOR  # The parser chose it before the members' types were known.
            elif value.type == TENSOR:
                value.type = query_type(node) or TENSOR
        try:
            inferred = infer_types(node)
        except FuselineError as error:
            raise self.error(f"the replacement's {node.kind} is invalid: {error}") from error
        for value, type in zip(node.outputs, inferred or (), strict=False):
            if value.type != TENSOR and contradicts(value.type, type):
                stated = print_type(value.type)
                raise self.error(f"the replacement states {stated} for a {node.kind} that gives {print_type(type)}")
            value.type = type if value.type == TENSOR else refine(value.type, type)

    def _by_name(self, function: Callable[..., Any]) -> Callable[[Match], Any]:
        parameters = list(inspect.signature(function).parameters.values())
        captures = [value.name for value in self.pattern.named]
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        names = [p.name for p in named if p.name in (*captures, "match") or p.default is p.empty]
        if len(names) == 1 and names[0] not in captures and not takes_all:
            return function
        if unknown := [name for name in names if name not in (*captures, "match")]:
            raise GraphError(f"the pattern captures no '{unknown[0]}'; it has {', '.join(captures)}")

        def call(match: Match) -> Any:
            arguments = {name: match[name] if name in captures else match for name in names}
            return function(**(match.captures | arguments if takes_all else arguments))

        return call

    def _from_graph(self, graph: Graph) -> Callable[[Match], Any]:
        pattern = self.pattern
        if len(graph.outputs) != len(pattern.outputs):
            raise GraphError(
                f"the pattern has {len(pattern.outputs)} results, but the replacement {len(graph.outputs)}"
            )
        by_name = {value.name: value for value in pattern.inputs}
        if len(graph.inputs) == len(pattern.inputs):
            sources: Sequence[Value] = pattern.inputs
        elif all(value.name in by_name for value in graph.inputs):
            sources = [by_name[value.name] for value in graph.inputs]
        else:
            raise GraphError(f"the pattern has {len(pattern.inputs)} inputs, but the replacement {len(graph.inputs)}")
        used = {value: source for value, source in zip(graph.inputs, sources, strict=True) if value.use_count}
        for value, source in used.items():
            if not source.use_count:
                raise GraphError(f"the replacement uses {value}, but no operator of the pattern takes {source}")

        def instantiate(match: Match) -> list[Value]:
            values = {value: match.bindings[source] for value, source in used.items()}
            for template in graph.nodes:
                node = template.copy(values).insert_before(match.anchor)
                for inner in node.walk():
                    inner.origin = match.anchor.origin
                    for value in inner.outputs:
                        value.name = ""  # Or it could take the name of one of the graph's own values.
                self._complete(node, match)
            return [values[value] for value in graph.outputs]

        return instantiate


def parse_rules(text: str, name: str) -> list[Rule]:
    """The rules of a rule file, which holds a pattern and then its replacement, once or several times."""
    from fuseline.ir.parser import parse_all

    graphs = parse_all(text, name)
    if len(graphs) % 2:
        raise FormatError(f"{name}: a rule is two graphs, a pattern and then its replacement, but one is missing")
    pairs = enumerate(zip(graphs[::2], graphs[1::2], strict=True), 1)
    return [Rule(*pair, name=name if len(graphs) == 2 else f"{name}, rule {number}") for number, pair in pairs]


def _constant(literal: Any, user: Node) -> Node:
    """The constant that a literal stands for in a replacement. For a primitive, in another operand's dtype."""
    if not user.kind.startswith(PRIMITIVE):
        return make_constant(list(literal) if isinstance(literal, tuple) else literal)
    array = np.asarray(literal)
    dtypes = [x.type.dtype for x in user.inputs if isinstance(x.type, TensorType) and x.type.dtype is not None]
    if dtypes and array is not literal and (dtypes[-1] in FLOATS or np.array_equal(array.astype(dtypes[-1]), array)):
        array = array.astype(dtypes[-1])
    return Node(PRIMITIVE_CONSTANT, (), [TensorType(array.dtype, array.shape)], {"value": array})


def _parsed(source: RuleSide, role: str, rule: str | None) -> Graph | Callable[..., Any]:
    if isinstance(source, str):
        from fuseline.ir.parser import parse

        return parse(source, f"{role} of rule '{rule}'" if rule else role)
    if not isinstance(source, Graph) and not callable(source):
        raise GraphError(f"{role} must be IR text, a graph or a function, not {type(source).__name__}")
    return source
