"""`precision="int8"`: quantises both operands of a float model's large products and convolutions.

A weight gets a scale for each output channel. The other operand gets one for each row or image as it arrives, so
nothing is calibrated and no sample sees another. `keep_bytes` then makes integer products of what this pass leaves.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.sealed import Contents, ask, derive
from fuseline.ir.types import FLOAT32, FLOAT64, FLOATS, INT8, UINT8
from fuseline.ops.composites.quantization import dequantize, quantize
from fuseline.passes.quantized import LONGEST_SUM
from fuseline.passes.rules import operands, rebuild, under_views
from fuseline.prims.movement import VIEWS
from fuseline.trace import Tensor
from fuseline.weights.quantized import LEAST_PEAK, rounded_to_bytes
from fuseline.weights.questions import is_one_unsigned_value

# Below any of these, which are for one group, quantising the input costs about what the integer product saves.
_LEAST_CHANNELS, _LEAST_DEPTH, _LEAST_OUTPUTS, _LEAST_WEIGHTS = 16, 128, 32, 1 << 14
_KEEPS_SIGN = {f"fsl::{name}" for name in ("add", "mul", "min", "concat", "pad", "reduce")} | VIEWS


def quantize_products(graph: Graph) -> None:
    unsigned = _never_negative(graph)
    weight_in_bytes = cache(lambda weight: derive(rounded_to_bytes, Tensor(weight).contents))
    with t.Trace(graph) as trace:
        for node in list(graph.walk()):
            if (
                node.kind in ("fsl::matmul", "fsl::conv")
                and _gains(node)
                and (found := weight_in_bytes(node.inputs[1]))
            ):
                with trace.at(node, node.origin):
                    result = _in_bytes(node, found[0], found[1], is_unsigned=node.inputs[0] in unsigned)
                node.output.replace_uses(result.value)
                node.erase()


def _gains(node: Node) -> bool:
    """Only the weight decides, or a row would be treated differently in a larger batch."""
    x, weight = operands(node)
    if not weight.is_constant or x.dtype not in FLOATS or x.dtype == FLOAT64 or 0 in node.output.shape:
        return False
    *taps, channels, outputs = map(dims.nominal, weight.shape)
    if node.kind == "fsl::matmul" and math.prod(taps) != 1:
        return False
    if not _is_row_wise(node) and sum(size != 1 for size in x.shape[1:-1]) < 2:
        return False  # One scale for a whole sequence would make each step depend on the padding, and on later steps.
    depth, outputs = math.prod(taps) * channels, outputs // int(node.attrs.get("groups", 1))
    is_wide = channels >= _LEAST_CHANNELS and outputs >= _LEAST_OUTPUTS
    return is_wide and _LEAST_DEPTH <= depth <= LONGEST_SUM and depth * outputs >= _LEAST_WEIGHTS


def _is_row_wise(node: Node) -> bool:
    """Whether each row of the result comes from one row of the input. A pixel's channels are a row."""
    if node.kind == "fsl::matmul":
        return True
    is_padded = any(amount != 0 for amount in (*node.attrs["before"], *node.attrs["after"]))
    return dims.product(node.inputs[1].shape[:-2]) == 1 and node.attrs["groups"] == 1 and not is_padded


def _in_bytes(node: Node, weight: Contents, scales: Contents, is_unsigned: bool) -> Tensor:
    x, is_row_wise = t.cast(Tensor(node.inputs[0]), FLOAT32), _is_row_wise(node)
    if is_row_wise and (strides := node.attrs.get("strides")):
        x = t.strided_slice(x, {axis: (0, step, node.output.shape[axis]) for axis, step in enumerate(strides, 1)})
    zero, one = t.constant(0, UINT8 if is_unsigned else INT8), t.constant(1, FLOAT32)
    peak, steps = _peak(x, -1 if is_row_wise else 1), int(np.iinfo(zero.dtype).max)
    # The peak stays outside both composites: no element is divided, and the weight's scales remain constants.
    left = dequantize(quantize(x * (steps / peak), one, zero), one)
    right = t.reshape(t.constant(weight), weight.shape[-2:] if is_row_wise else weight.shape)
    right = dequantize(right, t.constant(scales) / steps)
    product = t.emit("matmul", left, right) if is_row_wise else rebuild(node, left, right)
    return t.reshape(t.cast(product * peak, node.output.dtype), node.output.shape)


def _peak(x: Tensor, first_axis: int) -> Tensor:
    """The largest magnitude over the axes from `first_axis` on. NaN unless all are finite, as the result then is."""
    peak = t.reduce(abs(x), "max", range(x.axis(first_axis), x.rank), keepdims=True)
    return t.where(peak < math.inf, t.maximum(peak, LEAST_PEAK), math.nan)


def _never_negative(graph: Graph) -> set[Value]:
    found: set[Value] = set()

    def is_known(value: Value) -> bool:
        x = under_views(Tensor(value))
        return value in found or (x.is_constant and ask(is_one_unsigned_value, x.contents))

    for node in graph.walk():
        if len(node.outputs) != 1 or not node.inputs or node.output.dtype not in FLOATS:
            continue
        if (node.kind == "fsl::max" and any(map(is_known, node.inputs))) or (
            node.kind in _KEEPS_SIGN and all(map(is_known, node.inputs))
        ):
            found.add(node.output)
    return found
