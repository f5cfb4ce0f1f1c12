"""From a primitive graph to something to call."""

from __future__ import annotations

import time
from typing import Any

from fuseline import log
from fuseline.cpu.buffers import MemoryPlan
from fuseline.cpu.links import Weight
from fuseline.cpu.program import Program, generate
from fuseline.errors import InputError
from fuseline.ir import dims
from fuseline.ir.graph import Graph
from fuseline.passes.memory import plan_memory
from fuseline.passes.pipeline import run_passes
from fuseline.prims.define import Array
from fuseline.prims.sources import constant_of
from fuseline.runtime.executable import Executable
from fuseline.runtime.inputs import row_major
from fuseline.runtime.premises import Premises
from fuseline.runtime.session import Session


def place_weights(program: Program, plan: MemoryPlan, session: Session) -> dict[Weight, Array]:
    weights = {}
    for link in program.links:
        if isinstance(link, Weight):
            array = constant_of(plan.constants[link.number])
            assert array is not None
            weights[link] = session.weights.place(array, link.packing)
    return weights


class Version:
    """One compilation of a function. It serves every call that meets its premises."""

    def __init__(self, graph: Graph, session: Session, note: Any = None) -> None:
        run_passes(graph)
        start, plan = time.perf_counter(), plan_memory(graph)
        program, launches = generate(graph, plan, session.target, session.threads)
        log.write("passes", f"code generation took {time.perf_counter() - start:.3f} s")
        weights = place_weights(program, plan, session)
        self.note, self.premises = note, Premises(graph)
        self.executable = Executable(program, weights, session.threads)
        self.entry = self.executable.entry
        stats = session.stats
        stats.compilations += 1
        stats.guards, stats.kernels = len(self.premises), len(launches)
        stats.arena_bytes = sum(
            max(dims.estimate(dims.product(x.shape)) * x.dtype.itemsize for x in tenants) for tenants in plan.arena
        )
        graph.clear()  # Nodes form cycles, which would keep folded weights alive until the next collection.

    def __call__(self, *arrays: Array) -> Any:
        result = self.entry(*arrays)
        if result.__class__ is bytes and not result:
            result = self.entry(*map(row_major, arrays))
        if result.__class__ is not bytes:
            return result
        if not result:
            raise InputError(f"the call does not fit this version: {self.premises.objection(arrays)}")
        self.executable.fail(result)
