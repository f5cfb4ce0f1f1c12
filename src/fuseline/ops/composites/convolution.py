"""Transposed convolution."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.dims import Dim
from fuseline.trace import Tensor


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[Dim],
    after: Sequence[Dim],
    groups: int = 1,
) -> Tensor:
    """`x` is (batch, in, *spatial) and `weight` (in, out / groups, *kernel).

    `before` and `after` are cropped from the full result. Output padding is an amount taken off `after`, which may
    then be negative.

    Output position `q * stride + phase` sums `x[q - j] * weight[j * stride + phase]` over `j`. So each phase is an
    ordinary convolution, all phases are one with that many times the channels, and no input is stuffed with zeros.
    """
    rank = x.rank - 2
    if rank < 1 or {weight.rank - 2, len(strides), len(dilations), len(before), len(after)} != {rank}:
        raise OperandError(f"cannot convolve shape {x.shape} with weights of shape {weight.shape}, strides {strides}")
    inputs, outputs, *kernel = shape = [t.specialize(size) for size in weight.shape]
    if min(*strides, *dilations, *kernel, groups) < 1 or inputs % groups:
        raise OperandError(f"strides, dilations and kernel must be positive, and {groups} groups must divide {inputs}")
    weight = t.assume_shape(weight, shape)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True), 2):
        weight = _split_phases(weight, axis, stride, dilation if stride > 1 else 1)
    taps = [t.specialize(size) // stride for size, stride in zip(weight.shape[2:], strides, strict=True)]
    weight = t.reshape(weight, [groups, inputs // groups, outputs, *itertools.chain(*zip(taps, strides, strict=True))])
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
    weight = t.transpose(t.flip(weight, *tap_axes), [0, *phase_axes, 2, 1, *tap_axes])
    weight = t.reshape(weight, [groups * math.prod(strides) * outputs, inputs // groups, *taps])

    spacing = [dilation if stride == 1 else 1 for stride, dilation in zip(strides, dilations, strict=True)]
    reach = [(count - 1) * step for count, step in zip(taps, spacing, strict=True)]
    lows, highs, regions = [], [], {}
    for axis, (size, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        length = (size - 1) * stride + spans[axis] - before[axis] - after[axis]
        first, last = before[axis] // stride, (before[axis] + length - 1) // stride  # The blocks that the crop keeps.
        lows.append(reach[axis] - first)
        highs.append(last + 1 - size)
        regions[axis + 2] = before[axis] - first * stride, 1, length
    y = t.conv(x, weight, [1] * rank, spacing, lows, highs, groups)

    batch, blocks = y.shape[0], y.shape[2:]
    y = t.reshape(y, [batch, groups, *strides, outputs, *blocks])
    interleaved = itertools.chain(*((3 + rank + axis, 2 + axis) for axis in range(rank)))
    y = t.transpose(y, [0, *interleaved, 1, 2 + rank])
    y = t.reshape(
        y, [batch, *(count * stride for count, stride in zip(blocks, strides, strict=True)), groups * outputs]
    )
    return t.strided_slice(t.move_axis(y, -1, 1), regions)


def _split_phases(weight: Tensor, axis: int, stride: int, dilation: int) -> Tensor:
    """`weight` with its dilation written out along `axis`, and padded to a whole number of strides."""
    size = t.specialize(weight.shape[axis])
    if dilation > 1:
        spread = t.unsqueeze(weight, axis + 1)
        spread = t.pad(spread, [0] * spread.rank, [(dilation - 1) * (n == axis + 1) for n in range(spread.rank)])
        weight = t.reshape(spread, [*weight.shape[:axis], size * dilation, *weight.shape[axis + 1 :]])
    span = (size - 1) * dilation + 1
    growth = span + -span % stride - size * dilation
    return t.pad(weight, [0] * weight.rank, [growth * (other == axis) for other in range(weight.rank)])
