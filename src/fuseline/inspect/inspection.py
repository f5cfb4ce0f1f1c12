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
from fuseline.prims.define import Array
from fuseline.runtime.session import Session
from fuseline.runtime.tracer import Tracer


@dataclass
class Step:
    """An input, a kernel, a branch, a loop or an output. `feeds` are the places of the steps whose results it reads."""

    role: str
    name: str
    result: str = ""
    sources: tuple[str, ...] = ()
    scope: str = ""
    feeds: tuple[int, ...] = ()
    depth: int = 0
    time: KernelTime | None = None


@dataclass
class Tenancy:
    """A tensor's stay in the arena, from one step to another."""

    offset: int
    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float
    nodes: int
    text: str


@dataclass
class Inspection:
    guards: list[str]
    steps: list[Step] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    tenancies: list[Tenancy] = field(default_factory=list)
    arena_bytes: int = 0

    @property
    def kernels(self) -> list[Step]:
        return [step for step in self.steps if step.role == "kernel"]


def inspect(tracer: Tracer, session: Session, arrays: Sequence[Array], guards: list[str], in_depth: bool) -> Inspection:
    """Only `in_depth` are the kernels timed, and the text of the graph kept after each pass."""
    inspection, start = Inspection(guards), time.perf_counter()
    graph, _ = tracer.trace(arrays)
    backend = session.backend
    for step in (None, *backend.passes):
        run_passes(graph, backend, [step] if step else [])
        if in_depth:
            seconds, nodes = time.perf_counter() - start, sum(1 for _ in graph.walk())
            inspection.stages.append(Stage(step.name if step else "lower", seconds, nodes, str(graph)))
        start = time.perf_counter()
    _Tour(inspection, plan_memory(graph)).visit_graph(graph)
    graph.clear()
    if in_depth:
        waiting = inspection.kernels
        for timed in profile(tracer, session, arrays, seconds=0.3):
            if kernel := next((x for x in waiting if x.time is None and x.name == timed.name), None):
                kernel.time = timed
    return inspection


def _size(value: Value) -> int:
    return dims.traced_value(dims.product(value.shape)) * value.dtype.itemsize


def _type(value: Value) -> str:
    return f"{value.dtype}[{', '.join(str(dims.traced_value(size)) for size in value.shape)}]"


class _Tour:
    """Follows the order in which the code runs. A node that runs no code, such as a reshape, is looked through."""

    def __init__(self, inspection: Inspection, plan: MemoryPlan) -> None:
        self._inspection, self._plan = inspection, plan
        self._makers: dict[Value, tuple[int, ...]] = {}
        self._offsets: dict[Value, int] = {}
        self._tenants: dict[int, Tenancy] = {}
        for tenants in plan.arena:
            self._offsets.update(dict.fromkeys(tenants, inspection.arena_bytes))
            inspection.arena_bytes += max(map(_size, tenants))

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
            elif node.blocks:
                step = Step("control", node.kind.removeprefix("fsl::"), "", (node.origin.operator,), depth=depth)
                self._add(step, node.inputs, [*node.outputs, *(x for body in node.blocks for x in body.inputs)])
                for body in node.blocks:
                    self._visit(body, depth + 1)
                self._keep(node.captures())
                ends = self._feeds([value for body in node.blocks for value in body.outputs])
                self._makers.update(dict.fromkeys(node.outputs, ends))
            else:
                self._makers.update(dict.fromkeys(node.outputs, self._feeds(node.inputs)))

    def _feeds(self, values: Sequence[Value]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(place for value in values for place in self._makers.get(value, ())))

    def _add(self, step: Step, reads: Sequence[Value], writes: Sequence[Value]) -> None:
        place, step.feeds = len(self._inspection.steps), self._feeds(reads)
        self._inspection.steps.append(step)
        self._makers.update(dict.fromkeys(writes, (place,)))
        self._keep(reads)
        for value in writes:
            if value in self._offsets:
                tenancy = Tenancy(self._offsets[value], _size(value), place, place)
                self._tenants[self._plan.buffers[value].number] = tenancy
                self._inspection.tenancies.append(tenancy)

    def _keep(self, values: Sequence[Value]) -> None:
        for buffer in map(self._plan.buffers.get, values):
            if buffer and buffer.place == "arena" and buffer.number in self._tenants:
                self._tenants[buffer.number].last = len(self._inspection.steps) - 1


def _kernel(group: Node, body: Graph, depth: int) -> Step:
    scopes = [node.origin.scope for node in body.nodes if node.origin.scope and node.kind != "fsl::constant"]
    span = " to ".join(dict.fromkeys(scopes[:1] + scopes[-1:]))
    result = ", ".join(map(_type, group.outputs))
    return Step("kernel", ir.group_name(group), result, sources_of(body), span, depth=depth)
