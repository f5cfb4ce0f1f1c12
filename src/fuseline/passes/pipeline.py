"""The passes that hold for any machine, in order, and the one driver that runs a table of passes."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fuseline import log
from fuseline.ir.graph import Graph
from fuseline.passes.cse import merge_duplicates
from fuseline.passes.dead_code import remove_dead_code
from fuseline.passes.recognize import recognize_composites
from fuseline.passes.simplify import simplify
from fuseline.passes.unify import unify_sizes


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph], None]


PORTABLE = (
    Pass("dead-code", remove_dead_code),  # Lowering leaves much behind, and a dead user blocks a rewrite.
    Pass("unify", unify_sizes),
    Pass("cse", merge_duplicates),
    Pass("simplify", simplify),
    Pass("recognize", recognize_composites),  # After simplify, which leaves fewer spellings to know.
)


def run_passes(graph: Graph, passes: Sequence[Pass]) -> None:
    for step in passes:
        start = time.perf_counter()
        step.run(graph)
        log.write("passes", f"{step.name} took {time.perf_counter() - start:.3f} s")
        if log.is_on("ir"):
            log.write("ir", f"after {step.name}:\n{graph}")
        if log.is_on("verify"):
            graph.verify()
