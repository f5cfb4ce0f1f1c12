"""Pooling, channels first: a window slides over as many of the last axes as it has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOATS
from fuseline.prims.reductions import identity_of
from fuseline.trace import Tensor


@dataclass(frozen=True)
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
    values = t.swap_axes(t.reshape(columns, [batch, channels, taps, dims.product(counts)]), 2, 3)
    flat, inside = _flat_taps(sizes, counts, window)
    slots = t.reshape(t.where(inside, flat, area), values.shape[2:])  # The padding lands in one spare slot.
    image = t.scatter(t.full([batch, channels, area + 1], 0, columns.dtype), [slots], values, 2, "add")
    return t.reshape(t.narrow(image, 2, 0, area), [batch, channels, *sizes])
