"""A fused graph as machine code, with all that is needed to load it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from fuseline import system
from fuseline.codegen.units import Units
from fuseline.codegen.workers import Workers
from fuseline.cpu.launch import workspace
from fuseline.cpu.launch.builtin import Builtin
from fuseline.cpu.launch.entry import Entry, entry_symbols
from fuseline.cpu.launch.link_table import Links
from fuseline.cpu.launch.links import Link, Program
from fuseline.cpu.launch.schedule import Schedule
from fuseline.ir.graph import Graph, Node
from fuseline.passes.buffers import MemoryPlan

if TYPE_CHECKING:
    from fuseline.cpu.backend import CpuBackend


def generate(
    graph: Graph,
    plan: MemoryPlan,
    backend: CpuBackend,
    meanwhile: Callable[[Sequence[Link], MemoryPlan], object] | None = None,
) -> tuple[Program, list[Node]]:
    """The program, and the group that each of its kernel calls runs."""
    with Workers(backend.target, min(backend.threads, system.usable_cores())) as workers:
        module, links = Units(backend.target, backend.store, workers), Links()
        workspace.define_copy(module)
        workspace.define_reserve(module)
        module.submit_rest()  # These are the same for every model, and LLVM has nothing else to do yet.
        schedule = Schedule(module, backend.kernels, plan, links, backend.threads, backend.is_timed)
        schedule.define(graph, entry_symbols(graph))
        Entry(module, graph, schedule).define()
        Builtin(module, graph, links).define()
        module.submit_rest()
        if meanwhile:
            meanwhile(tuple(links.places), plan)
        objects = module.finish()
    return Program(objects, tuple(links.places), tuple(schedule.messages), len(schedule.kernels)), schedule.launches
