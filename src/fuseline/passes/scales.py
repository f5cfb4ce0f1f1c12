"""Making single numbers that were trained or calibrated the arguments of their groups, such as scales and zero points.

Layers of one shape then share a kernel, and the code holds for a model with other such numbers.
"""

from __future__ import annotations

import numpy as np

from fuseline.ir.graph import Graph, Node
from fuseline.ir.sealed import peeked
from fuseline.ir.types import FLOAT32, FLOATS, INT8, UINT8
from fuseline.prims.sources import contents_of

_ON_BYTES = "quantize", "dequantize", "byte_conv", "byte_matmul"
_INDIFFERENT = {f"fsl::{name}" for name in (*_ON_BYTES, "add", "sub", "mul", "pad")}  # No faster for a known operand.


def pass_scales_as_arguments(graph: Graph) -> None:
    for group in graph.walk():
        if (body := group.subgraph) is None:
            continue
        has_bytes = any(x.dtype in (INT8, UINT8) for x in (*body.inputs, *(node.output for node in body.nodes)))
        for constant in [node for node in body.nodes if _is_measured(node, has_bytes)]:
            constant.output.replace_uses(body.add_input(constant.output.type))
            group.set_inputs([*group.inputs, constant.insert_before(group).output])


def _is_measured(node: Node, is_beside_bytes: bool) -> bool:
    """A zero point of 0, or a scale of 1, does save work. Elsewhere, a number of few digits was written by hand.

    Either answer is right for any value, so the value is only peeked at.
    """
    contents = contents_of(node.output)
    if contents is None or not all(use.node.kind in _INDIFFERENT for use in node.output.uses):
        return False
    number = peeked(contents).flat[0]
    if is_beside_bytes and contents.dtype.itemsize <= 4:
        return bool(number != 0 and (number != 1 or contents.dtype not in FLOATS))
    return contents.dtype == FLOAT32 and len(np.format_float_scientific(abs(number)).partition("e")[0]) > len("1.234")
