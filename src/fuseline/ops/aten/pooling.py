"""Pooling over one, two or three axes."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOATS
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Floating, Ints, Sizes, per_axis
from fuseline.ops.aten.define import aten
from fuseline.ops.composites import pooling
from fuseline.ops.composites.pooling import Window
from fuseline.ops.composites.selection import not_negative
from fuseline.trace import Tensor


def _require_image(x: Tensor, rank: int) -> None:
    if x.rank not in (rank + 1, rank + 2):
        raise OperandError(f"pooling over {rank} axes takes a tensor of rank {rank + 1} or {rank + 2}, not {x.shape}")


def _window(
    x: Tensor, rank: int, kernel: Sizes, stride: Ints | None, padding: Ints | None, dilation: Ints | None, ceil: bool
) -> Window:
    _require_image(x, rank)
    strides, sides = per_axis(stride or list(map(t.specialize, kernel)), rank), per_axis(padding or [0], rank)
    window = Window(per_axis(kernel, rank), strides, per_axis(dilation or [1], rank), sides, sides, ceil)
    for side, span in zip(sides, window.spans, strict=True):
        t.require(dims.at_most(2 * side, span), "padding of {} is more than half of a window of {}", side, span)
    return window


def _bins(size: Dim, count: Dim) -> tuple[Tensor, Tensor]:
    """The positions in each of `count` adaptive bins, and where each bin ends. Short bins run on past their end."""
    starts = t.iota(count) * size / count
    ends = ((t.iota(count) + 1) * size + (count - 1)) / count
    return starts[:, None] + t.iota(dims.ceil_divide(size, count) + 1), ends[:, None]


def _regular_window(x: Tensor, counts: Sizes) -> Window | None:
    """The one window that serves every adaptive bin, where the counts divide the sizes."""
    sizes = x.shape[-len(counts) :]
    if not all(count != 0 and t.holds(dims.equal(size % count, 0)) for size, count in zip(sizes, counts, strict=True)):
        return None
    kernel = [size // count for size, count in zip(sizes, counts, strict=True)]
    if not all(isinstance(size, int) and size for size in kernel):
        return None
    return Window(kernel, list(map(t.specialize, kernel)), [1] * len(kernel), [0] * len(kernel), [0] * len(kernel))


def adaptive_average(x: Tensor, counts: Sizes) -> Tensor:
    if all(count == 1 for count in counts):
        return t.mean(x, range(-len(counts), 0), keepdims=True)
    if window := _regular_window(x, counts):
        return pooling.average_pool(x, window, True)
    for axis, count in enumerate(counts, x.rank - len(counts)):
        places, ends = _bins(x.shape[axis], count)
        inside = t.reshape(places < ends, [*places.shape, *[1] * (x.rank - 1 - axis)])
        total = t.reduce(t.where(inside, t.gather(x, [t.minimum(places, ends - 1)], axis), 0), "add", [axis + 1])
        x = total / t.reduce(t.cast(inside, x.dtype), "add", [1])
    return x


def _adaptive_max(x: Tensor, counts: Sizes) -> tuple[Tensor, Tensor]:
    if window := _regular_window(x, counts):
        return pooling.max_pool(x, window), pooling.max_pool_indices(x, window)
    rank, flat = len(counts), t.constant(0)
    for axis, (size, count) in enumerate(zip(x.shape[-rank:], counts, strict=True)):
        places, ends = _bins(size, count)
        others = [place for place in range(2 * rank) if place % rank != axis]
        flat = flat * size + t.unsqueeze(t.minimum(places, ends - 1), *others)
    area, taps = dims.product(x.shape[-rank:]), range(-rank, 0)
    every = t.gather(t.reshape(x, [*x.shape[:-rank], area]), [flat], -1)
    found = t.equal(every, t.reduce(every, "max", taps, keepdims=True))
    found = found | t.is_nan(every) if x.dtype in FLOATS else found
    return t.reduce(every, "max", taps), t.reduce(t.where(found, flat, area), "min", taps)


def _declare(rank: int) -> None:
    largest = (layouts.signal, layouts.image, layouts.volume)[rank - 1]
    layout = layouts.contiguous if rank == 3 else largest

    @aten(f"max_pool{rank}d", layout=layouts.contiguous if rank == 1 else largest)
    def max_pool(
        x: Tensor,
        kernel_size: Sizes,
        stride: Ints | None = None,
        padding: Ints | None = None,
        dilation: Ints | None = None,
        ceil_mode: bool = False,
    ) -> Tensor:
        return pooling.max_pool(x, _window(x, rank, kernel_size, stride, padding, dilation, ceil_mode))

    @aten(f"max_pool{rank}d_with_indices", layout=largest)
    def max_pool_with_indices(
        x: Tensor,
        kernel_size: Sizes,
        stride: Ints | None = None,
        padding: Ints | None = None,
        dilation: Ints | None = None,
        ceil_mode: bool = False,
    ) -> tuple[Tensor, Tensor]:
        window = _window(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        return pooling.max_pool(x, window), pooling.max_pool_indices(x, window)

    @aten(f"avg_pool{rank}d", layout=layout)
    def avg_pool(
        x: Tensor,
        kernel_size: Sizes,
        stride: Ints | None = None,
        padding: Ints | None = None,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        window = _window(x, rank, kernel_size, stride, padding, None, ceil_mode)
        if divisor_override is None:
            return pooling.average_pool(x, window, count_include_pad)
        return t.cast(pooling.sum_pool(t.widen(x), window) / divisor_override, x.dtype)

    @aten(f"adaptive_avg_pool{rank}d", f"_adaptive_avg_pool{rank}d", layout=layout)
    def adaptive_avg_pool(x: Floating, output_size: Sizes) -> Tensor:
        _require_image(x, rank)
        return adaptive_average(x, per_axis(output_size, rank))

    @aten(f"adaptive_max_pool{rank}d", layout=layout)
    def adaptive_max_pool(x: Tensor, output_size: Sizes) -> tuple[Tensor, Tensor]:
        _require_image(x, rank)
        return _adaptive_max(x, per_axis(output_size, rank))


for _rank in (1, 2, 3):
    _declare(_rank)


@aten("max_unpool2d", layout=layouts.image)
@aten("max_unpool3d")
def max_unpool(
    x: Tensor, indices: Tensor, output_size: Sizes, stride: Ints | None = None, padding: Ints | None = None
) -> Tensor:
    leading = x.shape[: -len(output_size)]
    planes = [dims.product(leading), dims.product(x.shape[len(leading) :])]
    places = t.indices_along(not_negative(t.reshape(t.assume_shape(indices, x.shape), planes)), 1)
    y = t.scatter(t.full([planes[0], dims.product(output_size)], 0, x.dtype), places, t.reshape(x, planes))
    return t.reshape(y, [*leading, *output_size])
