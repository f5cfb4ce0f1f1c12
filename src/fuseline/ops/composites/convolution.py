"""Transposed convolution.

Output position `block * stride + phase` sums `x[block - j] * weight[j * stride + phase]` over `j`. So each phase is an
ordinary convolution, phases with equally many taps are one with that many times the channels, and neither the input
nor the weights are stuffed with zeros, which would turn an infinity into NaN outside its window. The
input is still padded at its borders, so weights that are not all finite take a slower way that needs no padding.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.sealed import ask
from fuseline.ir.types import FLOAT32, FLOATS
from fuseline.structs import frozen
from fuseline.trace import Tensor
from fuseline.weights import questions


@frozen
class _Phases:
    """Along one axis, `count` neighbouring phases that have `taps` kernel elements each."""

    start: int  # The kernel element that is the first phase's first tap.
    count: int
    taps: int
    period: int  # Kernel elements from one of a phase's taps to the next.
    spacing: int  # Input elements between the same two.

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.spacing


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
    """
    rank = x.rank - 2
    if rank < 1 or {weight.rank - 2, len(strides), len(dilations), len(before), len(after)} != {rank}:
        raise OperandError(f"cannot convolve shape {x.shape} with weights of shape {weight.shape}, strides {strides}")
    inputs, _, *kernel = shape = [t.specialize(size) for size in weight.shape]
    if min(*strides, *dilations, *kernel, groups) < 1 or inputs % groups:
        raise OperandError(f"strides, dilations and kernel must be positive, and {groups} groups must divide {inputs}")
    weight = t.assume_shape(weight, shape)
    spacing = zip(x.shape[2:], strides, kernel, dilations, before, after, strict=True)
    lengths = [(n - 1) * stride + (k - 1) * dilation + 1 - low - high for n, stride, k, dilation, low, high in spacing]
    for length in lengths:
        t.require(dims.less(0, length), "the padding leaves nothing of the result for shape {}", x.shape)
    needs_no_padding = kernel == list(strides) and set(dilations) == {1} and all(dims.at_most(0, n) == 1 for n in after)
    pixels = t.move_axis(x, 1, -1)  # Channels are last on both sides of the branch, so that transposes can cancel.
    (y,) = t.cond(
        needs_no_padding or _is_finite(weight),
        lambda: [_by_phases(t.move_axis(pixels, -1, 1), weight, strides, dilations, before, lengths, groups)],
        lambda: [_by_taps(t.move_axis(pixels, -1, 1), weight, strides, dilations, before, lengths, groups)],
    )
    return t.move_axis(y, -1, 1)


def _is_finite(weight: Tensor) -> Tensor | bool:
    if weight.dtype not in FLOATS:
        return True
    node = weight.value.node  # A constant that is widened from half precision is not folded yet.
    stored = Tensor(node.inputs[0]) if node and node.kind == "fsl::cast" and weight.dtype == FLOAT32 else weight
    if stored.is_constant:
        return ask(questions.is_finite, stored.contents)
    return t.reduce(abs(weight) < math.inf, "min")


def _by_taps(
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[Dim],
    lengths: Sequence[Dim],
    groups: int,
) -> Tensor:
    """Channels last. Each pixel is multiplied by every tap, and the products are then summed where they land."""
    (inputs, outputs, *kernel), rank = weight.shape, len(lengths)
    planes = t.swap_axes(t.reshape(weight, [groups, inputs // groups, outputs * dims.product(kernel)]), 1, 2)
    planes = t.reshape(planes, [groups * planes.shape[1], inputs // groups, *[1] * rank])
    y = t.conv(x, planes, [1] * rank, [1] * rank, [0] * rank, [0] * rank, groups)
    y = t.reshape(y, [x.shape[0], groups * outputs, *kernel, *x.shape[2:]])
    for axis, size in enumerate(x.shape[2:]):
        taps = t.iota(kernel[axis])
        reach = t.iota(lengths[axis])[:, None] + before[axis] - taps * dilations[axis]
        source = reach / strides[axis]
        lands = t.equal(source * strides[axis], reach) & (source >= 0) & (source < size)
        y = t.move_axis(t.move_axis(y, 2 + rank - axis, -1), 2, -2)
        y = t.reduce(t.where(lands, t.gather(y, [taps, t.where(lands, source, 0)], y.rank - 2), 0), "add", [-1])
    return t.move_axis(y, 1, -1)


def _by_phases(
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    before: Sequence[Dim],
    lengths: Sequence[Dim],
    groups: int,
) -> Tensor:
    """Channels last."""
    firsts, blocks, regions = [], [], {}  # Of the blocks that the crop keeps.
    for axis, (length, stride) in enumerate(zip(lengths, strides, strict=True)):
        firsts.append(before[axis] // stride)
        blocks.append((before[axis] + length - 1) // stride + 1 - firsts[axis])
        regions[axis + 1] = before[axis] - firsts[axis] * stride, 1, length
    kinds = list(itertools.product(*map(_group_phases, map(t.specialize, weight.shape[2:]), strides, dilations)))
    crops_input, parts = len(kinds) == 1, []
    for kind in kinds:
        lows, highs, ahead, behind = list[Dim](), list[Dim](), list[Dim](), list[Dim]()
        for axis, phases in enumerate(kind):
            block, phase = divmod(phases.start * dilations[axis], strides[axis])
            lead = block - firsts[axis]
            trail = blocks[axis] - lead - x.shape[axis + 2] - phases.reach
            lows.append(phases.reach + lead * crops_input)
            highs.append(phases.reach + trail * crops_input)
            ahead += [0 if crops_input else lead, phase]
            behind += [0 if crops_input else trail, strides[axis] - phase - phases.count]
        parts.append(t.pad(_convolve(x, weight, kind, lows, highs, groups), [0, *ahead, 0, 0], [0, *behind, 0, 0]))
    y = functools.reduce(operator.add, parts)
    y = t.reshape(y, [y.shape[0], *map(operator.mul, y.shape[1:-2:2], strides), groups * weight.shape[1]])
    return t.strided_slice(y, regions)


def _group_phases(size: int, stride: int, dilation: int) -> list[_Phases]:
    """Every element of a kernel of `size` is a tap of exactly one of these."""
    common = math.gcd(stride, dilation)
    period, spacing = stride // common, dilation // common
    found: list[_Phases] = []
    for start in range(min(period, size)):
        taps = len(range(start, size, period))
        if found and dilation == 1 and found[-1].taps == taps:
            found[-1] = replace(found[-1], count=found[-1].count + 1)
        else:
            found.append(_Phases(start, 1, taps, period, spacing))
    return found


def _convolve(
    x: Tensor, weight: Tensor, kind: Sequence[_Phases], lows: Sequence[Dim], highs: Sequence[Dim], groups: int
) -> Tensor:
    """These phases of the result, as (batch, block, phase, block, phase, ..., groups, out / groups)."""
    (inputs, outputs, *_), rank = weight.shape, len(kind)
    counts, taps = [phases.count for phases in kind], [phases.taps for phases in kind]
    spans = {axis: (p.start, 1, (p.taps - 1) * p.period + p.count) for axis, p in enumerate(kind, 2)}
    weight = t.windows(t.strided_slice(weight, spans), list(spans), counts, [p.period for p in kind], [1] * rank)
    weight = t.reshape(weight, [groups, inputs // groups, outputs, *taps, *counts])
    tap_axes, phase_axes = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    weight = t.transpose(t.flip(weight, *tap_axes), [0, *phase_axes, 2, 1, *tap_axes])
    weight = t.reshape(weight, [groups * math.prod(counts) * outputs, inputs // groups, *taps])
    y = t.conv(x, weight, [1] * rank, [phases.spacing for phases in kind], lows, highs, groups)
    y = t.reshape(y, [y.shape[0], groups, *counts, outputs, *y.shape[2:]])
    interleaved = itertools.chain(*((3 + rank + axis, 2 + axis) for axis in range(rank)))
    return t.transpose(y, [0, *interleaved, 1, 2 + rank])
