"""Putting contractions into the forms that their kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fuseline import trace as t
from fuseline.cpu.depthwise import MOST_UNROLLED, fills_vectors, is_depthwise
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import FLOAT32, FLOATS, INT8, INT16, INT32, UINT8
from fuseline.passes.simplifications.views import reshaped
from fuseline.prims.movement import VIEWS
from fuseline.trace import Tensor

_FEW_CHANNELS = 8
_FILTER_CHANNELS = 3
_MOST_FILTER_STRIDE = 2  # Pixels further apart cost more to bring together than the idle lanes do.
_FEW_ROWS = 2
_FEW_GROUP_OUTPUTS = 8
_COPIES_PER_TAP = 4  # What a tile spends on a tap of one group, in elements that could be copied instead.


def legalize(graph: Graph) -> None:
    with t.Trace(graph) as trace:
        for step in _STEPS:
            for node in graph.walk():
                if node.kind in ("fsl::matmul", "fsl::conv"):
                    with trace.at(node, node.origin):
                        result = step(node, *map(Tensor, node.inputs))
                    if result is not None:
                        node.output.replace_uses(result.value)
                        node.erase()


def _again(node: Node, left: Tensor, right: Tensor, **changes: Any) -> Tensor:
    return t.emit(node.kind.removeprefix("fsl::"), left, right, **node.attrs | changes)


def _padded(node: Node, x: Tensor) -> Tensor:
    return t.pad(x, (0, *node.attrs["before"], 0), (0, *node.attrs["after"], 0))


def _nothing_to_sum(node: Node, left: Tensor, right: Tensor) -> Tensor | None:
    return t.full(node.output.shape, 0, left.dtype) if 0 in left.shape + right.shape else None


def _widen(node: Node, left: Tensor, right: Tensor) -> Tensor | None:
    if left.dtype.itemsize >= 4:
        return None
    wide = FLOAT32 if left.dtype in FLOATS else INT32
    return t.cast(_again(node, t.cast(left, wide), t.cast(right, wide)), left.dtype)


def _magnitude(x: Tensor) -> float:
    """A limit on the absolute value of an integer tensor's elements."""
    node = x.value.node
    if x.array is not None:
        return max(-int(x.array.min()), int(x.array.max()))
    if node is None or x.dtype not in (INT32, INT16):
        return 1 << (8 * x.dtype.itemsize)
    operands = [Tensor(value) for value in node.inputs]
    if node.kind == "fsl::sub" and not any(y.value.node and y.value.node.kind == node.kind for y in operands):
        return sum(map(_magnitude, operands))
    if node.kind in VIEWS or (node.kind == "fsl::cast" and operands[0].dtype in (INT8, UINT8)):
        return _magnitude(operands[0])
    return math.inf


def _quantized_product(node: Node, left: Tensor, right: Tensor) -> Tensor | None:
    """Bytes less their zero points fit int16, of which one instruction multiplies and adds two pairs in each lane."""
    if node.kind != "fsl::matmul" or left.dtype != INT32 or right.array is None or right.shape[-1] == 1:
        return None
    if max(_magnitude(left), _magnitude(right)) >= 2**15:
        return None
    odd = right.shape[-2] % 2
    left = t.pad(t.cast(left, INT16), [0] * left.rank, [*[0] * (left.rank - 1), odd])
    right = t.pad(t.cast(right, INT16), [0] * right.rank, [*[0] * (right.rank - 2), odd, 0])
    return _again(node, left, right, dtype=INT32)


def _thin_product(node: Node, left: Tensor, right: Tensor) -> Tensor | None:
    """With one column, or a row or two and no packed weights, a tile would spend its time on packing or on zeros."""
    if node.kind != "fsl::matmul":
        return None
    rows = dims.product(left.shape[:-1]) if dims.product(right.shape[:-2]) == 1 else left.shape[-2]
    if right.shape[-1] != 1 and (right.array is not None or dims.interval(rows)[1] > _FEW_ROWS):
        return None
    return t.reduce(t.unsqueeze(left, -1) * t.unsqueeze(right, -3), "add", [-2])


def _uneven_groups(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    """Small groups that no vector holds a whole number of would each take a tile, and leave most of it idle.

    With each output channel's inputs copied into planes, it is a depthwise convolution with an axis across those.
    """
    if node.kind != "fsl::conv" or (groups := node.attrs["groups"]) == 1:
        return None
    attrs, (*kernel, depth, channels) = node.attrs, map(dims.estimate, weight.shape)
    outputs, pixels = channels // groups, x.shape[:-1]
    if outputs >= _FEW_GROUP_OUTPUTS or fills_vectors(depth, outputs, _FEW_GROUP_OUTPUTS):
        return None
    if depth * outputs > _COPIES_PER_TAP * (math.prod(kernel) + 2):
        return None
    copies = t.emit("broadcast", reshaped(x, (*pixels, groups, 1, depth)), shape=(*pixels, groups, outputs, depth))
    planes = t.move_axis(reshaped(copies, (*pixels, channels, depth)), -1, 1)
    across = {name: (1, *attrs[name]) for name in ("strides", "dilations")}
    across |= {name: (0, *attrs[name]) for name in ("before", "after")}
    factors = t.unsqueeze(t.move_axis(weight, -2, 0), -2)
    return reshaped(_again(node, planes, factors, groups=channels, **across), node.output.shape)


def _long_depthwise(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    kernel = weight.shape[:-2]
    if not is_depthwise(node) or dims.estimate(kernel[-1]) <= MOST_UNROLLED:
        return None
    windows = t.windows(_padded(node, x), range(1, x.rank - 1), kernel, node.attrs["strides"], node.attrs["dilations"])
    total = t.reduce(
        t.move_axis(windows, x.rank - 1, -1) * t.squeeze(weight, -2), "add", range(x.rank - 1, windows.rank - 1)
    )
    return t.assume_shape(total, node.output.shape)


def _filter(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    """So few channels would leave most lanes idle, as in filtering an image or a sound. Pixels fill them instead."""
    if node.kind != "fsl::conv" or max(map(dims.estimate, (x.shape[-1], weight.shape[-1]))) > _FILTER_CHANNELS:
        return None
    if node.attrs["strides"][-1] > _MOST_FILTER_STRIDE:
        return None
    attrs, (*kernel, depth, channels), pixels = node.attrs, weight.shape, node.output.shape[1:-1]
    groups, rank = attrs["groups"], len(kernel)
    planes = t.pad(t.move_axis(x, -1, 1), (0, 0, *attrs["before"]), (0, 0, *attrs["after"]))
    windows = t.emit(
        "window",
        planes,
        axes=tuple(range(2, x.rank)),
        counts=pixels,
        sizes=tuple(kernel),
        strides=attrs["strides"],
        dilations=attrs["dilations"],
    )
    windows = t.emit("reshape", windows, shape=(x.shape[0], groups, 1, depth, *pixels, *kernel))
    factors = t.transpose(weight, (rank + 1, rank, *range(rank)))
    factors = t.emit("reshape", factors, shape=(groups, channels // groups, depth, *[1] * rank, *kernel))
    total = t.reduce(windows * factors, "add", (3, *range(-rank, 0)))
    return t.move_axis(t.emit("reshape", total, shape=(x.shape[0], channels, *pixels)), 1, -1)


def _pad_thin_input(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    """With real zeros around it, a whole row of taps over an image's few channels is one run of memory."""
    if node.kind != "fsl::conv" or node.attrs["groups"] > 1 or dims.estimate(x.shape[-1]) > _FEW_CHANNELS:
        return None
    none = (0,) * (x.rank - 2)
    if node.attrs["before"] == node.attrs["after"] == none:
        return None
    return _again(node, _padded(node, x), weight, before=none, after=none)


_STEPS: tuple[Callable[[Node, Tensor, Tensor], Tensor | None], ...] = (
    _nothing_to_sum,
    _widen,
    _quantized_product,
    _thin_product,
    _filter,
    _uneven_groups,
    _long_depthwise,
    _pad_thin_input,
)
