"""Putting contractions into the forms that their kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fuseline import trace as t
from fuseline.cpu.depthwise import MOST_TAPS, is_depthwise
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import FLOAT32, FLOATS, INT32
from fuseline.trace import Tensor

_FEW_CHANNELS = 8
_FEW_ROWS = 2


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


def _thin_product(node: Node, left: Tensor, right: Tensor) -> Tensor | None:
    """With one column, or a row or two and no packed weights, a tile would spend its time on packing or on zeros."""
    if node.kind != "fsl::matmul":
        return None
    rows = dims.product(left.shape[:-1]) if dims.product(right.shape[:-2]) == 1 else left.shape[-2]
    if right.shape[-1] != 1 and (right.array is not None or dims.interval(rows)[1] > _FEW_ROWS):
        return None
    return t.reduce(t.unsqueeze(left, -1) * t.unsqueeze(right, -3), "add", [-2])


def _long_depthwise(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    kernel = weight.shape[:-2]
    if not is_depthwise(node) or math.prod(map(dims.estimate, kernel)) <= MOST_TAPS:
        return None
    windows = t.windows(_padded(node, x), range(1, x.rank - 1), kernel, node.attrs["strides"], node.attrs["dilations"])
    total = t.reduce(
        t.move_axis(windows, x.rank - 1, -1) * t.squeeze(weight, -2), "add", range(x.rank - 1, windows.rank - 1)
    )
    return t.assume_shape(total, node.output.shape)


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
    _thin_product,
    _long_depthwise,
    _pad_thin_input,
)
