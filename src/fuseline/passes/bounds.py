"""Bound shape inference: lowering a graph over bounded symbols, which gives every value a largest shape.

The symbols have no example values, so lowering assumes nothing of them and each shape holds for every call within the
bounds. What lowering cannot follow is unknown, with all that depends on it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import field
from functools import cached_property
from typing import Any

from fuseline import trace as t
from fuseline.errors import FuselineError, OperandError
from fuseline.ir import dims
from fuseline.ir.alias import AliasAnalysis
from fuseline.ir.constants import CONSTANT
from fuseline.ir.dims import Expr, Shape
from fuseline.ir.effects import RESIZING
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.largest import STOP_LIST
from fuseline.ir.types import BOOL, FLOAT, FLOAT64, INT, DType, TensorType
from fuseline.lower.calling import is_torch
from fuseline.lower.lowering import Lowering
from fuseline.lower.replan import History
from fuseline.lower.state import State
from fuseline.passes.backend import Backend
from fuseline.passes.bounds_limits import SizeLimits
from fuseline.passes.memory import plan_memory
from fuseline.passes.pipeline import run_passes
from fuseline.structs import frozen
from fuseline.trace import views

UNKNOWN = "unknown"


@frozen
class Bound:
    """`kind` is "batch", "seq", "constant" or "unknown". `reason` says why a value is unknown."""

    kind: str
    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    reason: str = ""


@frozen
class Problem:
    """`inputs` has the inputs whose types are fully known. `causes` says why each other tensor input is unknown."""

    graph: Graph
    inputs: Mapping[Value, TensorType]
    kinds: Mapping[dims.Symbol, str]
    causes: Mapping[Value, str] = field(default_factory=dict)
    stop_at: Collection[str] = STOP_LIST


def stopped(graph: Graph, stop_at: Collection[str]) -> dict[Node, str]:
    """The graph's own nodes that hold an operator on the stop list or depend on one, with that operator."""
    found: dict[Node, str] = {}
    for node in graph.nodes:
        own = (inner.kind for inner in node.walk() if inner.kind in stop_at)
        inherited = (found[value.node] for value in node.dependencies() if value.node in found)
        if kind := next(own, None) or next(inherited, None):
            found[node] = kind
    return found


class _Recorder(dict[Value, Any]):
    """The lowered values, with every type that each tensor has had.

    One type is not enough: an unrolled loop makes a value many times, and `t_` changes a shape in place.
    """

    def __init__(self) -> None:
        super().__init__()
        self.types: dict[Value, list[tuple[DType, Shape]]] = {}

    def __setitem__(self, value: Value, item: Any) -> None:
        super().__setitem__(value, item)
        if hasattr(item, "dtype") and hasattr(item, "shape"):
            self.types.setdefault(value, []).append((item.dtype, item.shape))

    def update(self, pairs: Iterable[tuple[Value, Any]]) -> None:  # type: ignore[override]
        for value, item in pairs:
            self[value] = item


class Inference:
    """One walk over a problem's graph. With `at_bounds` it is lowered as for the largest call, under guards."""

    def __init__(self, problem: Problem, at_bounds: bool = False) -> None:
        self.problem, self.lowered = problem, Graph()
        self.items, self.causes = _Recorder(), dict(problem.causes)
        self.faults: list[OperandError] = []
        # An attribute that a method assigns may hold another shape in every call.
        self._state = {node.attrs["name"] for node in problem.graph.walk() if node.kind == "prim::SetAttr"}
        tensors = {value: self._add_input(value, type, at_bounds) for value, type in problem.inputs.items()}
        with t.Trace(self.lowered):
            self._lowering = Lowering(State(), History(), not any(map(is_torch, problem.graph.walk())))
            for value in problem.graph.inputs:
                if value not in self.causes:
                    self.items[value] = self._argument(value, tensors.get(value))
            stops = stopped(problem.graph, problem.stop_at)
            for node in problem.graph.nodes:
                if cause := f"{stops[node]} is on the stop list" if node in stops else self._attempt(node):
                    self._skip(node, cause)

    def _add_input(self, value: Value, type: TensorType, at_bounds: bool) -> t.Tensor:
        def hinted(size: Expr) -> dims.Dim:
            # `substitute` takes symbols of one name for equal, so the terms are rebuilt.
            return dims.from_terms({tuple(map(_at_bound, atoms)): scale for atoms, scale in size.terms.items()})

        shape = dims.map_dims(type.shape, hinted) if at_bounds else type.shape
        return t.Tensor(self.lowered.add_input(TensorType(type.dtype, shape), value.name))

    def _argument(self, value: Value, tensor: t.Tensor | None) -> Any:
        """What stands for an input of the graph. A number has no `tensor`."""
        if tensor is not None:
            return tensor if self._lowering.is_functional else views.wrap(tensor)
        if value.type == INT:
            return t.current().symbol("argument", -(2**63), 2**63 - 1)
        return views.Number(self.lowered.add_input(TensorType(FLOAT64 if value.type == FLOAT else BOOL, ())))

    def _attempt(self, node: Node) -> str | None:
        """Lower a node, or say why not."""
        if cause := next((self.causes[value] for value in node.dependencies() if value in self.causes), None):
            return cause
        for inner in node.walk():
            if inner.kind == "prim::GetAttr" and inner.attrs["name"] in self._state:
                return f"attribute '{inner.attrs['name']}' changes from call to call"
        try:
            self._lowering.run_node(node, self.items)
            # A constant is otherwise lowered only when something uses it.
            if node.kind == CONSTANT and isinstance(node.output.type, TensorType):
                self._lowering.value(node.output, self.items)
        except FuselineError as error:
            self.faults += [error] if isinstance(error, OperandError) else []
            return str(error) if node.kind in str(error) else f"{node.kind}: {error}"
        return None

    def _skip(self, node: Node, cause: str) -> None:
        for inner in node.walk():
            self.causes.update(dict.fromkeys(inner.outputs, cause))
            self.causes.update((value, cause) for block in inner.blocks for value in block.inputs)
        # The node may have appended to a list or resized a tensor, so what is known of those is out of date.
        is_resizing = any(inner.kind in RESIZING for inner in node.walk())
        for value in node.dependencies():
            item = self.items.get(value)
            may_change = isinstance(item, (list, dict)) or (is_resizing and item is not None)
            if may_change and self._aliases.has_writers(value):
                self.causes.update((other, cause) for other, held in self.items.items() if held is item)

    @cached_property
    def _aliases(self) -> AliasAnalysis:
        return AliasAnalysis(self.problem.graph)

    def bounds(self, values: Iterable[Value]) -> dict[Value, Bound]:
        """The bound of each of `values` that is a tensor, or may be."""
        limits, found = SizeLimits(self.lowered, self.problem.kinds), {}
        for value in values:
            if value in self.causes and isinstance(value.type, TensorType):
                found[value] = Bound(UNKNOWN, value.type.dtype, reason=self.causes[value])
            elif value in self.items.types:
                found[value] = _join(self.items.types[value], limits)
            elif isinstance(value.type, TensorType) and value not in self.items:
                found[value] = Bound(UNKNOWN, value.type.dtype, reason="it is in a branch or loop that does not run")
        return found

    def arena_bytes(self, backend: Backend[Any]) -> int:
        """The arena for all the known values. It needs `at_bounds`, and runs the passes on `lowered` in place."""
        graph, skipped = self.problem.graph, (node for node in self.problem.graph.nodes if self._is_skipped(node))
        needed = dict.fromkeys((*graph.outputs, *(value for node in skipped for value in node.dependencies())))
        with t.Trace(self.lowered):
            results = [x for value in needed if value not in self.causes for x in _tensors(self.items.get(value))]
            self.lowered.outputs = list(dict.fromkeys(x.value for x in results))
        run_passes(self.lowered, backend)
        return plan_memory(self.lowered).arena_bytes

    def _is_skipped(self, node: Node) -> bool:
        return any(value in self.causes for value in node.outputs)


def _at_bound(symbol: dims.Atom) -> dims.Symbol:
    return dims.Symbol(symbol.text, 0, symbol.interval[1], hint=int(symbol.interval[1]))


def _tensors(item: Any) -> list[t.Tensor]:
    if isinstance(item, (list, tuple, dict)):
        return [x for member in (item.values() if isinstance(item, dict) else item) for x in _tensors(member)]
    return [item] if isinstance(item, t.Tensor) else []


def _join(types: Sequence[tuple[DType, Shape]], limits: SizeLimits) -> Bound:
    dtype = types[0][0]
    if len({(each, len(shape)) for each, shape in types}) > 1:
        return Bound(UNKNOWN, reason="its rank or dtype changes as a loop runs")
    largest = []
    for sizes in zip(*(shape for _, shape in types), strict=True):
        each = [limit for size in sizes if (limit := limits.largest(size)) is not None]
        if len(each) < len(sizes):
            return Bound(UNKNOWN, dtype, reason="a size depends on data, and has no bound")
        largest.append(max(each))
    kinds = {kind for _, shape in types for size in shape for kind in limits.kinds_of(size)}
    return Bound(next((kind for kind in ("batch", "seq") if kind in kinds), "constant"), dtype, tuple(largest))
