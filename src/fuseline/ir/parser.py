"""IR text as graphs."""

from __future__ import annotations

import re
from typing import Any

from fuseline.errors import FormatError
from fuseline.ir.attribute_parser import AttributeParser
from fuseline.ir.constants import CONSTANT, PRIMITIVE_CONSTANT, Opaque, type_of_constant
from fuseline.ir.graph import NOWHERE, Block, Graph, Node, Origin, Value
from fuseline.ir.spelling import BARE_KEY, BARE_KIND, BARE_NAME, LOCATION, PYTHON_OP
from fuseline.ir.types import TENSOR, ListType, TensorType, TupleType, Type

_GRAPH = re.compile(r"graph\s*\(")
_BLOCK = re.compile(r"block\d+\s*\(")
_WITH = re.compile(r"""with\s+([\w.]+::[\w.]+|"[^"\n]*")\s*=""")
_SCOPE = re.compile(r",\s*scope\s*:")
_BARE_SCOPE = re.compile(r"[^#\n]*")
_COMMENT = re.compile(r"[^\S\n]*#(.*)")
_SPACED_NAME = re.compile(rf"(?>{BARE_NAME.pattern})(?:[^\S\n]+{BARE_NAME.pattern})+")
_TYPE_FOLLOWS = re.compile(r"\s*:")
_CALLEE = re.compile(r"\^.*?\)(?=\s*\(\s*[%)])")

Definition = tuple[str, Type | None, int]  # A value's name, its type if stated, and where the name stands.


def parse(text: str, source: str = "") -> Graph:
    """The graph that `text` holds. A `FormatError` gives the line and column of a fault, after `source` if given."""
    parser = _Parser(text, source)
    graph = parser.whole_graph()
    if not parser.finished:
        raise parser.expected("nothing more after the graph")
    return graph


def parse_all(text: str, source: str = "") -> list[Graph]:
    """The one or more graphs that `text` holds."""
    parser = _Parser(text, source)
    graphs = [parser.whole_graph()]
    while not parser.finished:
        graphs.append(parser.whole_graph())
    return graphs


class _Parser(AttributeParser):
    def __init__(self, text: str, source: str) -> None:
        if not isinstance(text, str):
            raise FormatError(
                f"IR text must be a str, not {type(text).__name__}; for a graph of PyTorch's, pass str(graph)"
            )
        super().__init__(text, source)
        self.visible: dict[str, Value] = {}
        self.closed: set[str] = set()  # The names defined in blocks that have ended.
        self.numbered: dict[str, list[Node]] = {}  # Nodes whose kind may be the label of a subgraph that follows.

    def whole_graph(self) -> Graph:
        try:
            graph = self.graph()
        except RecursionError:
            raise self.error("the text is nested too deeply") from None
        if label := self.peek(_WITH):
            raise self.error(f"no node of the graph is a {label[1]}")
        self.skip_ranges()
        return graph

    def graph(self) -> Graph:
        self.require(_GRAPH, "'graph('")
        graph = Graph()
        self.visible, self.closed, self.numbered = {}, set(), {}
        numbered = self.numbered
        self.body(graph, "return")
        while (heading := self.peek(_WITH)) and (label := heading[1].strip('"')) in numbered:
            self.advance(heading.end())
            subgraph = self.graph()
            for count, node in enumerate(numbered.pop(label)):
                node.kind, node.subgraph = label.rpartition("_")[0], subgraph.copy() if count else subgraph
                assert node.block
                node.insert_before(node.next)  # Stays in place, but updates the block's `only_primitives`.
        return graph

    def body(self, block: Block, terminator: str) -> None:
        outer = len(self.visible)
        for name, type, position in self.items(self.definition, ")"):
            self.define(block.add_input(type or TENSOR, name), position)
        self.expect(":")
        while self.at(("%", "=")):
            self.node(block)
        if not self.accept(terminator):
            raise self.expected(f"a node or '{terminator}'")
        block.outputs = self.items(self.use, ")") if self.accept("(") else [self.use()]
        while len(self.visible) > outer:
            self.closed.add(self.visible.popitem()[0])

    def name(self) -> str:
        if not self.accept("%"):
            raise self.expected("a value such as %x")
        # PyTorch names values after submodules, and those names may hold spaces.
        if spaced := self.peek(_SPACED_NAME):
            name = " ".join(spaced[0].split())
            if name in self.visible or _TYPE_FOLLOWS.match(self.text, spaced.end()):
                self.advance(spaced.end())
                return name
        return self.word(BARE_NAME, "a value's name")

    def definition(self) -> Definition:
        position, name = self.position, self.name()
        return name, self.type() if self.accept(":") else None, position

    def define(self, value: Value, position: int) -> None:
        if value.name in self.visible:
            raise self.error(f"{value} is defined twice", position)
        self.visible[value.name] = value

    def use(self) -> Value:
        position, name = self.position, self.name()
        if name not in self.visible:
            reason = "is defined in a block, and cannot be used outside it" if name in self.closed else "is not defined"
            raise self.error(f"%{name} {reason}", position)
        return self.visible[name]

    def node(self, block: Block) -> None:
        results = self.items(self.definition, "=")
        if callee := self.take(_CALLEE):
            kind, attrs = PYTHON_OP, {"callee": Opaque(" ".join(callee[0].split()))}
        else:
            kind = self.word(BARE_KIND, "an operator such as aten::add")
            constant = results[0][1] if kind in (CONSTANT, PRIMITIVE_CONSTANT) and len(results) == 1 else None
            attrs = dict(self.items(lambda: self.entry(constant), "]")) if self.accept("[") else {}
        self.expect("(")
        inputs = self.items(self.use, ")")
        node = block.append(Node(kind, inputs, (), attrs, self.origin(kind)))
        node.outputs = tuple(Value(type or _implied_type(node), name, node) for name, type, _ in results)
        while self.take(_BLOCK):
            self.body(node.add_block(), "->")
        for value, (_, _, position) in zip(node.outputs, results, strict=True):
            self.define(value, position)
        if kind.rpartition("_")[2].isdigit():
            self.numbered.setdefault(kind, []).append(node)

    def entry(self, constant: Type | None) -> tuple[str, Any]:
        key = self.word(BARE_KEY, "an attribute's name")
        self.expect("=")
        if key == "types" and self.accept("["):
            return key, self.items(self.type, "]")
        if key == "profiled_type":
            return key, self.type()
        return key, self.attribute(constant if key == "value" else None)

    def origin(self, kind: str) -> Origin:
        scope = location = ""
        if self.take(_SCOPE) and "\n" not in self.text[self.end : self.position]:
            scope = self.word(_BARE_SCOPE, "a scope")
        if (comment := _COMMENT.match(self.text, self.end)) and LOCATION.fullmatch(comment[1].strip()):
            location = comment[1]
        return Origin(kind, " ".join(scope.split()), " ".join(location.split())) if scope or location else NOWHERE


def _implied_type(node: Node) -> Type:
    """The type of a result for which the text states none."""
    types = [value.type for value in node.inputs]
    if node.kind in (CONSTANT, PRIMITIVE_CONSTANT):
        return type_of_constant(node.attrs.get("value")) or TENSOR
    if node.kind == "prim::ListConstruct":
        return ListType(TENSOR if not types or isinstance(types[0], TensorType) else types[0])
    return TupleType(tuple(types)) if node.kind == "prim::TupleConstruct" else TENSOR
