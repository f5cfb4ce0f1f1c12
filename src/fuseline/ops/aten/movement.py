"""Operators that rearrange elements into a new tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, maximum
from fuseline.ir.types import BOOL, INT64, DType
from fuseline.ops.aten import dtypes, layouts
from fuseline.ops.aten.arguments import Ignored, Ints, Sizes, Tensors, axis_of
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.views import at_least, meshgrid, transpose
from fuseline.prims.define import Array
from fuseline.trace import Tensor, strides, views
from fuseline.trace.views import TorchTensor


def _promote(tensors: Sequence[Tensor]) -> list[Tensor]:
    if not tensors:
        raise OperandError("there is nothing to join")
    dtype = functools.reduce(dtypes.promote_types, (x.dtype for x in tensors))
    return [t.cast(x, dtype) for x in tensors]


@aten("cat", "concat", "concatenate", layout=layouts.joined, linear=True)
def cat(tensors: Tensors, dim: int = 0) -> Tensor:
    """An empty vector joins with anything, whatever its rank."""
    parts = _promote(tensors)
    if len({x.rank for x in parts}) > 1 or (parts[0].rank == 1 and dim not in (0, -1)):
        parts = [x for x in parts if x.rank != 1 or not t.holds(dims.equal(x.size, 0))] or parts[:1]
    return parts[0] if len(parts) == 1 and parts[0].shape == (0,) else t.concat(parts, dim)


@aten("stack", layout=layouts.own, linear=True)
def stack(tensors: Tensors, dim: int = 0) -> Tensor:
    """PyTorch joins the tensors along the axis that follows the new one, and splits that in two."""
    y = t.stack(_promote(tensors), dim)
    axis = y.axis(dim)
    if y.rank not in (5, 6) or axis == y.rank - 1:
        return views.wrap(y)
    joined = (*y.shape[:axis], y.shape[axis] * y.shape[axis + 1], *y.shape[axis + 2 :])
    layout = layouts.joined(joined, [views.as_torch(x) for x in tensors])
    return views.wrap(y, strides.reshaped(joined, layout, y.shape))


def _raised(tensors: Tensors, rank: int) -> Tensors:
    return [at_least(views.as_torch(x), rank) for x in tensors]


@aten("hstack", layout=layouts.joined, linear=True)
def hstack(tensors: Tensors) -> Tensor:
    return cat(_raised(tensors, 1), int(any(x.rank > 1 for x in tensors[:1])))


@aten("vstack", "row_stack", layout=layouts.joined, linear=True)
def vstack(tensors: Tensors) -> Tensor:
    return cat(_raised(tensors, 2), 0)


@aten("dstack", layout=layouts.joined, linear=True)
def dstack(tensors: Tensors) -> Tensor:
    return cat(_raised(tensors, 3), 2)


@aten("column_stack", layout=layouts.joined, linear=True)
def column_stack(tensors: Tensors) -> Tensor:
    return cat([x if x.rank > 1 else t.reshape(x, [x.size, 1]) for x in tensors], 1)


@aten("block_diag", linear=True)
def block_diag(tensors: Tensors) -> Tensor:
    blocks = _promote(_raised(tensors, 2))
    widths = [x.shape[1] for x in blocks]
    return t.concat([t.pad(x, [0, sum(widths[:n])], [0, sum(widths[n + 1 :])]) for n, x in enumerate(blocks)], 0)


@aten("cartesian_prod", view=True)
def cartesian_prod(tensors: Tensors) -> Tensor:
    columns = [t.reshape(grid, [grid.size]) for grid in meshgrid(list(map(views.as_torch, tensors)))]
    return tensors[0] if len(columns) == 1 else t.stack(columns, 1)


@aten("repeat", linear=True)
def repeat(x: Tensor, repeats: Sizes) -> Tensor:
    if len(repeats) < x.rank:
        raise OperandError(f"{len(repeats)} repeats are too few for a tensor of rank {x.rank}")
    pairs = list(zip(repeats, [*[1] * (len(repeats) - x.rank), *x.shape], strict=True))
    spaced = t.reshape(x, [n for _, size in pairs for n in (1, size)])
    return t.reshape(t.broadcast_to(spaced, [n for pair in pairs for n in pair]), [a * b for a, b in pairs])


@aten("tile", linear=True)
def tile(x: Tensor, dims: Sizes) -> Tensor:
    return repeat(x, [*[1] * (x.rank - len(dims)), *dims])


@aten("repeat_interleave", layout=layouts.unspecified, linear=True)
def repeat_interleave(
    x: Tensor, repeats: Dim | Tensor, dim: int | None = None, output_size: Dim | None = None
) -> Tensor:
    x = t.reshape(x, [x.size]) if dim is None else x
    axis = x.axis(dim or 0)
    size = x.shape[axis]
    if isinstance(repeats, Tensor):
        return t.gather(x, [repeated_positions(t.broadcast_to(repeats, [size]), output_size=output_size)], axis)
    spread = t.broadcast_to(t.unsqueeze(x, axis + 1), [*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :]])
    return t.reshape(spread, [*x.shape[:axis], size * repeats, *x.shape[axis + 1 :]])


@aten("repeat_interleave")
def repeated_positions(repeats: Tensor, *, output_size: Dim | None = None) -> Tensor:
    t.require_all(repeats >= 0, "a number of repeats cannot be negative")
    counts = t.cast(repeats, INT64)
    total = t.bind_size(t.reduce(counts, "add")) if output_size is None else output_size
    steps = t.scatter(t.full([total + 1], 0, INT64), [t.scan(counts, "add", 0)], t.constant(1, INT64), combine="add")
    return t.cast(t.scan(t.narrow(steps, 0, 0, total), "add", 0), repeats.dtype)


@aten("flip", layout=layouts.like_first, linear=True)
def flip(x: Tensor, dims: Ints) -> Tensor:
    axes = [axis_of(x, axis) for axis in dims]
    return t.flip(x, *axes) if x.rank else x


@aten("flipud", layout=layouts.like_first, linear=True)
def flipud(x: Tensor) -> Tensor:
    return t.flip(x, 0)


@aten("fliplr", layout=layouts.like_first, linear=True)
def fliplr(x: Tensor) -> Tensor:
    return t.flip(x, 1)


@aten("rot90", layout=layouts.like_first)
def rot90(x: TorchTensor, k: int = 1, dims: Ints | None = None) -> Tensor:
    first, second = dims or (0, 1)
    flipped = ([], [second], [first, second], [first])[k % 4]
    regions = {x.axis(axis): (x.shape[axis] - 1, -1, x.shape[axis]) for axis in flipped}
    y = views.copy(views.strided_slice(x, regions), layouts.like_first(x.shape, [x]) if flipped else None)
    return transpose(y, first, second) if k % 2 else y


@aten("roll", layout=layouts.rolled, linear=True)
def roll(x: Tensor, shifts: Sizes, dims: Ints | None = None) -> Tensor:
    if not dims:
        return t.reshape(roll(t.reshape(x, [x.size]), shifts, [0]), x.shape)
    if len(shifts) != len(dims):
        raise OperandError(f"there are {len(shifts)} shifts for {len(dims)} axes")
    for shift, axis in zip(shifts, dims, strict=True):
        size = x.shape[x.axis(axis)]
        cut = -shift % maximum(size, 1)
        x = t.assume_shape(t.concat([t.narrow(x, axis, cut, size - cut), t.narrow(x, axis, 0, cut)], axis), x.shape)
    return x


def _above_diagonal(x: Tensor) -> Tensor:
    return t.positions(x.shape, -1) - t.positions(x.shape, -2)


@aten("tril", "tril_", linear=True)
def tril(x: Tensor, diagonal: Dim = 0) -> Tensor:
    return t.where(_above_diagonal(x) <= diagonal, x, 0)


@aten("triu", "triu_", linear=True)
def triu(x: Tensor, diagonal: Dim = 0) -> Tensor:
    return t.where(_above_diagonal(x) >= diagonal, x, 0)


def _declare_triangle_indices(name: str, pick: Callable[[int, int, int], tuple[Array, ...]]) -> None:
    @aten(name)
    def operator(row: int, col: int, offset: int = 0, dtype: DType | None = None, *_: Ignored, **__: Ignored) -> Tensor:
        return t.constant(np.stack(pick(row, offset, col)), dtype or INT64)


_declare_triangle_indices("tril_indices", np.tril_indices)
_declare_triangle_indices("triu_indices", np.triu_indices)


@aten("diff", layout=layouts.differences, linear=True)
def diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Tensor:
    if n:
        x = cat([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        axis, size = x.axis(dim), x.shape[dim]
        later, earlier = (t.strided_slice(x, {axis: t.slice_region(size, *ends)}) for ends in ((1, None), (0, -1)))
        x = later ^ earlier if x.dtype == BOOL else later - earlier
    return x


def _require_image(x: Tensor, factor: int) -> None:
    if x.rank < 3 or factor < 1:
        raise OperandError(f"cannot shuffle shape {x.shape} by a factor of {factor}")


@aten("pixel_shuffle", layout=layouts.image, linear=True)
def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    _require_image(x, factor := upscale_factor)
    *batch, channels, height, width = x.shape
    blocks = t.reshape(x, [*batch, channels // factor**2, factor, factor, height, width])
    moved = t.transpose(blocks, [*range(len(batch)), -5, -2, -4, -1, -3])
    return t.reshape(moved, [*batch, channels // factor**2, height * factor, width * factor])


@aten("pixel_unshuffle", layout=layouts.image, linear=True)
def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    _require_image(x, factor := downscale_factor)
    *batch, channels, height, width = x.shape
    blocks = t.reshape(x, [*batch, channels, height // factor, factor, width // factor, factor])
    moved = t.transpose(blocks, [*range(len(batch)), -5, -3, -1, -4, -2])
    return t.reshape(moved, [*batch, channels * factor**2, height // factor, width // factor])


@aten("channel_shuffle", "native_channel_shuffle", layout=layouts.image, linear=True)
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    _require_image(x, groups)
    grouped = t.reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    return t.reshape(t.swap_axes(grouped, 1, 2), x.shape)
