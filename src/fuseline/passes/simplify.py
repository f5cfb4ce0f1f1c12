"""Simplification: the rules of `simplifications/`, constant folding and clean-up, until none has more to do."""

from __future__ import annotations

from fuseline.ir.graph import Graph, Node
from fuseline.passes.cse import merge_duplicates
from fuseline.passes.dead_code import remove_dead_code
from fuseline.passes.rules import apply_rules
from fuseline.passes.simplifications import arithmetic, slices, views, weights
from fuseline.trace import folding

RULES = (*views.RULES, *slices.RULES, *arithmetic.RULES, *weights.RULES)
_KNOWN = frozenset(("fsl::constant", "fsl::dims"))
_REACH = 10  # No rule looks at a longer chain of nodes.
_ROUNDS = 8  # Models settle in two or three. The limit keeps the pass linear on any graph.


def simplify(graph: Graph) -> None:
    """Make a primitive graph cheaper. NaN, infinities and signed zeros are kept; only rounding may differ."""
    seen: dict[Node, object] = {}
    for _ in range(_ROUNDS):
        _clean(graph)
        if not apply_rules(graph, RULES, _near_changes(graph, seen)):
            return
    _clean(graph)


def _near_changes(graph: Graph, seen: dict[Node, object]) -> list[Node]:
    """The nodes whose operands, or those operands' uses, are not as `seen` has them, and the nodes soon after."""
    reach: dict[Node | None, int] = {}
    for node in graph.walk():
        state = node.inputs, [value.use_count for value in node.inputs]
        left = _REACH if seen.get(node) != state else max([0, *[reach.get(x.node, 0) - 1 for x in node.inputs]])
        seen[node] = state
        if left:
            reach[node] = left
    return [node for node in reach if node]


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
