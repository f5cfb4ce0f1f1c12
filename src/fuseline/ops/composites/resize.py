"""Resampling along one axis. Resizing an image is one such step for each of its axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOATS, INT64
from fuseline.prims.define import replace_axes
from fuseline.structs import frozen
from fuseline.trace import Tensor

_TIE_WIDTH = 1e-6  # A position this close to halfway is a tie that rounding has moved, as on onnxruntime.

ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": t.floor,
    "ceil": t.ceil,
    "round_prefer_floor": lambda x: t.floor(x) + t.cast(x - t.floor(x) > 0.5 + _TIE_WIDTH, x.dtype),
    "round_prefer_ceil": lambda x: t.floor(x) + t.cast(x - t.floor(x) >= 0.5 - _TIE_WIDTH, x.dtype),
}


@frozen
class Filter:
    """The weight of an element at some distance from a sample, which is zero from `radius` on."""

    radius: int
    weight: Callable[[Tensor], Tensor]


LINEAR = Filter(1, lambda distance: t.maximum(1 - distance, 0))


def cubic(a: float = -0.75) -> Filter:
    """Keys's cubic convolution."""

    def weight(d: Tensor) -> Tensor:
        near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return t.where(d <= 1, near, t.where(d < 2, far, 0))

    return Filter(2, weight)


def source_positions(size: Dim, length: Dim, scale: Tensor, mode: str) -> Tensor:
    """Where each of `length` results lies among `size` elements. `scale` is about `length / size`."""
    steps = t.iota(length, scale.dtype)
    if mode == "asymmetric":
        return steps / scale
    if mode == "half_pixel":
        return (steps + 0.5) / scale - 0.5
    if mode == "align_corners":
        return steps * (size - 1) / dims.maximum(length - 1, 1)
    raise OperandError(f"'{mode}' is not a way to transform coordinates")


def cheapest_order(sizes: Sequence[Dim], lengths: Sequence[Dim]) -> list[int]:
    """The order to resize axes in. The last is slowest, as its samples are scattered, so it gets the smallest image."""
    places = range(len(sizes))
    shrinking = [place for place in places if dims.nominal(lengths[place]) < dims.nominal(sizes[place])]
    return shrinking + [place for place in reversed(places) if place not in shrinking]


def repeat(x: Tensor, axis: int, factor: Dim) -> Tensor:
    """Nearest-neighbour enlargement by a whole factor, which is only a view."""
    axis = x.axis(axis)
    spread = t.broadcast_to(t.unsqueeze(x, axis + 1), [*x.shape[: axis + 1], factor, *x.shape[axis + 1 :]])
    return t.reshape(spread, replace_axes(x.shape, {axis: x.shape[axis] * factor}))


def _take(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    return t.gather(x, [t.clamp(t.cast(positions, INT64), 0, x.shape[axis] - 1)], axis)


def nearest(x: Tensor, axis: int, positions: Tensor, rounding: str = "floor") -> Tensor:
    return _take(x, axis, ROUNDINGS[rounding](positions))


def interpolate(
    x: Tensor, axis: int, positions: Tensor, filter: Filter, stretch: float = 1.0, exclude_outside: bool = False
) -> Tensor:
    """A float tensor's values at `positions`. Beyond its ends it repeats them, or with `exclude_outside` has none.

    A `stretch` above 1, the factor by which the axis shrinks, widens the filter against aliasing.
    """
    assert x.dtype in FLOATS
    axis, reach = x.axis(axis), math.ceil(filter.radius * stretch)
    taps = t.floor(positions)[:, None] + (t.iota(2 * reach, positions.dtype) + (1 - reach))
    weights = filter.weight(abs(taps - positions[:, None]) / stretch)
    if exclude_outside:
        weights = t.where((taps >= 0) & (taps < x.shape[axis]), weights, 0)
    if exclude_outside or stretch != 1:
        total = t.reduce(weights, "add", [1], keepdims=True)
        weights = weights / t.where(t.equal(total, 0), 1, total)
    weights = t.reshape(t.cast(weights, x.dtype), [*weights.shape, *[1] * (x.rank - 1 - axis)])

    def term(places: Tensor, factors: Tensor) -> Tensor:
        product = _take(x, axis, places) * factors
        # These have taps to spare, outside the window, where an infinity must not be seen.
        return t.where(t.equal(factors, 0), 0, product) if exclude_outside or stretch != 1 else product

    if stretch != 1:
        return t.reduce(term(taps, weights), "add", [axis + 1])
    terms = (term(taps[:, tap], weights[:, tap]) for tap in range(2 * reach))
    return functools.reduce(operator.add, terms)
