"""Recognition of the composites that exporters spell out, by the rules of `recognizers/`."""

from __future__ import annotations

from fuseline.ir.graph import Graph
from fuseline.passes.dead_code import remove_dead_code
from fuseline.passes.recognizers import attention, gelu, layer_norm
from fuseline.passes.rules import apply_rules
from fuseline.passes.simplifications import views

# The view rules cancel the transpose that gives attention its key against the one that the model had.
RULES = (*gelu.RULES, *layer_norm.RULES, *attention.RULES, *views.RULES)


def recognize_composites(graph: Graph) -> None:
    """Turn GELU, layer norm and attention into their composites. The rules expect a graph that is simplified."""
    if apply_rules(graph, RULES):
        remove_dead_code(graph)
