"""Matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.prims.contractions import window_count
from fuseline.prims.define import replace_axes
from fuseline.trace.movement import align, assume_shape, broadcast_shapes, move_axis, pad, squeeze, transpose, unsqueeze
from fuseline.trace.sizes import require, specialize
from fuseline.trace.tensor import Tensor, as_shape, emit


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `matmul`."""
    problem = "cannot multiply matrices of shapes {} and {}", a.shape, b.shape
    require(int(min(a.rank, b.rank) > 0), *problem)
    require(dims.equal(a.shape[-1], b.shape[-min(b.rank, 2)]), *problem)
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, -1)), -1)
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2)
    depth = a.shape[-1] if isinstance(a.shape[-1], int) else b.shape[-2]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (assume_shape(x, replace_axes(x.shape, {x.rank - back: depth})) for x, back in ((a, 1), (b, 2)))
    return emit("matmul", align(a, batch + a.shape[-2:]), align(b, batch + b.shape[-2:]))


def conv(
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[Dim],
    after: Sequence[Dim],
    groups: int = 1,
) -> Tensor:
    """Channels first, as in ONNX and PyTorch: `x` is (batch, in, *spatial) and `weight` (out, in / groups, *kernel)."""
    spatial = x.rank - 2
    if spatial < 1 or {weight.rank - 2, len(strides), len(dilations), len(before), len(after)} != {spatial}:
        raise OperandError(
            f"cannot convolve shape {x.shape} with weights of shape {weight.shape} and strides {strides}"
        )
    if min(*strides, *dilations, groups) < 1:
        raise OperandError(f"strides {strides}, dilations {dilations} and groups {groups} must be positive")
    weight = assume_shape(weight, [specialize(size) for size in weight.shape])
    channels = weight.shape[1] * groups
    require(
        dims.equal(x.shape[1], channels), "the input has {} channels, but the weights take {}", x.shape[1], channels
    )
    x = assume_shape(x, replace_axes(x.shape, {1: channels}))
    crops = [[0, 0, *(dims.minimum(amount, 0) for amount in side)] for side in (before, after)]
    x = pad(x, crops[0], crops[1])
    before, after = (as_shape([dims.maximum(amount, 0) for amount in side]) for side in (before, after))
    paddings = map(sum, zip(before, after, strict=True))
    for count in map(window_count, x.shape[2:], weight.shape[2:], strides, dilations, paddings):
        require(dims.less(0, count), "a kernel of {} does not fit in an input of {}", weight.shape[2:], x.shape[2:])
    operands = move_axis(x, 1, -1), transpose(weight, [*range(2, weight.rank), 1, 0])
    spacing = {"strides": as_shape(strides), "dilations": as_shape(dilations)}
    return move_axis(emit("conv", *operands, **spacing, before=before, after=after, groups=int(groups)), -1, 1)
