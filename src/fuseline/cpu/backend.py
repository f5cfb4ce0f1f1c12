"""The CPU's back end. Its compiler is imported late, since a program that was stored needs only `load`."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fuseline import log
from fuseline.codegen.code_store import RECENT_CODE, CodeStore
from fuseline.cpu.launch.executable import load_program
from fuseline.cpu.launch.links import Link, Program, Weight
from fuseline.cpu.launch.pool import POOL_KEY, compiling_pool, shared_pool
from fuseline.target import Target

if TYPE_CHECKING:
    from fuseline.ir.graph import Graph
    from fuseline.passes.backend import Compilation, KernelSet, Pass
    from fuseline.passes.buffers import MemoryPlan
    from fuseline.prims.define import Array
    from fuseline.random_streams import RandomStreams


class CpuBackend:
    is_timed = False  # Whether its programs count each launch's ticks and runs.

    def __init__(
        self, target: Target, threads: int, precision: str | None = None, store: CodeStore = RECENT_CODE
    ) -> None:
        self.target, self.threads, self.precision, self.store = target, threads, precision, store

    @property
    def passes(self) -> Sequence[Pass]:
        from fuseline.cpu.passes.pipeline import PIPELINES

        return PIPELINES[self.precision]

    @cached_property
    def kernels(self) -> KernelSet:
        from fuseline.cpu.kernels import kernels_for
        from fuseline.passes.backend import KernelSet

        return KernelSet(kernels_for, self.target)

    def optimize(self, graph: Graph) -> None:
        from fuseline.passes.pipeline import run_passes

        with compiling_pool(self.threads, self.store):
            run_passes(graph, self)

    def generate(
        self, graph: Graph, meanwhile: Callable[[Sequence[Link], MemoryPlan], object] | None = None
    ) -> Compilation[Program]:
        """`meanwhile` is called while LLVM is still at work."""
        from fuseline.cpu.launch.program import generate
        from fuseline.passes.backend import Compilation
        from fuseline.passes.memory import plan_memory

        start, plan = time.perf_counter(), plan_memory(graph, bool(self.target.guard_pages))
        program, launches = generate(graph, plan, self, meanwhile)
        log.write("passes", f"code generation took {time.perf_counter() - start:.3f} s")
        return Compilation(program, plan, launches)

    def pool_image(self) -> bytes:
        """The code of the pool, which is started if need be."""
        return shared_pool(self.threads, self.store.get(POOL_KEY) or b"").image

    def load(
        self, program: Program, weights: Mapping[Weight, Array], streams: RandomStreams, timings: Array | None = None
    ) -> Callable[..., Any]:
        return load_program(program, weights, self.threads, streams, timings)
