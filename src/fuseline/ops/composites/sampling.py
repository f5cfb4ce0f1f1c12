"""Reading images at fractional positions. An image is (batch, channels, *spatial)."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import INT64
from fuseline.ops.composites import resize
from fuseline.trace import Tensor

Tap = tuple[Tensor, Tensor]  # A position along one axis, and its weight.


def _reflect(position: Tensor, size: Dim, align_corners: bool) -> Tensor:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    phase = t.fmod(abs(position - low), dims.maximum(2 * span, 1))
    return t.minimum(phase, 2 * span - phase) + low


def _taps(position: Tensor, size: Dim, mode: str, padding: str, align_corners: bool) -> list[Tap]:
    def confine(x: Tensor) -> Tensor:
        x = _reflect(x, size, align_corners) if padding == "reflection" else x
        return x if padding == "zeros" else t.clamp(x, 0, size - 1)

    if mode == "nearest":
        taps = [(t.round_even(confine(position)), t.constant(1, position.dtype))]
    elif mode == "linear":
        position = confine(position)
        low = t.floor(position)
        taps = [(low, low + 1 - position), (low + 1, position - low)]
    else:
        places = [t.floor(position) + offset for offset in range(-1, 3)]
        taps = [(confine(place), resize.cubic().weight(abs(place - position))) for place in places]
    insides = [(place >= 0) & (place <= size - 1) for place, _ in taps]
    return [
        (t.cast(t.where(inside, place, 0), INT64), t.where(inside, weight, 0))
        for inside, (place, weight) in zip(insides, taps, strict=True)
    ]


def _weighted_corners(channels_last: Tensor, batch: Tensor, taps: Sequence[Sequence[Tap]]) -> list[Tensor]:
    corners = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        weight = t.unsqueeze(functools.reduce(operator.mul, weights), -1)
        corners.append(t.where(t.equal(weight, 0), 0, t.gather(channels_last, [batch, *places]) * weight))
    return corners


def sample(
    x: Tensor, positions: Sequence[Tensor], mode: str = "linear", padding: str = "zeros", align_corners: bool = False
) -> Tensor:
    """`x` at `positions`, in pixels, one tensor of shape (batch, *points) per axis. Gives (batch, channels, *points).

    `mode` is "nearest", "linear" or "cubic", and `padding` is "zeros", "border" or "reflection".
    """
    if mode not in ("nearest", "linear", "cubic") or padding not in ("zeros", "border", "reflection"):
        raise OperandError(f"cannot sample with mode '{mode}' and padding '{padding}'")
    dtype = positions[0].dtype
    taps = [_taps(p, size, mode, padding, align_corners) for p, size in zip(positions, x.shape[2:], strict=True)]
    corners = _weighted_corners(t.move_axis(t.cast(x, dtype), 1, -1), t.positions(positions[0].shape, 0), taps)
    return t.cast(t.move_axis(functools.reduce(operator.add, corners), -1, 1), x.dtype)


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    """As `sample`. `grid` is (batch, *points, axes): coordinates from -1 to 1, the innermost axis's first."""
    grid = t.assume_shape(t.widen(grid), [x.shape[0], *grid.shape[1:-1], x.rank - 2])
    positions = []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid[..., x.rank - 3 - axis] + 1
        positions.append(unit * 0.5 * (size - 1) if align_corners else (unit * size - 1) * 0.5)
    return sample(x, positions, mode, padding, align_corners)


def affine_grid(theta: Tensor, sizes: Sequence[Dim], align_corners: bool) -> Tensor:
    """The grid of these spatial sizes that the (batch, axes, axes + 1) matrices `theta` map."""
    wide = t.widen(t.assume_shape(theta, [theta.shape[0], len(sizes), len(sizes) + 1]))
    wide = t.unsqueeze(wide, *range(1, len(sizes) + 1))
    grid = wide[..., len(sizes)]
    for axis, size in enumerate(sizes):
        steps = t.cast(t.positions([*sizes, 1], axis), wide.dtype) * 2 + (1 - size)
        grid = grid + steps / (dims.maximum(size - 1, 1) if align_corners else size) * wide[..., len(sizes) - 1 - axis]
    return t.cast(grid, theta.dtype)


def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    sizes: Sequence[Dim],
    scale: float,
    sampling_ratio: int,
    aligned: bool,
    combine: str = "mean",
) -> Tensor:
    """Pools each (x1, y1, x2, y2) box of `images[box]` to `sizes`. Gives (boxes, channels, *sizes).

    `aligned` moves the boxes by half a pixel. `combine` is "mean", or Caffe2's "max" over the weighted corners.
    """
    channels_last = t.move_axis(t.widen(x), 1, -1)
    corners = t.cast(t.assume_shape(boxes, [images.shape[0], 4]), channels_last.dtype) * scale - 0.5 * aligned

    def axis_taps(start: Tensor, end: Tensor, bins: Dim, size: Dim) -> list[Tap]:
        step = (end - start if aligned else t.maximum(end - start, 1)) / bins
        if sampling_ratio <= 0:
            t.require_all(step < 2**24, "a box is too large, or not a number")
        count = sampling_ratio if sampling_ratio > 0 else t.bind_size(t.cast(t.maximum(t.ceil(step), 0), INT64))
        position = start + t.iota(bins, step.dtype)[:, None] * step + (t.iota(count, step.dtype) + 0.5) * step / count
        near = (position >= -1) & (position <= size)
        return [(place, t.where(near, weight, 0)) for place, weight in _taps(position, size, "linear", "border", False)]

    def pool_box(index: Tensor, carried: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        box = t.gather(corners, [index])
        rows = [(p[..., None, None], w[..., None, None]) for p, w in axis_taps(box[1], box[3], sizes[0], x.shape[2])]
        columns = axis_taps(box[0], box[2], sizes[1], x.shape[3])
        terms = _weighted_corners(channels_last, t.gather(images, [index]), [rows, columns])
        count = terms[0].shape[1] * terms[0].shape[3]
        if combine == "max":
            peak = t.reduce(functools.reduce(t.maximum, terms), "max", [1, 3])
            return None, [], [t.where(t.from_dims(count) > 0, peak, 0)]
        return None, [], [t.reduce(functools.reduce(operator.add, terms), "add", [1, 3]) / dims.maximum(count, 1)]

    return t.cast(t.move_axis(t.loop(images.shape[0], None, [], pool_box)[1][0], -1, 1), x.dtype)
