"""Making scales and zero points the arguments of their groups, so that quantised layers of one shape share a kernel."""

from __future__ import annotations

from fuseline.ir.graph import Graph, Node
from fuseline.passes.rules import uniform_value
from fuseline.trace import Tensor

_ON_BYTES = {"fsl::quantize", "fsl::byte_conv", "fsl::byte_matmul"}
_INDIFFERENT = _ON_BYTES | {"fsl::add", "fsl::sub", "fsl::mul"}  # They are no faster for knowing an operand.


def pass_scales_as_arguments(graph: Graph) -> None:
    for group in graph.walk():
        if group.subgraph and any(node.kind in _ON_BYTES for node in group.subgraph.nodes):
            for constant in filter(_is_scale, group.subgraph.nodes):
                constant.output.replace_uses(group.subgraph.add_input(constant.output.type))
                group.set_inputs([*group.inputs, constant.insert_before(group).output])


def _is_scale(node: Node) -> bool:
    """A zero point of 0, or a scale of 1, does save work."""
    x = Tensor(node.output)
    is_plain_operand = x.is_constant and all(use.node.kind in _INDIFFERENT for use in node.output.uses)
    return is_plain_operand and uniform_value(x, among=(0, 1)) is None
