"""Padding with a constant, or with the tensor's own elements."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.prims.define import replace_axes
from fuseline.trace import Tensor


def pad_with_mode(x: Tensor, before: Sequence[Dim], after: Sequence[Dim], mode: str, fill: t.Operand = 0) -> Tensor:
    """An amount for each axis; a negative one crops first. `mode` is "constant", "edge", "reflect" or "wrap"."""
    if mode == "constant":
        return t.pad(x, before, after, fill)
    if mode not in ("edge", "reflect", "wrap"):
        raise OperandError(f"the padding mode is '{mode}', but must be constant, edge, reflect or wrap")
    x = t.pad(x, [dims.minimum(amount, 0) for amount in before], [dims.minimum(amount, 0) for amount in after])
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        x = _extend(x, axis, dims.maximum(low, 0), dims.maximum(high, 0), mode)
    return x


def _extend(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    if before == 0 and after == 0:
        return x
    size = x.shape[axis]
    t.require(dims.maximum(dims.less(0, size), dims.equal(before + after, 0)), f"cannot {mode}-pad an empty axis")
    if mode == "edge":
        ends = ((t.strided_slice(x, {axis: (end, 1, 1)}), n) for end, n in ((0, before), (size - 1, after)))
        first, last = (t.broadcast_to(end, replace_axes(x.shape, {axis: count})) for end, count in ends)
        return t.concat([first, x, last], axis)
    reach = size - 1 if mode == "reflect" else size
    if t.holds(dims.at_most(before, reach) * dims.at_most(after, reach)):
        reflected, wrapped = ((before, -1, before), (size - 2, -1, after)), ((size - before, 1, before), (0, 1, after))
        first, last = (t.strided_slice(x, {axis: region}) for region in (reflected if mode == "reflect" else wrapped))
        return t.concat([first, x, last], axis)
    offsets = t.iota(before + size + after) - before
    if mode == "wrap":
        return t.gather(x, [t.fmod(offsets, size)], axis)
    phase = t.fmod(abs(offsets), 2 * reach)
    return t.gather(x, [t.minimum(phase, 2 * reach - phase)], axis)
