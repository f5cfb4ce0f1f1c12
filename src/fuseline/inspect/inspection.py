"""What the compiler made of one native call, as plain data for a report."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fuseline import ir
from fuseline.inspect.layers import LayerNames
from fuseline.inspect.profile import Work, sources_of, work_of
from fuseline.ir import dims
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.passes.backend import Backend, Compilation
from fuseline.passes.buffers import MemoryPlan
from fuseline.passes.pipeline import run_passes
from fuseline.prims.control import CALL


@dataclass
class Step:
    """An input, a kernel, a branch, a loop or an output. `producers` indexes the steps whose results it reads.

    `sources` are the operators that were fused into it, and `scope` the names of their first and last nodes.
    `seconds` is None until it has been timed. In a loop, it covers all of the `runs`.
    """

    role: str
    name: str
    result: str = ""
    sources: tuple[str, ...] = ()
    scope: str = ""
    layer: str = ""
    producers: tuple[int, ...] = ()
    depth: int = 0
    shape: tuple[int, ...] = ()
    work: Work = field(default_factory=Work)
    seconds: float | None = None
    runs: float = 0

    @property
    def flops(self) -> float:
        return self.work.flops * self.runs


@dataclass
class Allocation:
    """A tensor's bytes in the arena, and the first and last steps that need it."""

    offset: int
    size: int
    first: int
    last: int


@dataclass(frozen=True)
class PassSnapshot:
    name: str
    seconds: float | None
    nodes: int
    text: str


@dataclass
class Inspection:
    guards: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    launches: list[Step] = field(default_factory=list)  # In the order of a timed program's counters.
    snapshots: list[PassSnapshot] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    arena_bytes: int = 0

    @property
    def kernels(self) -> list[Step]:
        return [step for step in self.steps if step.role == "kernel"]


def run_passes_in_view(graph: Graph, backend: Backend[Any]) -> list[PassSnapshot]:
    """The graph as it was lowered, and after each pass."""
    snapshots = [PassSnapshot("lower", None, sum(1 for _ in graph.walk()), str(graph))]
    for step in backend.passes:
        start = time.perf_counter()
        run_passes(graph, backend, [step])
        snapshots.append(PassSnapshot(step.name, time.perf_counter() - start, sum(1 for _ in graph.walk()), str(graph)))
    return snapshots


def inspect(graph: Graph, compilation: Compilation[Any], names: LayerNames) -> Inspection:
    """Of a graph that has just been compiled."""
    inspection = Inspection()
    collector = _StepCollector(inspection, compilation.plan, names)
    collector.visit_graph(graph)
    inspection.launches = [collector.kernels[node] for node in compilation.launches]
    return inspection


def _size(value: Value) -> int:
    return dims.traced_value(dims.product(value.shape)) * value.dtype.itemsize


def _type(value: Value) -> str:
    return f"{value.dtype}[{', '.join(str(dims.traced_value(size)) for size in value.shape)}]"


class _StepCollector:
    """Lists the steps in the order that they run. A node that runs no code, such as a reshape, is no step."""

    def __init__(self, inspection: Inspection, plan: MemoryPlan, names: LayerNames) -> None:
        self._inspection, self._plan, self._names = inspection, plan, names
        self.kernels: dict[Node, Step] = {}
        self._named: dict[int, str] = {}  # For a step, the nearest layer with a name, at or before it.
        self._producers: dict[Value, tuple[int, ...]] = {}
        self._offsets: dict[Value, int] = {}
        self._allocations: dict[int, Allocation] = {}
        for values in plan.arena:
            self._offsets.update(dict.fromkeys(values, inspection.arena_bytes))
            inspection.arena_bytes += max(map(_size, values))

    def visit_graph(self, graph: Graph) -> None:
        for value in graph.inputs:
            self._add(Step("input", value.name, _type(value)), (), [value])
        self._visit(graph, 0)
        for place, value in enumerate(graph.outputs):
            self._add(Step("output", f"output {place}", _type(value)), [value], ())

    def _visit(self, block: Block, depth: int) -> None:
        for node in block.nodes:
            if node.subgraph is not None or node.kind == CALL:
                self.kernels[node] = _kernel(node, self._layer_of(node), depth)
                self._add(self.kernels[node], node.inputs, node.outputs)
            elif node.blocks:
                step = Step("control", node.kind.removeprefix("fsl::"), "", (node.origin.operator,), depth=depth)
                self._add(step, node.inputs, [*node.outputs, *(x for body in node.blocks for x in body.inputs)])
                for body in node.blocks:
                    self._visit(body, depth + 1)
                self._extend_lifetimes(node.captures())
                ends = self._producers_of([value for body in node.blocks for value in body.outputs])
                self._producers.update(dict.fromkeys(node.outputs, ends))
            else:
                self._producers.update(dict.fromkeys(node.outputs, self._producers_of(node.inputs)))

    def _layer_of(self, kernel: Node) -> str:
        """One in no named layer, such as a softmax in the model's own `forward`, is placed by what it reads."""
        named = self._names.layer_of(kernel)
        before = [place for place in self._producers_of(kernel.inputs) if self._named.get(place)]
        nearest = self._named[len(self._inspection.steps)] = named or (self._named[max(before)] if before else "")
        return named or self._names.node_of(kernel) + (nearest and f" after {nearest}")

    def _producers_of(self, values: Sequence[Value]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(place for value in values for place in self._producers.get(value, ())))

    def _add(self, step: Step, reads: Sequence[Value], writes: Sequence[Value]) -> None:
        place, step.producers = len(self._inspection.steps), self._producers_of(reads)
        self._inspection.steps.append(step)
        self._producers.update(dict.fromkeys(writes, (place,)))
        self._extend_lifetimes(reads)
        for value in writes:
            if value in self._offsets:
                allocation = Allocation(self._offsets[value], _size(value), place, place)
                self._allocations[self._plan.buffers[value].number] = allocation
                self._inspection.allocations.append(allocation)

    def _extend_lifetimes(self, values: Sequence[Value]) -> None:
        for buffer in map(self._plan.buffers.get, values):
            if buffer and buffer.place == "arena" and buffer.number in self._allocations:
                self._allocations[buffer.number].last = len(self._inspection.steps) - 1


def _kernel(node: Node, layer: str, depth: int) -> Step:
    shape = tuple(dims.traced_value(size) for value in node.outputs[:1] for size in value.shape)
    step = Step("kernel", "", ", ".join(map(_type, node.outputs)), layer=layer, depth=depth, shape=shape)
    if (body := node.subgraph) is None:  # A custom operator.
        return replace(step, name=node.attrs["name"], sources=(node.attrs["name"],), scope=node.origin.scope)
    scopes = [inner.origin.scope for inner in body.nodes if inner.origin.scope and inner.kind != "fsl::constant"]
    span = " to ".join(dict.fromkeys(scopes[:1] + scopes[-1:]))
    return replace(step, name=ir.group_name(node), sources=sources_of(body), scope=span, work=work_of(body))
