"""Choosing Winograd's method for the 3x3 convolutions that it speeds up."""

from __future__ import annotations

from collections.abc import Callable

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import FLOAT32, TensorType
from fuseline.ops.composites.winograd import (
    POINTS,
    winograd_conv,
    winograd_input,
    winograd_output,
    winograd_products,
    winograd_weights,
)
from fuseline.trace import Tensor

# A rough model of one core, in cycles. Transformed weights are up to four times larger, and come from memory.
_MULTIPLIES_PER_CYCLE = 24
_WEIGHTS_PER_CYCLE = 0.9
_CYCLES_PER_TRANSFORMED_ELEMENT = 0.6
_WORTHWHILE = 0.85
_MOST_REREAD_WEIGHTS = 1 << 20


def use_winograd(graph: Graph) -> None:
    with t.Trace(graph) as trace:
        for node in graph.walk():
            if node.kind == "fsl::conv" and (size := _best_tile(node)):
                with trace.at(node, node.origin):
                    node.output.replace_uses(_convolve(node, size).value)
                node.erase()


def _best_tile(node: Node) -> int | None:
    weight, attrs = Tensor(node.inputs[1]).array, node.attrs
    if weight is None or weight.dtype != FLOAT32 or weight.shape[:-2] != (3, 3) or attrs["groups"] != 1:
        return None
    if attrs["strides"] + attrs["dilations"] != (1,) * 4 or min(weight.shape[2:]) < 16:
        return None
    (batch, height, width, outputs), inputs = map(dims.estimate, node.output.shape), weight.shape[2]

    def cycles(rows: int, products: int) -> float:
        arithmetic, reading = rows / _MULTIPLIES_PER_CYCLE, 1 / _WEIGHTS_PER_CYCLE
        return float(products * inputs * outputs * (max(arithmetic, reading) + 0.3 * min(arithmetic, reading)))

    def tiled_cycles(size: int) -> float:
        tiles, points = batch * -(-height // size) * -(-width // size), (size + 2) ** 2
        return float(cycles(tiles, points) + tiles * points * (inputs + outputs) * _CYCLES_PER_TRANSFORMED_ELEMENT)

    best = min(POINTS, key=tiled_cycles)
    return best if batch and tiled_cycles(best) < _WORTHWHILE * cycles(batch * height * width, 9) else None


def _convolve(node: Node, size: int) -> Tensor:
    (x, weight), extent, before = map(Tensor, node.inputs), node.output.shape[1:3], node.attrs["before"]
    tiles = tuple(dims.ceil_divide(length, size) for length in extent)
    weights = t.constant(winograd_weights(t.to_array(weight), size))
    if _is_one_kernel(dims.estimate(x.shape[0] * dims.product(tiles)), *map(dims.estimate, weights.shape)):
        return _insert(winograd_conv, [x, weights], node.output.shape, size=size, before=before, extent=extent)
    shape = (weights.shape[0], x.shape[0], *tiles, x.shape[3])
    spread = _insert(winograd_input, [x], shape, size=size, before=before, tiles=tiles)
    return _insert(winograd_output, [winograd_products(spread, weights)], node.output.shape, size=size, extent=extent)


def _is_one_kernel(tiles: int, points: int, inputs: int, outputs: int) -> bool:
    """One kernel reads the weights again for each block of tiles. Three pass the transformed image through memory."""
    return points * inputs * outputs <= _MOST_REREAD_WEIGHTS and tiles * (inputs + outputs) >= 2 * inputs * outputs


def _insert(step: Callable[..., Tensor], operands: list[Tensor], shape: dims.Shape, **attrs: object) -> Tensor:
    """The sizes are known to fit, and tracing the step's definition would guard them again."""
    values, types = [x.value for x in operands], [TensorType(FLOAT32, shape)]
    return Tensor(t.current().insert(f"fsl::{step.__name__}", values, types, attrs).output)
