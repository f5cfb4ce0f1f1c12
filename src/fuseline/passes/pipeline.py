"""The one driver that runs a back end's table of passes, and gives each its timing, dump and verification."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from fuseline import log
from fuseline.ir.graph import Graph
from fuseline.passes.backend import Backend, Pass


def run_passes(graph: Graph, backend: Backend[Any], only: Sequence[Pass] | None = None) -> None:
    for step in backend.passes if only is None else only:
        start = time.perf_counter()
        step.run(graph, backend)
        log.write("passes", f"{step.name} took {time.perf_counter() - start:.3f} s")
        if log.is_on("ir"):
            log.write("ir", f"after {step.name}:\n{graph}")
        if log.is_on("verify"):
            graph.verify()
