"""A fused graph as machine code, with all that is needed to load it."""

from __future__ import annotations

from fuseline.codegen import linker
from fuseline.codegen.builder import Module
from fuseline.cpu.launch import workspace
from fuseline.cpu.launch.builtin import Builtin
from fuseline.cpu.launch.entry import Entry, entry_symbols
from fuseline.cpu.launch.link_table import Links
from fuseline.cpu.launch.links import Program
from fuseline.cpu.launch.schedule import Schedule
from fuseline.ir.graph import Graph, Node
from fuseline.passes.backend import KernelSet
from fuseline.passes.buffers import MemoryPlan
from fuseline.target import Target


def generate(
    graph: Graph, plan: MemoryPlan, target: Target, kernels: KernelSet, threads: int, timed: bool = False
) -> tuple[Program, list[Node]]:
    """The program, and the group that each of its kernel calls runs. A `timed` one counts each one's ticks and runs."""
    module, links = Module(target), Links()
    workspace.define_copy(module)
    workspace.define_reserve(module)
    schedule = Schedule(module, kernels, plan, links, threads, timed)
    schedule.define(graph, entry_symbols(graph))
    Entry(module, graph, schedule).define()
    Builtin(module, graph, links).define()
    program = Program(linker.assemble(module), tuple(links.places), tuple(schedule.messages), len(schedule.kernels))
    return program, schedule.launches
