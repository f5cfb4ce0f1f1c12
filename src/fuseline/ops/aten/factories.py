"""Operators that make a tensor from sizes and numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Expr, Shape
from fuseline.ir.types import FLOAT32, FLOAT64, INT64, DType
from fuseline.ops.aten import dtypes, layouts
from fuseline.ops.aten.arguments import Ignored, Ints, Nested, Numeric, Scalar, Sizes, Strided
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.dtypes import convert
from fuseline.ops.composites.ranges import range_length
from fuseline.trace import Tensor, strides, views
from fuseline.trace.sizes import require_sizes
from fuseline.trace.views import TorchTensor


def filled(shape: Sequence[Dim], value: Any, dtype: DType, layout: Sequence[Dim] | None = None) -> TorchTensor:
    element = views.as_torch(convert(value, dtype))
    require_sizes(tuple(shape))
    shape = [dims.maximum(size, 0) for size in shape]  # As a slice would write a size from data, so the two agree.
    return views.wrap(t.broadcast_to(element.content, (*shape, *element.pair)), layout, element.is_complex)


@aten("full")
def full(
    size: Sizes, fill_value: Numeric, dtype: DType | None = None, layout: Strided = None, *_: Ignored, **__: Ignored
) -> Tensor:
    return filled(size, fill_value, dtype or dtypes.dtype_of(fill_value))


@aten("new_full", differentiable=False)
def new_full(
    x: TorchTensor,
    size: Sizes,
    fill_value: Numeric,
    dtype: DType | None = None,
    layout: Strided = None,
    *_: Ignored,
    **__: Ignored,
) -> Tensor:
    return filled(size, fill_value, dtype or x.dtype)


@aten("full_like", layout=layouts.like_first, differentiable=False)
def full_like(
    x: TorchTensor,
    fill_value: Numeric,
    dtype: DType | None = None,
    layout: Strided = None,
    device: Ignored = None,
    pin_memory: Ignored = None,
    memory_format: int | None = None,
) -> Tensor:
    return filled(x.shape, fill_value, dtype or x.dtype, layouts.of_format(x, memory_format))


def declare_family(name: str, make: Callable[[Shape, DType], Tensor], **declared: Any) -> None:
    """`name(size)` and `name_like(x)`."""

    @aten(name, **declared)
    def sized(
        size: Sizes,
        dtype: DType | None = None,
        layout: Strided = None,
        device: Ignored = None,
        pin_memory: Ignored = None,
        memory_format: int | None = None,
        generator: None = None,
    ) -> Tensor:
        y = views.copy(make(tuple(size), dtype or FLOAT32))
        return views.copy(y, layouts.of_format(y, memory_format))

    @aten(f"{name}_like", layout=layouts.like_first, differentiable=False, **declared)
    def like(
        x: TorchTensor,
        dtype: DType | None = None,
        layout: Strided = None,
        device: Ignored = None,
        pin_memory: Ignored = None,
        memory_format: int | None = None,
    ) -> Tensor:
        return views.copy(make(x.shape, dtype or x.dtype), layouts.of_format(x, memory_format))


def _declare_constant(name: str, value: int) -> None:
    declare_family(name, lambda shape, dtype: filled(shape, value, dtype))

    @aten(f"new_{name}", differentiable=False)
    def new(
        x: TorchTensor, size: Sizes, dtype: DType | None = None, layout: Strided = None, *_: Ignored, **__: Ignored
    ) -> Tensor:
        return filled(size, value, dtype or x.dtype)


_declare_constant("zeros", 0)
_declare_constant("ones", 1)
_declare_constant("empty", 0)


@aten("empty_strided")
def empty_strided(
    size: Sizes, stride: Sizes, dtype: DType | None = None, layout: Strided = None, *_: Ignored, **__: Ignored
) -> Tensor:
    return filled(size, 0, dtype or FLOAT32, stride)


@aten("new_empty_strided", differentiable=False)
def new_empty_strided(
    x: TorchTensor,
    size: Sizes,
    stride: Sizes,
    dtype: DType | None = None,
    layout: Strided = None,
    *_: Ignored,
    **__: Ignored,
) -> Tensor:
    return filled(size, 0, dtype or x.dtype, stride)


@aten("empty_permuted")
def empty_permuted(
    size: Sizes, physical_layout: Ints, dtype: DType | None = None, layout: Strided = None, *_: Ignored, **__: Ignored
) -> Tensor:
    return filled(size, 0, dtype or FLOAT32, strides.dense(tuple(size), physical_layout))


@aten("scalar_tensor")
def scalar_tensor(s: Numeric, dtype: DType | None = None, layout: Strided = None, *_: Ignored, **__: Ignored) -> Tensor:
    return filled((), s, dtype or FLOAT32)


def _leaves(data: Any) -> tuple[list[int], list[Any]]:
    if not isinstance(data, list):
        return [], [data]
    rows = [_leaves(row) for row in data]
    if any(shape != rows[0][0] for shape, _ in rows):
        raise OperandError("the rows of a tensor's data differ in length")
    return [len(data), *(rows[0][0] if rows else [])], [leaf for _, leaves in rows for leaf in leaves]


@aten("tensor", "as_tensor")
def tensor(data: Nested, dtype: DType | None = None, *_: Ignored, **__: Ignored) -> Tensor:
    shape, leaves = _leaves(data)
    dtype = dtype or (dtypes.result_type(*leaves) if leaves else FLOAT32)
    if any(isinstance(leaf, (Tensor, Expr)) for leaf in leaves):
        return t.reshape(t.stack([convert(leaf, dtype) for leaf in leaves]), shape)
    array = np.array(leaves).reshape(shape)
    if array.dtype.kind == "c":
        return convert(views.from_parts(t.constant(array.real), t.constant(array.imag)), dtype)
    return convert(t.constant(array), dtype)


@aten("_shape_as_tensor")
def shape_as_tensor(x: TorchTensor) -> Tensor:
    return t.from_dims(x.shape)


def _arange(start: Any, end: Any, step: Any, dtype: DType | None) -> Tensor:
    limits = (start, end, step)
    if all(dtypes.category(dtypes.dtype_of(limit)) < 2 for limit in limits):
        start, end, step = (t.to_dims(convert(n, INT64))[0] if isinstance(n, Tensor) else n for n in limits)
        leads_away = dims.less(0, step) * dims.less(end, start) + dims.less(step, 0) * dims.less(start, end)
        t.require(1 - leads_away, "a step of {} never leads from {} to {}", step, start, end)
        ramp = t.iota(range_length(start, end, step))
        return convert(ramp if (start, step) == (0, 1) else ramp * step + start, dtype or INT64)
    start, end, step = (convert(limit, FLOAT64) for limit in limits)
    count = t.ceil((end - start) / step)
    t.require_all((count >= 0) & (count < dims.LARGEST_SIZE), "a range's step never leads from its start to its end")
    ramp = t.iota(t.bind_size(t.cast(count, INT64)), FLOAT64)
    if dtype is not None and dtypes.category(dtype) < 2:
        start, step = t.trunc(start), t.trunc(step)
    return convert(ramp * step + start, dtype or FLOAT32)


@aten("arange")
def arange(
    end: Scalar,
    *,
    dtype: DType | None = None,
    layout: Strided = None,
    device: Ignored = None,
    pin_memory: Ignored = None,
) -> Tensor:
    return _arange(0, end, 1, dtype)


@aten("arange")
def arange_from(
    start: Scalar,
    end: Scalar,
    *,
    dtype: DType | None = None,
    layout: Strided = None,
    device: Ignored = None,
    pin_memory: Ignored = None,
) -> Tensor:
    return _arange(start, end, 1, dtype)


@aten("arange")
def arange_by(
    start: Scalar,
    end: Scalar,
    step: Scalar = 1,
    dtype: DType | None = None,
    layout: Strided = None,
    *_: Ignored,
    **__: Ignored,
) -> Tensor:
    return _arange(start, end, step, dtype)


@aten("linspace")
def linspace(
    start: Scalar | Tensor,
    end: Scalar | Tensor,
    steps: Dim,
    dtype: DType | None = None,
    layout: Strided = None,
    *_: Ignored,
    **__: Ignored,
) -> Tensor:
    """Each half is measured from its own end, so that both ends are exact."""
    dtype = dtype or FLOAT32
    t.require(dims.at_most(0, steps), "linspace cannot take {} steps", steps)
    first, last = (convert(convert(limit, dtype), FLOAT64) for limit in (start, end))
    step, place = (last - first) / dims.maximum(steps - 1, 1), t.iota(steps, FLOAT64)
    in_first_half = place < dims.maximum(steps // 2, 1)
    return convert(t.where(in_first_half, first + step * place, last - step * (steps - 1 - place)), dtype)


@aten("logspace")
def logspace(
    start: Scalar | Tensor,
    end: Scalar | Tensor,
    steps: Dim,
    base: float = 10.0,
    dtype: DType | None = None,
    layout: Strided = None,
    *_: Ignored,
    **__: Ignored,
) -> Tensor:
    first, last = (convert(limit, dtype or FLOAT64) for limit in (start, end))
    return convert(t.power(base, linspace(first, last, steps, FLOAT64)), dtype or FLOAT32)


@aten("eye")
def eye(
    n: Dim, *, dtype: DType | None = None, layout: Strided = None, device: Ignored = None, pin_memory: Ignored = None
) -> Tensor:
    return eye_of(n, n, dtype)


@aten("eye")
def eye_of(n: Dim, m: Dim, dtype: DType | None = None, layout: Strided = None, *_: Ignored, **__: Ignored) -> Tensor:
    t.require(dims.at_most(0, dims.minimum(n, m)), "a tensor cannot have shape {}", (n, m))
    return convert(t.equal(t.iota(n)[:, None], t.iota(m)), dtype or FLOAT32)


def _declare_window(name: str, shape: Callable[[Tensor], Tensor]) -> None:
    """`shape` maps a position from 0 to 1 to the window's height."""

    @aten(name)
    def periodic_window(
        window_length: Dim,
        *,
        dtype: DType | None = None,
        layout: Strided = None,
        device: Ignored = None,
        pin_memory: Ignored = None,
    ) -> Tensor:
        return window(window_length, True, dtype=dtype)

    @aten(name)
    def window(
        window_length: Dim,
        periodic: bool,
        *,
        dtype: DType | None = None,
        layout: Strided = None,
        device: Ignored = None,
        pin_memory: Ignored = None,
    ) -> Tensor:
        return sample_window(shape, window_length, periodic, dtype)


def sample_window(shape: Callable[[Tensor], Tensor], length: Dim, periodic: bool, dtype: DType | None) -> Tensor:
    t.require(dims.at_most(0, length), "a window cannot have length {}", length)
    place = t.constant(np.arange(length, dtype=FLOAT64)) if isinstance(length, int) else t.iota(length, FLOAT64)
    heights = shape(place / (length if periodic else length - 1))
    return t.cast(t.where(dims.equal(length, 1), 1, heights), dtype or FLOAT32)


def _cosine(place: Tensor, turns: int = 1) -> Tensor:
    return t.cos(place * (2 * math.pi * turns))


_declare_window("hann_window", lambda place: 0.5 - 0.5 * _cosine(place))
_declare_window("hamming_window", lambda place: 0.54 - 0.46 * _cosine(place))
_declare_window("blackman_window", lambda place: 0.42 - 0.5 * _cosine(place) + 0.08 * _cosine(place, 2))
_declare_window("bartlett_window", lambda place: 1 - abs(2 * place - 1))


@aten("hamming_window")
def hamming_window(
    window_length: Dim,
    periodic: bool,
    alpha: float,
    beta: float = 0.46,
    *,
    dtype: DType | None = None,
    layout: Strided = None,
    device: Ignored = None,
    pin_memory: Ignored = None,
) -> Tensor:
    return sample_window(lambda place: alpha - beta * _cosine(place), window_length, periodic, dtype)
