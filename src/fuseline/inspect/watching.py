"""A model whose compilations are inspected as they happen, so that a report needs none of its own."""

from __future__ import annotations

import gc
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from fuseline.cpu.backend import CpuBackend
from fuseline.cpu.launch.links import Link, Program, Weight
from fuseline.formats.program import ModuleSource
from fuseline.formats.source import Source
from fuseline.inspect.inspection import Inspection, PassSnapshot, inspect, run_passes_in_view
from fuseline.inspect.layers import LayerNames
from fuseline.inspect.profile import time_launches
from fuseline.ir.graph import Graph
from fuseline.lower.layers import module_paths
from fuseline.passes.backend import Compilation
from fuseline.passes.buffers import MemoryPlan
from fuseline.prims.define import Array
from fuseline.random_streams import RandomStreams
from fuseline.runtime.function import Version
from fuseline.runtime.loading import runner_for
from fuseline.runtime.model import Model, model_of
from fuseline.runtime.session import Session
from fuseline.runtime.store.cache import store_for
from fuseline.runtime.store.kernels import kernels_in
from fuseline.runtime.tracer import Tracer


class WatchedSession(Session):
    """A cached version keeps no graph to describe, so the passes run again. Its kernels are not compiled again."""

    timing_seconds: float | None = None  # How long to time the kernels of each native call.
    keeps_passes = False  # Whether to keep the graph's text after each pass.
    names: LayerNames

    @cached_property
    def backend(self) -> _WatchedBackend:
        return _WatchedBackend(self)

    def model(self, source: Source, path: str) -> Model:
        """Of a source that was read from `path`. As with `load`, a pipe or a custom operator leaves nothing on disk."""
        if os.path.isfile(path) and not self.is_extended and (store := store_for(self)):
            self.kernel_store = kernels_in(store, self.target)
        self.names = LayerNames(source.graph)
        runner = runner_for(source, self)
        if self.state and isinstance(source, ModuleSource):
            self.state.layers = module_paths(source.root)
        return model_of(runner)

    def watch(self, call: Callable[[], Any]) -> tuple[list[Inspection], Any]:
        """The native calls that the model's first call is made of, and its result."""
        seen = []

        def look(tracer: Tracer, arrays: Sequence[Array], version: Version) -> None:
            inspection, counters = self.backend.latest, self.backend.counters
            inspection.guards = version.key.signature.in_words()
            if self.timing_seconds is not None:
                times = time_launches(partial(version.entry, *arrays), counters, self.target, self.timing_seconds)
                for kernel, (seconds, runs) in zip(inspection.launches, times, strict=True):
                    kernel.seconds, kernel.runs = (kernel.seconds or 0) + seconds, kernel.runs + runs
            seen.append((weakref.ref(version), inspection))

        self.on_version = look
        result = call()
        if self.operators.first_calls:  # The first call only found the types of a custom operator's results.
            call()
        self.kernel_store.save()
        gc.collect()  # Frees the versions that the host dropped, such as one that folded an attribute that changes.
        return [inspection for version, inspection in seen if version()], result


class _WatchedBackend(CpuBackend):
    """`latest` describes the program that was compiled last, and `counters` gets its launches' ticks and runs."""

    def __init__(self, session: WatchedSession) -> None:
        super().__init__(session.target, session.threads, session.precision, session.kernel_store)
        self._session, self.is_timed = session, session.timing_seconds is not None
        self._snapshots: list[PassSnapshot] = []
        self._counters: dict[Program, Array] = {}

    def optimize(self, graph: Graph) -> None:
        if self._session.keeps_passes:
            self._snapshots = run_passes_in_view(graph, self)
        else:
            super().optimize(graph)

    def generate(
        self, graph: Graph, meanwhile: Callable[[Sequence[Link], MemoryPlan], object] | None = None
    ) -> Compilation[Program]:
        compilation = super().generate(graph, meanwhile)
        self.latest = inspect(graph, compilation, self._session.names)
        self.latest.snapshots, self._snapshots = self._snapshots, []
        self.counters = self._counters[compilation.program] = np.zeros((len(compilation.launches), 2), np.int64)
        return compilation

    def load(
        self, program: Program, weights: Mapping[Weight, Array], streams: RandomStreams, timings: Array | None = None
    ) -> Callable[..., Any]:
        return super().load(program, weights, streams, self._counters[program])
