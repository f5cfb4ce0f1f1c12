"""What the compiler made of one native call, as plain data for a report."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from fuseline import ir
from fuseline.inspect.profile import KernelTime, profile, sources_of
from fuseline.ir import dims
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.passes.buffers import MemoryPlan
from fuseline.passes.memory import plan_memory
from fuseline.passes.pipeline import run_passes
from fuseline.prims.control import CALL
from fuseline.prims.define import Array
from fuseline.runtime.session import Session
from fuseline.runtime.tracer import Tracer


@dataclass
class Step:
    """An input, a kernel, a branch, a loop or an output. `producers` indexes the steps whose results it reads."""

    role: str
    name: str
    result: str = ""
    sources: tuple[str, ...] = ()
    scope: str = ""
    producers: tuple[int, ...] = ()
    depth: int = 0
    time: KernelTime | None = None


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
    seconds: float
    nodes: int
    text: str


@dataclass
class Inspection:
    guards: list[str]
    steps: list[Step] = field(default_factory=list)
    snapshots: list[PassSnapshot] = field(default_factory=list)
    allocations: list[Allocation] = field(default_factory=list)
    arena_bytes: int = 0

    @property
    def kernels(self) -> list[Step]:
        return [step for step in self.steps if step.role == "kernel"]


def inspect(tracer: Tracer, session: Session, arrays: Sequence[Array], guards: list[str], in_depth: bool) -> Inspection:
    """With `in_depth`, also time the kernels and keep the graph's text after each pass."""
    inspection, start = Inspection(guards), time.perf_counter()
    graph, _ = tracer.trace(arrays)
    backend = session.backend
    for step in (None, *backend.passes):
        run_passes(graph, backend, [step] if step else [])
        if in_depth:
            seconds, nodes = time.perf_counter() - start, sum(1 for _ in graph.walk())
            inspection.snapshots.append(PassSnapshot(step.name if step else "lower", seconds, nodes, str(graph)))
        start = time.perf_counter()
    _StepCollector(inspection, plan_memory(graph)).visit_graph(graph)
    graph.clear()
    if in_depth:
        kernels = inspection.kernels
        for timed in profile(tracer, session, arrays, seconds=0.3):
            if kernel := next((x for x in kernels if x.time is None and x.name == timed.name), None):
                kernel.time = timed
    return inspection


def _size(value: Value) -> int:
    return dims.traced_value(dims.product(value.shape)) * value.dtype.itemsize


def _type(value: Value) -> str:
    return f"{value.dtype}[{', '.join(str(dims.traced_value(size)) for size in value.shape)}]"


class _StepCollector:
    """Lists the steps in the order that they run. A node that runs no code, such as a reshape, is no step."""

    def __init__(self, inspection: Inspection, plan: MemoryPlan) -> None:
        self._inspection, self._plan = inspection, plan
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
            if node.subgraph is not None:
                self._add(_kernel(node, node.subgraph, depth), node.inputs, node.outputs)
            elif node.kind == CALL:
                name, result = node.attrs["name"], ", ".join(map(_type, node.outputs))
                self._add(
                    Step("kernel", name, result, (name,), node.origin.scope, depth=depth), node.inputs, node.outputs
                )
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


def _kernel(group: Node, body: Graph, depth: int) -> Step:
    scopes = [node.origin.scope for node in body.nodes if node.origin.scope and node.kind != "fsl::constant"]
    span = " to ".join(dict.fromkeys(scopes[:1] + scopes[-1:]))
    result = ", ".join(map(_type, group.outputs))
    return Step("kernel", ir.group_name(group), result, sources_of(body), span, depth=depth)
