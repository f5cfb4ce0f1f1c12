"""Reshaping, slicing, joining and broadcasting tensors whose sizes may be symbolic."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape
from fuseline.ir.types import DType
from fuseline.prims.contractions import window_count
from fuseline.prims.control import WRITE_BACK
from fuseline.prims.define import replace_axes
from fuseline.trace.context import current
from fuseline.trace.sizes import bind, holds, require, require_sizes
from fuseline.trace.tensor import Operand, Tensor, as_shape, as_tensor, emit, from_dims, iota, normalize_axis

_MOST_CLAMPS = 8


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """One size may be a literal -1, for whatever is left."""
    asked = shape = as_shape(shape)
    if shape.count(-1) == 1:
        rest = dims.product(size for size in shape if size != -1)
        require(dims.less(0, rest), "cannot reshape {} to {}: the -1 could be any size", x.shape, asked)
        shape = tuple(x.size // rest if size == -1 else size for size in shape)
    require_sizes(shape)
    require(dims.equal(x.size, dims.product(shape)), "cannot reshape {} to {}", x.shape, asked)
    return x if shape == x.shape else emit("reshape", x, shape=shape)


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    """`x` with new axes of size 1, at these positions of the result."""
    added = {normalize_axis(axis, x.rank + len(axes)) for axis in axes}
    if len(added) < len(axes):
        raise OperandError(f"axes {axes} repeat")
    sizes = iter(x.shape)
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(x.rank + len(axes))])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    dropped = {x.axis(axis) for axis in axes}
    x = assume_shape(x, replace_axes(x.shape, dict.fromkeys(dropped, 1)))
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = tuple(x.axis(axis) for axis in axes)
    return x if axes == tuple(range(x.rank)) else emit("transpose", x, axes=axes)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = list(range(x.rank))
    axes.insert(x.axis(destination), axes.pop(x.axis(source)))
    return transpose(x, axes)


def swap_axes(x: Tensor, first: int, second: int) -> Tensor:
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[x.axis(second)], axes[x.axis(first)]
    return transpose(x, axes)


def strided_slice(x: Tensor, regions: Mapping[int, tuple[Dim, Dim, Dim]]) -> Tensor:
    """Along each axis given, the `(start, step, count)` elements, which the caller knows to exist."""
    whole = [as_shape(regions.get(axis, (0, 1, size))) for axis, size in enumerate(x.shape)]
    if all(region == (0, 1, size) for region, size in zip(whole, x.shape, strict=True)):
        return x
    starts, steps, shape = zip(*whole, strict=True)
    return emit("slice", x, starts=starts, steps=steps, shape=shape)


def narrow(x: Tensor, axis: int, start: Dim, count: Dim) -> Tensor:
    size = x.shape[x.axis(axis)]
    for condition in dims.at_most(0, start), dims.at_most(0, count), dims.at_most(start + count, size):
        require(condition, "cannot take {} elements from position {} of an axis of size {}", count, start, size)
    return strided_slice(x, {x.axis(axis): (start, 1, count)})


def slice_region(size: Dim, start: Dim | None, stop: Dim | None, step: int = 1) -> tuple[Dim, Dim, Dim]:
    """The `(start, step, count)` that Python's `start:stop:step` picks from `size` elements."""
    if step == 0:
        raise OperandError("a slice's step cannot be zero")
    # A slice's sizes repeat `size` several times, so slices of slices would grow exponentially. Once `size` is tangled,
    # guards settle the clamps. Where there can be no guard, a symbol stands for it.
    clamps = len(re.findall(r"\b(?:min|max)\(", str(size)))
    may_guard = clamps > _MOST_CLAMPS and dims.hint(size) is not None and not current().for_export
    if clamps > _MOST_CLAMPS**2 and not may_guard:
        (size,) = bind(from_dims(size), 0, min(dims.interval(size)[1], dims.LARGEST_SIZE), "size")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def larger(a: Dim, b: Dim) -> Dim:
        answer = holds(dims.less(a, b)) if may_guard else None
        return dims.maximum(a, b) if answer is None else b if answer else a

    def clamp(position: Dim | None, default: Dim) -> Dim:
        if position is None:
            return default
        if (is_from_end := dims.less(position, 0)) == 1:
            return larger(position + size, low)
        from_start = -larger(-position, -high) if may_guard else dims.minimum(position, high)
        return from_start if is_from_end == 0 else dims.choose(is_from_end, larger(position + size, low), from_start)

    first, last = clamp(start, low if step > 0 else high), clamp(stop, high if step > 0 else low)
    return first, step, dims.ceil_divide(larger(last - first if step > 0 else first - last, 0), abs(step))


def wrap_position(position: Dim, size: Dim) -> Dim:
    """A position along an axis, checked, and counted from the front."""
    for condition in dims.at_most(-size, position), dims.less(position, size):
        require(condition, "index {} is out of range for an axis of size {}", position, size)
    return position + size * dims.less(position, 0)


def index(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    unnamed = x.rank - sum(item is not None and item is not ... for item in key)
    if unnamed < 0:
        raise OperandError(f"too many indices for a tensor of rank {x.rank}")
    gap = next((place for place, item in enumerate(key) if item is ...), len(key))
    regions: dict[int, tuple[Dim, Dim, Dim]] = {}
    shape: list[Dim] = []
    for item in (*key[:gap], *[slice(None)] * unnamed, *key[gap + 1 :]):
        axis = len(regions)
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            regions[axis] = slice_region(x.shape[axis], item.start, item.stop, 1 if item.step is None else item.step)
            shape.append(regions[axis][2])
        else:
            regions[axis] = wrap_position(item, x.shape[axis]), 1, 1
    return reshape(strided_slice(x, regions), shape)


def flip(x: Tensor, *axes: int) -> Tensor:
    return strided_slice(x, {axis: (x.shape[axis] - 1, -1, x.shape[axis]) for axis in map(x.axis, axes)})


def update_slice(x: Tensor, patch: Tensor, starts: Sequence[Dim], steps: Sequence[Dim]) -> Tensor:
    """`x` with `patch` written from `starts` on. The caller knows that it fits."""
    starts, steps = as_shape(starts), as_shape(steps)
    if patch.shape == x.shape and all(start == 0 for start in starts) and all(step == 1 for step in steps):
        return patch
    return emit("update", x, patch, starts=starts, steps=steps)


def write_back(x: Tensor, result: Tensor, extent: Shape | None = None) -> None:
    """Have the call leave `result` in the memory of its input `x`, which must have room for `extent`."""
    if result.dtype != x.dtype:
        raise OperandError(f"a result of {result.dtype} cannot be written to memory that holds {x.dtype}")
    current().insert(WRITE_BACK, [x.value, assume_shape(result, x.shape).value], (), {"extent": extent or x.shape})


def assume_shape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """`x` with its sizes written as in `shape`. It is an error if they differ."""
    shape = as_shape(shape)
    require(int(len(shape) == x.rank), "expected shape {}, but got {}", shape, x.shape)
    for actual, expected in zip(x.shape, shape, strict=True):
        require(dims.equal(actual, expected), "expected shape {}, but got {}", shape, x.shape)
    return strided_slice(x, {axis: (0, 1, size) for axis, size in enumerate(shape)})


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = _broadcast_sizes(result[axis], size, shapes)
    return tuple(result)


def _broadcast_sizes(a: Dim, b: Dim, shapes: Sequence[Shape]) -> Dim:
    if a == b or a == 1 or b == 1:
        return b if a == 1 else a
    a, b = sorted((a, b), key=lambda size: (not isinstance(size, int), dims.hint(size) is None, len(str(size))))
    for condition, result in (dims.equal(a, b), a), (dims.equal(b, 1), a), (dims.equal(a, 1), b):
        if dims.hint(condition) and holds(condition):
            return result
    fits = dims.maximum(dims.equal(a, b), dims.maximum(dims.equal(a, 1), dims.equal(b, 1)))
    require(fits, f"shapes {' and '.join(['{}'] * len(shapes))} do not broadcast", *shapes)
    if holds(dims.equal(a, 1)) is False:
        return a
    return bind(from_dims(dims.choose(dims.equal(a, 1), b, a)), 0, dims.LARGEST_SIZE)[0]


def align(x: Tensor, shape: Shape) -> Tensor:
    """`x` with each size either that of `shape`, which it must broadcast to, or a literal 1."""
    require(int(x.rank <= len(shape)), "cannot broadcast {} to {}", x.shape, shape)
    regions: dict[int, tuple[Dim, Dim, Dim]] = {}
    for axis, (size, wanted) in enumerate(zip(x.shape, shape[len(shape) - x.rank :], strict=True)):
        same, single = dims.equal(size, wanted), dims.equal(size, 1)
        if size == wanted or size == 1:
            continue
        if dims.hint(same) and holds(same):
            regions[axis] = 0, 1, wanted
        elif holds(single):
            regions[axis] = 0, 1, 1
        else:  # A size from data that turns out to be 1 is walked with a step of 0.
            require(dims.maximum(same, single), "cannot broadcast {} to {}", x.shape, shape)
            regions[axis] = 0, 1 if dims.hint(single) == 0 else 1 - single, wanted
    return strided_slice(x, regions)


def broadcast_to(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = as_shape(shape)
    require_sizes(shape)
    x = align(x, shape)
    return x if x.shape == shape else emit("broadcast", x, shape=shape)


def full(shape: Sequence[Dim], value: Operand, dtype: DType) -> Tensor:
    return broadcast_to(as_tensor(value, dtype), shape)


def positions(shape: Sequence[Dim], axis: int) -> Tensor:
    """Each element's position along `axis`, ready to broadcast to `shape`."""
    axis = normalize_axis(axis, len(shape))
    return reshape(iota(shape[axis]), replace_axes((1,) * len(shape), {axis: shape[axis]}))


def pad(x: Tensor, before: Sequence[Dim], after: Sequence[Dim], fill: Operand = 0) -> Tensor:
    """An amount for each axis. A negative one crops."""
    before, after = as_shape(before), as_shape(after)
    require_sizes(tuple(map(sum, zip(before, x.shape, after, strict=True))))
    grown = {"before": tuple(dims.maximum(n, 0) for n in before), "after": tuple(dims.maximum(n, 0) for n in after)}
    sizes = x.shape
    if any(amount != 0 for amounts in grown.values() for amount in amounts):
        x = emit("pad", x, reshape(as_tensor(fill, x.dtype), ()), **grown)
    kept = {
        axis: (dims.maximum(-before[axis], 0), 1, before[axis] + sizes[axis] + after[axis]) for axis in range(x.rank)
    }
    return strided_slice(x, kept)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if not parts:
        raise OperandError("there is nothing to join")
    axis, first = parts[0].axis(axis), parts[0]
    parts = [assume_shape(part, replace_axes(first.shape, {axis: part.shape[part.axis(axis)]})) for part in parts]
    parts = [part for part in parts if part.shape[axis] != 0 or part.dtype != first.dtype] or [first]
    return parts[0] if len(parts) == 1 else emit("concat", *parts, axis=axis)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def windows(
    x: Tensor, axes: Sequence[int], sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """Sliding windows. Each of `axes` then indexes the windows, and gains a new last axis for the offset in one."""
    axes = tuple(map(x.axis, axes))
    if min((*strides, *dilations), default=1) < 1:
        raise OperandError(f"strides {tuple(strides)} and dilations {tuple(dilations)} must be positive")
    counts = tuple(map(window_count, [x.shape[axis] for axis in axes], sizes, strides, dilations, [0] * len(axes)))
    for count in counts:
        require(dims.less(0, count), "a window of {} does not fit in shape {}", as_shape(sizes), x.shape)
    spacing = {"strides": as_shape(strides), "dilations": as_shape(dilations)}
    return emit("window", x, axes=axes, counts=counts, sizes=as_shape(sizes), **spacing)
