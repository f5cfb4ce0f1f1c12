"""Choosing Winograd's method for the 3x3 convolutions that it speeds up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import FLOAT32, TensorType
from fuseline.ops.composites.winograd import (
    POINTS,
    tile_counts,
    winograd_conv,
    winograd_input,
    winograd_output,
    winograd_products,
    winograd_weights,
)
from fuseline.passes.backend import Backend
from fuseline.trace import Tensor

# A rough model of one core, in cycles. Transformed weights are up to four times larger, and come from memory.
_MULTIPLIES_PER_CYCLE = 24
_WEIGHTS_PER_CYCLE = 0.9
_CYCLES_PER_TRANSFORMED_ELEMENT = 0.6
_WORTHWHILE = 0.85
_MOST_REREAD_WEIGHTS = 1 << 20


def use_winograd(graph: Graph, backend: Backend[Any]) -> None:
    with t.Trace(graph) as trace:
        for node in graph.walk():
            if node.kind == "fsl::conv" and _pays(node):
                transformed = winograd_weights(t.to_array(Tensor(node.inputs[1])))
                if np.isfinite(transformed).all():
                    with trace.at(node, node.origin):
                        node.output.replace_uses(_convolve(node, t.constant(transformed)).value)
                    node.erase()


def _pays(node: Node) -> bool:
    weight, attrs = Tensor(node.inputs[1]).array, node.attrs
    if weight is None or weight.dtype != FLOAT32 or weight.shape[:-2] != (3, 3) or attrs["groups"] != 1:
        return False
    if attrs["strides"] + attrs["dilations"] != (1,) * 4 or min(weight.shape[2:]) < 16:
        return False
    (batch, height, width, outputs), inputs = map(dims.estimate, node.output.shape), weight.shape[2]

    def cycles(rows: int, products: int) -> float:
        arithmetic, reading = rows / _MULTIPLIES_PER_CYCLE, 1 / _WEIGHTS_PER_CYCLE
        return float(products * inputs * outputs * (max(arithmetic, reading) + 0.3 * min(arithmetic, reading)))

    tiles = batch * -(-height // 2) * -(-width // 2)
    tiled = cycles(tiles, POINTS) + tiles * POINTS * (inputs + outputs) * _CYCLES_PER_TRANSFORMED_ELEMENT
    return batch > 0 and tiled < _WORTHWHILE * cycles(batch * height * width, 9)


def _convolve(node: Node, transformed: Tensor) -> Tensor:
    (x, weight), shape = map(Tensor, node.inputs), node.output.shape
    attrs, tiles = {"before": node.attrs["before"], "extent": shape[1:3]}, tile_counts(shape[1:3])
    if _is_one_kernel(dims.estimate(x.shape[0] * dims.product(tiles)), *map(dims.estimate, transformed.shape)):
        return _insert(winograd_conv, [x, transformed, weight], shape, **attrs)
    patches = _insert(winograd_input, [x], (POINTS, x.shape[0], *tiles, x.shape[3]), **attrs)
    return _insert(winograd_output, [winograd_products(patches, transformed), x, weight], shape, **attrs)


def _is_one_kernel(tiles: int, points: int, inputs: int, outputs: int) -> bool:
    """One kernel reads the weights again for each block of tiles. Three pass the transformed image through memory."""
    return points * inputs * outputs <= _MOST_REREAD_WEIGHTS and tiles * (inputs + outputs) >= 2 * inputs * outputs


def _insert(step: Callable[..., Tensor], operands: list[Tensor], shape: dims.Shape, **attrs: object) -> Tensor:
    """The sizes are known to fit, and tracing the step's definition would guard them again."""
    values, types = [x.value for x in operands], [TensorType(FLOAT32, shape)]
    return Tensor(t.current().insert(f"fsl::{step.__name__}", values, types, attrs).output)
