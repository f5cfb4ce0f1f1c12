"""Simplification: the rules of `simplifications/`, constant folding and clean-up, until none has more to do."""

from __future__ import annotations

from fuseline.ir.graph import Graph
from fuseline.passes.cse import merge_duplicates
from fuseline.passes.dead_code import remove_dead_code
from fuseline.passes.rules import apply_rules
from fuseline.passes.simplifications import arithmetic, slices, views, weights
from fuseline.trace import folding

RULES = (*views.RULES, *slices.RULES, *arithmetic.RULES, *weights.RULES)
_KNOWN = frozenset(("fsl::constant", "fsl::dims"))
_ROUNDS = 8  # Models settle in two or three. The limit keeps the pass linear on any graph.


def simplify(graph: Graph) -> None:
    """Make a primitive graph cheaper. NaN, infinities and signed zeros are kept; only rounding may differ."""
    for _ in range(_ROUNDS):
        _clean(graph)
        if not apply_rules(graph, RULES):
            return
    _clean(graph)


def _clean(graph: Graph) -> None:
    _fold_constants(graph)
    merge_duplicates(graph)
    remove_dead_code(graph)


def _fold_constants(graph: Graph) -> None:
    for node in graph.walk():
        known = node.inputs and _KNOWN.issuperset([value.node and value.node.kind for value in node.inputs])
        if known and (folded := folding.fold(node)) is not None:
            folded.insert_before(node).output.name = node.output.name
            node.output.replace_uses(folded.output)
            node.erase()
