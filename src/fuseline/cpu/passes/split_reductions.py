"""Reducing a large tensor to a few numbers in two stages, so that threads can share the first."""

from __future__ import annotations

import math

from fuseline import trace as t
from fuseline.codegen.halves import HALVES
from fuseline.ir import dims
from fuseline.ir.dims import Dim, likely
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import TensorType
from fuseline.passes.groups import POINTWISE
from fuseline.prims.define import replace_axes
from fuseline.trace import Tensor

_LARGE = 1 << 15  # Elements.
_FEW = 4  # Results. With more, threads have enough to share as it is.
_ENDLESS = 1 << 20
_SHORT_ROW, _BLOCK = 128, 4096
_DEEPEST = 32


def split_reductions(graph: Graph) -> None:
    with t.Trace(graph) as trace:
        for node in graph.walk():
            if node.kind == "fsl::reduce" and node.output.dtype not in HALVES:  # Partial totals would be rounded.
                with trace.at(node, node.origin):
                    partial = _first_stage(node)
                if partial is not None:
                    node.set_input(0, partial.value)


def _is_broadcast_back(reduction: Node) -> bool:
    """Whether the result meets its operand's shape again, as in a softmax or a norm, which fuse into one kernel."""
    value = reduction.output
    while value.uses and value.shape == reduction.output.shape and len(value.uses[0].node.outputs) == 1:
        value = value.uses[0].node.output
    return value.shape == reduction.inputs[0].shape


def _first_stage(node: Node) -> Tensor | None:
    x, combine, axes = Tensor(node.inputs[0]), node.attrs["combine"], node.attrs["axes"]
    axis, length = axes[-1], x.shape[axes[-1]]
    kept = [dims.for_one_sample(size) for size in node.output.shape]
    if math.prod(kept[:axis]) >= _FEW:
        return None
    # A second kernel costs a small call next to nothing, so a total over sizes that have no bound is always split.
    is_total = math.prod(kept) < _FEW and not _is_broadcast_back(node)

    def measure(size: Dim) -> int:
        return int(min(dims.interval(size)[1], _ENDLESS)) if is_total else dims.for_one_sample(size)

    count = math.prod(measure(x.shape[place]) for place in axes) * math.prod(kept)
    if count < _LARGE:
        return None
    if math.prod(kept) >= _FEW:  # A total for each channel of an image. Threads take rows, which they have just made.
        return t.reduce(x, combine, axes[1:], keepdims=True) if len(axes) > 1 and count >= 4 * _LARGE else None
    if len(axes) > 1 and likely(length) >= _SHORT_ROW:
        return t.reduce(x, combine, [axis], keepdims=True)
    if len(axes) > 1:
        return t.reduce(x, combine, axes[-2:], keepdims=True) if len(axes) > 2 else None
    if measure(length) < 32 * _BLOCK:  # A single row of this length is most likely a softmax's, and fuses as it is.
        return None
    blocks = length // _BLOCK
    whole = _part(x, axis - x.rank, 0, blocks * _BLOCK)
    blocked = t.emit("reshape", whole, shape=(*x.shape[:axis], blocks, _BLOCK, *x.shape[axis + 1 :]))
    rest = _part(x, axis - x.rank, blocks * _BLOCK, length % _BLOCK)
    if not isinstance(dims.product(node.output.shape), int):  # The rests of many short rows would be all of `x`.
        rest = t.reduce(rest, combine, [axis], keepdims=True)
    return t.concat([t.reduce(blocked, combine, [axis + 1]), rest], axis)


def _part(x: Tensor, axis: int, start: Dim, count: Dim, depth: int = 0) -> Tensor:
    """A slice along an axis that counts from the end, taken before the elementwise work that only `x` needs.

    Otherwise both parts would read that work's result, which would then be stored.
    """
    node = x.value.node
    if x.rank < -axis or x.shape[axis] == 1:
        return x
    is_private = node and node.block is t.current().cursor.block and len({use.node for use in x.value.uses}) == 1
    if node is None or not is_private or node.kind not in POINTWISE or depth == _DEEPEST:
        return t.strided_slice(x, {x.axis(axis): (start, 1, count)})
    parts = {value: _part(Tensor(value), axis, start, count, depth + 1).value for value in dict.fromkeys(node.inputs)}
    operands = [parts[value] for value in node.inputs]
    type = TensorType(x.dtype, replace_axes(x.shape, {x.axis(axis): count}))
    with t.current().at(origin=node.origin):
        return Tensor(t.current().insert(node.kind, operands, [type], node.attrs).output)
