"""Reducing a large tensor to a few numbers in two stages, so that threads can share the first."""

from __future__ import annotations

import math

from fuseline import trace as t
from fuseline.codegen.halves import HALVES
from fuseline.ir import dims
from fuseline.ir.dims import likely
from fuseline.ir.graph import Graph, Node
from fuseline.trace import Tensor

_LARGE = 1 << 15
_FEW = 4
_SHORT_ROW, _BLOCK = 128, 4096


def split_reductions(graph: Graph) -> None:
    with t.Trace(graph) as trace:
        for node in graph.walk():
            if node.kind == "fsl::reduce" and _is_large(node):
                with trace.at(node, node.origin):
                    partial = _first_stage(Tensor(node.inputs[0]), node.attrs["combine"], node.attrs["axes"])
                if partial is not None:
                    node.set_input(0, partial.value)


def _is_large(node: Node) -> bool:
    if node.output.dtype in HALVES:  # Its partial totals would be rounded.
        return False
    size = dims.product(map(likely, node.inputs[0].shape))
    return dims.estimate(size) >= _LARGE


def _first_stage(x: Tensor, combine: str, axes: tuple[int, ...]) -> Tensor | None:
    axis, length = axes[-1], x.shape[axes[-1]]
    kept = [1 if place in axes else dims.estimate(size) for place, size in enumerate(x.shape)]
    if math.prod(kept[:axis]) >= _FEW:
        return None
    if math.prod(kept) >= _FEW:  # A total for each channel of an image. Threads take rows, which they have just made.
        is_worthwhile = len(axes) > 1 and dims.estimate(x.size) >= 4 * _LARGE
        return t.reduce(x, combine, axes[1:], keepdims=True) if is_worthwhile else None
    if len(axes) > 1 and likely(length) >= _SHORT_ROW:
        return t.reduce(x, combine, [axis], keepdims=True)
    if len(axes) > 1:
        return t.reduce(x, combine, axes[-2:], keepdims=True) if len(axes) > 2 else None
    if likely(length) < 32 * _BLOCK:  # A single row of this length is most likely a softmax's, and fuses as it is.
        return None
    blocks = length // _BLOCK
    whole = t.strided_slice(x, {axis: (0, 1, blocks * _BLOCK)})
    blocked = t.emit("reshape", whole, shape=(*x.shape[:axis], blocks, _BLOCK, *x.shape[axis + 1 :]))
    rest = t.strided_slice(x, {axis: (blocks * _BLOCK, 1, length % _BLOCK)})
    return t.concat([t.reduce(blocked, combine, [axis + 1]), rest], axis)
