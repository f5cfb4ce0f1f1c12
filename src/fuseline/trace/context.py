"""`Trace`: the graph that an operator's function adds its nodes to."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from fuseline.errors import UnsupportedError
from fuseline.ir import registry
from fuseline.ir.dims import LARGEST_SIZE, Dim, Symbol
from fuseline.ir.graph import NOWHERE, Graph, Node, Origin, Value
from fuseline.ir.sealed import Sealed
from fuseline.ir.types import Type
from fuseline.prims.control import BIND, GUARDS
from fuseline.prims.define import Array
from fuseline.trace import folding

_CURRENT: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    return _CURRENT.get()


def is_tracing() -> bool:
    """False on the host, where an operator that serves both it and lowering is given arrays."""
    return _CURRENT.get(None) is not None


class Trace:
    """Adds primitives to a graph, folding what is already known. Inside `with`, tensor functions use it.

    `examples` are the arrays of the call being compiled. Only small ones are ever looked at, and under a guard.
    """

    def __init__(self, graph: Graph, examples: Mapping[Value, Array] | None = None) -> None:
        self.graph = graph
        self.examples = {} if examples is None else examples
        self.cursor = graph.end
        self.origin = NOWHERE
        self.sees_strides = False  # Whether a result may depend on how the inputs lie in memory.
        self.for_export = False  # There a guard is a limit on the file, so none may be added only for speed.
        self.guesses_sizes = False  # An empty input may be a wrong guess, which only an error will correct.
        self.sealed: Mapping[int, Sealed] = {}  # By identity, what stands in for each array of the source.
        self.known_elements: dict[Value, Array] = {}
        self.true_positions: dict[Value, Value] = {}
        self.composite_results: dict[Hashable, Type | list[Type] | None] = {}
        self.guards: dict[Dim, None] = {}  # The conditions assumed so far, in order.
        self._names = {size.name for value in graph.inputs for size in value.shape if isinstance(size, Symbol)}
        self._prologue_end = graph.end  # The last of the guards and input bindings that open the graph.
        for node in graph.walk():
            self._names.update(symbol.name for symbol in node.attrs.get("symbols", ()))
            if node.previous is self._prologue_end and is_prologue(node):
                self._prologue_end = node
                self.guards[node.attrs.get("condition", 1)] = None

    def __enter__(self) -> Trace:
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _CURRENT.reset(self._token)

    def at(self, cursor: Node | None = None, origin: Origin | None = None) -> _Moved:
        """Insert before `cursor` for a while, and say that new nodes come from `origin`."""
        return _Moved(self, cursor, origin)

    def insert(self, kind: str, inputs: Sequence[Value], types: Sequence[Type], attrs: Mapping[str, Any]) -> Node:
        """Add a node just as it is given."""
        return Node(kind, inputs, types, attrs, self.origin).insert_before(self.cursor)

    def emit(self, kind: str, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> tuple[Value, ...]:
        """Add a primitive, or the constant that it folds to."""
        operator = registry.find(kind)
        assert operator is not None and operator.infer is not None, kind
        node = Node(kind, inputs, (), attrs, self.origin)
        try:
            for result in operator.infer(node) or ():
                node.add_output(result)
        except BaseException:
            node.erase()
            raise
        if (folded := folding.fold(node)) is not None:
            node.erase()
            node = folded
        return node.insert_before(self.cursor).outputs

    @property
    def prologue_end(self) -> Node:
        return self._prologue_end

    def add_to_prologue(self, kind: str, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> None:
        self._prologue_end = Node(kind, inputs, (), attrs, self.origin).insert_after(self._prologue_end)

    def guard(self, condition: Dim) -> None:
        """Assume `condition`, which holds for this call and depends on the inputs' sizes alone."""
        if not isinstance(condition, int) and condition not in self.guards:
            self.guards[condition] = None
            self.add_to_prologue("fsl::guard", (), {"condition": condition})

    def check(self, condition: Dim, message: str, values: Sequence[Dim] = ()) -> None:
        """End the run with an error unless `condition` holds. `values` fill the braces of `message`."""
        self.emit("fsl::check", (), {"condition": condition, "message": message, "values": tuple(values)})

    def symbol(self, stem: str, low: float = 0, high: float = LARGEST_SIZE, hint: int | None = None) -> Symbol:
        """A symbol that the graph does not have yet."""
        stem = re.sub(r"\W+", "_", stem, flags=re.ASCII).strip("_")
        name = stem = stem if stem[:1].isalpha() and stem not in ("min", "max") else f"n{stem}"
        suffix = len(self._names)
        while name in self._names:
            name, suffix = f"{stem}_{suffix}", suffix + 1
        self._names.add(name)
        return Symbol(name, low, high, hint)

    def example_of(self, value: Value) -> Array:
        if value not in self.examples:
            raise UnsupportedError("an operand must be known when the model is compiled, but is computed as it runs")
        return self.examples[value]


class _Moved:
    """A class, since this is entered for every node and every match, and a generator takes three times as long."""

    def __init__(self, trace: Trace, cursor: Node | None, origin: Origin | None) -> None:
        self._trace, self._cursor, self._origin = trace, cursor, origin

    def __enter__(self) -> None:
        trace = self._trace
        self._saved = trace.cursor, trace.origin
        trace.cursor, trace.origin = self._cursor or trace.cursor, self._origin or trace.origin

    def __exit__(self, *exception: object) -> None:
        self._trace.cursor, self._trace.origin = self._saved


def is_prologue(node: Node) -> bool:
    """Whether `node` runs at a call's entry: a guard, or the binding of symbols to an input's elements."""
    return node.kind in GUARDS or (node.kind == BIND and all(s.hint is not None for s in node.attrs["symbols"]))
