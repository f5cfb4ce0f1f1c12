"""The passes over a primitive graph, in order, and the one driver that runs them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fuseline import log
from fuseline.ir.graph import Graph
from fuseline.passes.chain import chain_convolutions
from fuseline.passes.cse import merge_duplicates
from fuseline.passes.dead_code import remove_dead_code
from fuseline.passes.expand import expand_composites
from fuseline.passes.fuse import fuse
from fuseline.passes.group_norm import split_group_norms
from fuseline.passes.hoist import hoist_products
from fuseline.passes.layout import choose_layouts
from fuseline.passes.legalize import legalize
from fuseline.passes.recognize import recognize_composites
from fuseline.passes.separate_pools import separate_pools
from fuseline.passes.simplify import simplify
from fuseline.passes.split_reductions import split_reductions
from fuseline.passes.unify import unify_sizes
from fuseline.passes.winograd import use_winograd


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Graph], None]


# What holds for any machine. Export branches off after these.
PORTABLE = (
    Pass("dead-code", remove_dead_code),  # Lowering leaves much behind, and a dead user blocks a rewrite.
    Pass("unify", unify_sizes),
    Pass("cse", merge_duplicates),
    Pass("simplify", simplify),
    Pass("recognize", recognize_composites),  # After simplify, which leaves fewer spellings to know.
)
PIPELINE = (
    *PORTABLE,
    Pass("group-norm", split_group_norms),
    Pass("expand", expand_composites),
    Pass("unify", unify_sizes),  # Expansion restates the sizes that its guards equate.
    Pass("layout", choose_layouts),
    Pass("dead-code", remove_dead_code),
    Pass("cse", merge_duplicates),
    Pass("simplify", simplify),  # Cancels the transposes that layout brought together, and then folds batch norm.
    Pass("hoist", hoist_products),
    Pass("winograd", use_winograd),  # After simplify, which folds scales into the weights as they were.
    Pass("legalize", legalize),  # After simplify, which would put padding back into convolutions.
    Pass("separate-pools", separate_pools),
    Pass("split-reductions", split_reductions),
    Pass("cse", merge_duplicates),  # Products that share an operand have each converted it.
    Pass("dead-code", remove_dead_code),  # Before fusion: a dead user would keep a value in memory.
    Pass("fuse", fuse),
    Pass("dead-code", remove_dead_code),
    Pass("chain", chain_convolutions),
)


def run_passes(graph: Graph, passes: Sequence[Pass] = PIPELINE) -> None:
    for step in passes:
        start = time.perf_counter()
        step.run(graph)
        log.write("passes", f"{step.name} took {time.perf_counter() - start:.3f} s")
        if log.is_on("ir"):
            log.write("ir", f"after {step.name}:\n{graph}")
        if log.is_on("verify"):
            graph.verify()
