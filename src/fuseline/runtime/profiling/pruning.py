"""Removes the blocks that constants alone rule out, before anything is made of what those would write.

A scripted batch norm updates its statistics `if self.training`, for example, and they would not count as weights.
"""

from __future__ import annotations

from fuseline.ir import registry
from fuseline.ir.constants import CONSTANT, make_constant
from fuseline.ir.effects import IF
from fuseline.ir.graph import Block, Graph, Node

_IDENTITY_TESTS = ("aten::__is__", "aten::__isnot__")
_TESTS = tuple(f"aten::{name}" for name in ("__not__", "__and__", "__or__", "eq", "ne", "lt", "le", "gt", "ge"))


def prune(graph: Graph) -> bool:
    """Tells whether it removed any."""
    has_pruned = False
    for node in list(graph.walk()):
        sources = [value.node for value in node.inputs]
        operands = [source.attrs.get("value") for source in sources if source and source.kind == CONSTANT]
        if node.block is None or len(operands) < len(sources):
            continue
        if node.kind == IF:
            inline_branch(node, node.blocks[0 if operands[0] else 1])
            has_pruned = True
        elif (node.kind in _IDENTITY_TESTS and any(x is None for x in operands)) or (
            node.kind in _TESTS and all(type(x) in (bool, int, float, str) for x in operands)
        ):
            operator = registry.operator_of(node)
            if overload := operator and operator.host_overload(operands):
                answer = make_constant(overload.function(*operands)).insert_before(node)
                node.output.replace_uses(answer.output)
                node.erase()
                has_pruned = True
    return has_pruned


def inline_branch(branch: Node, block: Block) -> None:
    for node in block.nodes:
        node.insert_before(branch)
    for value, result in zip(branch.outputs, block.outputs, strict=True):
        value.replace_uses(result)
    branch.erase()
