"""Quantisation, in its operator and QDQ forms."""

from __future__ import annotations

from typing import Any

from fuseline import trace as t
from fuseline.ir.types import FLOAT32, INT32, UINT8, DType
from fuseline.ops.composites import resize
from fuseline.ops.onnx import windows
from fuseline.ops.onnx.casts import Narrow, convert, decode
from fuseline.ops.onnx.define import along, onnx, scalar
from fuseline.ops.onnx.dtypes import NARROW_FLOATS, dtype_of, limits_of
from fuseline.ops.onnx.halves import as_stored
from fuseline.trace import Tensor


def _spread(parameter: Tensor | Narrow, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole of `x`, for each position along `axis`, or for each block along it."""
    values = decode(parameter)
    if values.size == 1:
        return scalar(values)
    if not block_size:
        return along(values, axis, x.rank)
    return t.narrow(resize.repeat(values, axis, block_size), axis, 0, x.shape[axis])


def _round(x: Tensor, zero_point: Tensor | None, dtype: DType) -> Any:
    limits, rounded = limits_of(dtype), t.round_even(t.widen(x))
    rounded = rounded if zero_point is None else rounded + t.cast(zero_point, rounded.dtype)
    return convert(t.clamp(rounded, limits.min, limits.max), dtype)


def _centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    return t.cast(x, INT32) if zero_point is None else t.cast(x, INT32) - t.cast(zero_point, INT32)


@onnx("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor | Narrow,
    zero_point: Tensor | Narrow | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    dtype = zero_point.dtype if zero_point is not None else dtype_of(output_dtype) if output_dtype else UINT8
    step = _spread(scale, x, axis, block_size)
    working = dtype_of(precision) if precision else FLOAT32 if step.dtype == INT32 else step.dtype
    steps = t.cast(x, working) / t.cast(step, working)
    zero = None if zero_point is None else _spread(zero_point, x, axis, block_size)
    if dtype not in NARROW_FLOATS:
        return _round(steps, zero, dtype)
    return convert(steps if zero is None else steps + t.cast(zero, working), dtype, bool(saturate))


@onnx("DequantizeLinear")
@as_stored
def dequantize(
    x: Tensor | Narrow,
    scale: Tensor | Narrow,
    zero_point: Tensor | Narrow | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    values = decode(x)
    step = _spread(scale, values, axis, block_size)
    zero = None if zero_point is None else _spread(zero_point, values, axis, block_size)
    if x.dtype not in NARROW_FLOATS:
        values = _centred(values, zero)
    elif zero is not None:
        values = values - zero
    return t.cast(
        t.cast(values, FLOAT32) * t.cast(step, FLOAT32), dtype_of(output_dtype) if output_dtype else step.dtype
    )


@onnx("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = t.minimum(t.reduce(x, "min"), 0), t.maximum(t.reduce(x, "max"), 0)
    scale = t.where(t.equal(low, high), 1, (high - low) / 255)
    zero_point = _round(-low / scale, None, UINT8)
    return _round(x / scale, zero_point, UINT8), scale, zero_point


def _per_row(parameter: Tensor) -> Tensor:
    return scalar(parameter) if parameter.size == 1 else parameter[:, None] if parameter.rank == 1 else parameter


def _per_column(parameter: Tensor) -> Tensor:
    return scalar(parameter) if parameter.size == 1 else parameter


@onnx("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    left = _centred(a, None if a_zero is None else _per_row(a_zero))
    return left @ _centred(b, None if b_zero is None else _per_column(b_zero))


@onnx("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Any:
    gain = _per_row(t.widen(a_scale)) * _per_column(t.widen(b_scale)) / _per_row(t.widen(scale))
    return _round(t.cast(matmul_integer(a, b, a_zero, b_zero), FLOAT32) * gain, _per_row(zero), zero.dtype)


@onnx("ConvInteger")
def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **attrs: Any
) -> Tensor:
    centred = _centred(weight, None if weight_zero is None else _spread(weight_zero, weight, 0))
    return windows.conv(_centred(x, None if x_zero is None else scalar(x_zero)), centred, **attrs)


@onnx("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attrs: Any,
) -> Any:
    y = conv_integer(x, weight, x_zero, weight_zero, **attrs)
    y = y if bias is None else y + along(bias, 1, y.rank)
    gain = scalar(x_scale) * _spread(weight_scale, y, 1) / scalar(scale)
    return _round(t.cast(y, FLOAT32) * gain, scalar(zero), zero.dtype)
