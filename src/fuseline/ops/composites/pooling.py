"""Pooling, channels first: a window slides over as many of the last axes as it has."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOATS
from fuseline.prims.define import replace_axes
from fuseline.prims.reductions import identity_of
from fuseline.structs import frozen
from fuseline.trace import Tensor

_MOST_OVERLAPS = 16  # Of windows along one axis. Each is a term of a sum that is spelled out.


@frozen
class Window:
    """A sliding window, with an entry for each spatial axis. With `ceil_mode`, the last one may overhang."""

    kernel: Sequence[Dim]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Dim]
    after: Sequence[Dim]
    ceil_mode: bool = False

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def spans(self) -> list[Dim]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def counts(self, sizes: Sequence[Dim]) -> list[Dim]:
        """How many windows there are along each axis."""
        counts = []
        for size, span, stride, low, high in zip(sizes, self.spans, self.strides, self.before, self.after, strict=True):
            count = (size + low + high - span + (stride - 1) * self.ceil_mode) // stride + 1
            if self.ceil_mode and dims.at_most(high + stride, span) != 1:  # No window starts past the input's end.
                count = count - dims.at_most(size + low, (count - 1) * stride)
            counts.append(count)
        return counts

    def taps(self, axis: int, count: Dim) -> Tensor:
        """The input position under each element of each of `count` windows. Those in the padding are out of range."""
        starts = t.iota(count) * self.strides[axis] - self.before[axis]
        return starts[:, None] + t.iota(self.kernel[axis]) * self.dilations[axis]


def slide(x: Tensor, window: Window, fill: t.Operand = 0) -> Tensor:
    """Every window, as (*leading, *counts, *kernel)."""
    if min((*window.strides, *window.dilations)) < 1 or any(dims.less(0, size) == 0 for size in window.kernel):
        raise OperandError(f"kernel {window.kernel}, strides {window.strides} and dilations must be positive")
    leading, sizes = [0] * (x.rank - window.rank), x.shape[-window.rank :]
    counts, after = window.counts(sizes), window.after
    if window.ceil_mode:
        after = [amount + stride - 1 for amount, stride in zip(after, window.strides, strict=True)]
    axes = range(len(leading), x.rank)
    padded = t.pad(x, [*leading, *window.before], [*leading, *after], fill)
    every = t.windows(padded, axes, window.kernel, window.strides, window.dilations)
    return t.strided_slice(every, {axis: (0, 1, count) for axis, count in zip(axes, counts, strict=True)})


def _pool(x: Tensor, window: Window, combine: str) -> Tensor:
    every = slide(x, window, identity_of(combine, x.dtype))
    # Global pooling is often spelled as a huge window in ceil mode. Taps that only ever overhang are left out.
    reached = {}
    for axis in range(-window.rank, 0):
        taps = dims.ceil_divide(x.shape[axis] + window.before[axis], window.dilations[axis])
        if 2 * dims.nominal(taps) < dims.nominal(window.kernel[axis]):
            reached[every.rank + axis] = 0, 1, dims.minimum(taps, window.kernel[axis])
    return t.reduce(t.strided_slice(every, reached), combine, range(-window.rank, 0))


def max_pool(x: Tensor, window: Window) -> Tensor:
    return _pool(x, window, "max")


def sum_pool(x: Tensor, window: Window) -> Tensor:
    return _pool(x, window, "add")


def average_pool(x: Tensor, window: Window, count_padding: bool) -> Tensor:
    """The overhang of ceil mode is never counted."""
    total = sum_pool(t.widen(x), window)
    whole: Dim = 1
    partial = []
    for axis, (size, count) in enumerate(zip(x.shape[-window.rank :], total.shape[-window.rank :], strict=True)):
        low, high = window.before[axis], window.after[axis]
        if not window.ceil_mode and (count_padding or low == high == 0):
            whole = whole * window.kernel[axis]
            continue
        taps = window.taps(axis, count)
        counted = taps < size + high if count_padding else (taps >= 0) & (taps < size)
        counts = t.reduce(t.cast(counted, total.dtype), "add", [1])
        partial.append(t.reshape(counts, [count, *[1] * (window.rank - 1 - axis)]))
    divisor = t.as_tensor(whole, total.dtype)
    for counts in partial:
        divisor = divisor * counts
    return t.cast(total / divisor, x.dtype)


def _flat_taps(sizes: Sequence[Dim], counts: Sequence[Dim], window: Window) -> tuple[Tensor, Tensor]:
    """The row-major position under each tap, as (*counts, *kernel), and whether it is inside the input."""
    flat, inside = t.constant(0), t.constant(True)
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        others = [place for place in range(2 * window.rank) if place % window.rank != axis]
        taps = t.unsqueeze(window.taps(axis, count), *others)
        flat, inside = flat * size + taps, inside & (taps >= 0) & (taps < size)
    return flat, inside


def max_pool_indices(x: Tensor, window: Window) -> Tensor:
    """Where each window's first maximum is, as a row-major position within the pooled axes."""
    every, sizes = slide(x, window, identity_of("max", x.dtype)), x.shape[-window.rank :]
    flat, inside = _flat_taps(sizes, every.shape[x.rank - window.rank : x.rank], window)
    found = t.equal(every, t.reduce(every, "max", range(-window.rank, 0), keepdims=True))
    found = found | t.is_nan(every) if x.dtype in FLOATS else found
    return t.reduce(t.where(found & inside, flat, dims.product(sizes)), "min", range(-window.rank, 0))


def max_pool_coordinates(x: Tensor, window: Window) -> list[Tensor]:
    """As `max_pool_indices`, but as a position along each pooled axis."""
    flat, coordinates = max_pool_indices(x, window), []
    for size in reversed(x.shape[-window.rank :]):
        coordinates.append(t.fmod(flat, size))
        flat = flat / size
    return coordinates[::-1]


def fold(columns: Tensor, sizes: Sequence[Dim], window: Window) -> Tensor:
    """Sums windows, given as (batch, channels * taps, count), into an image of (batch, channels, *sizes)."""
    counts, taps, area = window.counts(sizes), dims.product(window.kernel), dims.product(sizes)
    batch, channels = columns.shape[0], columns.shape[1] // taps
    columns = t.assume_shape(columns, [batch, channels * taps, dims.product(counts)])
    if all(
        isinstance(size, int) and 0 < _overlaps(window, axis) <= _MOST_OVERLAPS
        for axis, size in enumerate(window.kernel)
    ):
        image = t.widen(t.reshape(columns, [batch, channels, *window.kernel, *counts]))
        for axis in reversed(range(window.rank)):
            image = _overlap_and_add(image, window, axis, sizes[axis])
        return t.cast(image, columns.dtype)
    values = t.swap_axes(t.reshape(columns, [batch, channels, taps, dims.product(counts)]), 2, 3)
    flat, inside = _flat_taps(sizes, counts, window)
    slots = t.reshape(t.where(inside, flat, area), values.shape[2:])  # The padding lands in one spare slot.
    image = t.scatter(t.full([batch, channels, area + 1], 0, columns.dtype), [slots], values, 2, "add")
    return t.reshape(t.narrow(image, 2, 0, area), [batch, channels, *sizes])


def _overlaps(window: Window, axis: int) -> int:
    """How many terms `_overlap_and_add` has."""
    stride = window.strides[axis]
    return dims.nominal(window.kernel[axis] if stride == 1 else dims.ceil_divide(window.spans[axis], stride))


def _overlap_and_add(x: Tensor, window: Window, axis: int, size: Dim) -> Tensor:
    """Folds an axis of (batch, channels, *kernel, *counts) as a sum of shifted copies. Later axes must be folded."""
    taps, stride, dilation, terms = 2 + axis, window.strides[axis], window.dilations[axis], _overlaps(window, axis)
    along = x.rank - window.rank + axis

    def padded(y: Tensor, at: int, before: Dim, after: Dim) -> Tensor:
        return t.pad(y, replace_axes((0,) * y.rank, {at: before}), replace_axes((0,) * y.rank, {at: after}))

    def merged(y: Tensor, at: int) -> Tensor:
        return t.reshape(y, [*y.shape[:at], y.shape[at] * y.shape[at + 1], *y.shape[at + 2 :]])

    if stride > 1:  # Taps that are a stride apart meet, one window apart. Those between them never do.
        x = merged(padded(t.unsqueeze(x, taps + 1), taps + 1, 0, dilation - 1), taps)
        x, dilation = padded(x, taps, 0, terms * stride - x.shape[taps]), 1
    shifts = [(term * dilation, (terms - 1 - term) * dilation) for term in range(terms)]
    parts = (padded(t.narrow(x, taps, term * stride, stride), along, *shift) for term, shift in enumerate(shifts))
    whole = merged(t.move_axis(functools.reduce(operator.add, parts), taps, along), along - 1)
    return padded(whole, along - 1, -window.before[axis], size + window.before[axis] - whole.shape[along - 1])
