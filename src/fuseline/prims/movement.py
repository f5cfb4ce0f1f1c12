"""Primitives that rearrange elements. In generated code the views among them are only index arithmetic."""

from __future__ import annotations

import numpy as np

from fuseline.ir import dims
from fuseline.ir.dims import Shape
from fuseline.ir.graph import Value
from fuseline.ir.types import TensorType
from fuseline.prims.define import Array, Axes, common_dtype, common_shape, expect, primitive, replace_axes

VIEWS = frozenset(("fsl::reshape", "fsl::transpose", "fsl::broadcast", "fsl::slice", "fsl::window"))
Sizes = tuple[int, ...]


def _reshape_type(x: Value, shape: Shape) -> TensorType:
    if dims.equal(dims.product(x.shape), dims.product(shape)) == 0:
        expect(False, f"cannot reshape {x.shape} to {shape}")
    return TensorType(x.dtype, shape)


@primitive("reshape", _reshape_type)
def reshape(x: Array, shape: Sizes) -> Array:
    return x.reshape(shape)


def _transpose_type(x: Value, axes: Axes) -> TensorType:
    expect(sorted(axes) == list(range(len(x.shape))), f"{axes} is not a permutation of {len(x.shape)} axes")
    return TensorType(x.dtype, tuple(x.shape[axis] for axis in axes))


@primitive("transpose", _transpose_type)
def transpose(x: Array, axes: Axes) -> Array:
    return x.transpose(axes)


def _broadcast_type(x: Value, shape: Shape) -> TensorType:
    expect(common_shape(x.shape, shape) == shape, f"cannot broadcast {x.shape} to {shape}")
    return TensorType(x.dtype, shape)


@primitive("broadcast", _broadcast_type)
def broadcast(x: Array, shape: Sizes) -> Array:
    return np.broadcast_to(x, shape)


def _slice_type(x: Value, starts: Shape, steps: Shape, shape: Shape) -> TensorType:
    expect(len(starts) == len(steps) == len(shape) == len(x.shape), "a slice needs a start, step and size per axis")
    return TensorType(x.dtype, shape)


def _region(starts: Sizes, steps: Sizes, shape: Sizes) -> tuple[slice, ...]:
    ends = (start + (step or 1) * (size if step else 1) for start, step, size in zip(starts, steps, shape, strict=True))
    return tuple(
        slice(start, end if end >= 0 else None, step or 1) if size else slice(0, 0)
        for start, end, step, size in zip(starts, ends, steps, shape, strict=True)
    )


@primitive("slice", _slice_type)
def strided_slice(x: Array, starts: Sizes, steps: Sizes, shape: Sizes) -> Array:
    """Element `i` is `x[starts + steps * i]`, which must exist. A step may be negative or zero."""
    return np.broadcast_to(x[_region(starts, steps, shape)], shape)


def _update_type(x: Value, patch: Value, starts: Shape, steps: Shape) -> TensorType:
    _slice_type(x, starts, steps, patch.shape)
    return TensorType(common_dtype(x, patch), x.shape)


@primitive("update", _update_type)
def update(x: Array, patch: Array, starts: Sizes, steps: Sizes) -> Array:
    """`x` with the slice of these starts and steps replaced by `patch`."""
    result = x.copy()
    result[_region(starts, steps, patch.shape)] = patch
    return result


def _pad_type(x: Value, fill: Value, before: Shape, after: Shape) -> TensorType:
    expect(fill.shape == (), "the padding value must be a scalar")
    return TensorType(common_dtype(x, fill), tuple(map(sum, zip(before, x.shape, after, strict=True))))


@primitive("pad", _pad_type)
def pad(x: Array, fill: Array, before: Sizes, after: Sizes) -> Array:
    """Amounts are not negative."""
    result = np.full(tuple(map(sum, zip(before, x.shape, after, strict=True))), fill, x.dtype)
    result[_region(before, (1,) * x.ndim, x.shape)] = x
    return result


def _concat_type(*parts: Value, axis: int) -> TensorType:
    if len({replace_axes(part.shape, {axis: 0}) for part in parts}) != 1:
        expect(False, f"cannot join shapes {', '.join(str(part.shape) for part in parts)} along axis {axis}")
    return TensorType(common_dtype(*parts), replace_axes(parts[0].shape, {axis: sum(p.shape[axis] for p in parts)}))


@primitive("concat", _concat_type)
def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def _window_type(x: Value, axes: Axes, counts: Shape, sizes: Shape, strides: Shape, dilations: Shape) -> TensorType:
    return TensorType(x.dtype, replace_axes(x.shape, dict(zip(axes, counts, strict=True))) + sizes)


@primitive("window", _window_type)
def window(x: Array, axes: Axes, counts: Sizes, sizes: Sizes, strides: Sizes, dilations: Sizes) -> Array:
    """Sliding windows. Each of `axes` then indexes the windows, and gains a new last axis for the offset in one."""
    for axis, count, size, stride, dilation in zip(axes, counts, sizes, strides, dilations, strict=True):
        positions = np.arange(count)[:, None] * stride + np.arange(size) * dilation
        x = np.moveaxis(np.take(x, positions, axis), axis + 1, -1)
    return x
