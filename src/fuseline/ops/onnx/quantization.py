"""Quantisation, in its operator and QDQ forms."""

from __future__ import annotations

from typing import Any

from fuseline import trace as t
from fuseline.ir.types import FLOAT32, INT32, UINT8
from fuseline.ops.composites import quantization, resize
from fuseline.ops.composites.quantization import QUANTIZED, centred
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


def _requantized(steps: Tensor, zero: Tensor | Narrow) -> Any:
    """`steps` rounded, moved by `zero` and saturated to its type."""
    if isinstance(zero, Tensor) and zero.dtype in QUANTIZED:
        return quantization.quantize(steps, t.constant(1.0), zero)
    limits, rounded = limits_of(zero.dtype), t.round_even(t.widen(steps))
    return convert(t.clamp(rounded + t.cast(decode(zero), rounded.dtype), limits.min, limits.max), zero.dtype)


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
    zero = None if zero_point is None else _spread(zero_point, x, axis, block_size)
    if working == FLOAT32 and dtype in QUANTIZED:
        return quantization.quantize(x, step, t.constant(0, dtype) if zero is None else zero)
    steps = t.cast(x, working) / t.cast(step, working)
    if dtype not in NARROW_FLOATS:
        return _requantized(steps, convert(t.constant(0) if zero is None else zero, dtype))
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
    dtype, step = dtype_of(output_dtype) if output_dtype else step.dtype, t.cast(step, FLOAT32)
    if x.dtype in NARROW_FLOATS:
        return t.cast((values if zero is None else values - zero) * step, dtype)
    return t.cast(quantization.dequantize(values, step, zero), dtype)


onnx("DynamicQuantizeLinear")(quantization.quantize_dynamically)


def _per_row(parameter: Tensor) -> Tensor:
    return scalar(parameter) if parameter.size == 1 else parameter[:, None] if parameter.rank == 1 else parameter


def _per_column(parameter: Tensor) -> Tensor:
    return scalar(parameter) if parameter.size == 1 else parameter


@onnx("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    left = centred(a, None if a_zero is None else _per_row(a_zero))
    return left @ centred(b, None if b_zero is None else _per_column(b_zero))


@onnx("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Any:
    gain = _per_row(t.widen(a_scale)) * _per_column(t.widen(b_scale)) / _per_row(t.widen(scale))
    return _requantized(t.cast(matmul_integer(a, b, a_zero, b_zero), FLOAT32) * gain, _per_row(zero))


@onnx("ConvInteger")
def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **attrs: Any
) -> Tensor:
    factors = centred(weight, None if weight_zero is None else _spread(weight_zero, weight, 0))
    return windows.conv(centred(x, None if x_zero is None else scalar(x_zero)), factors, **attrs)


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
    return _requantized(t.cast(y, FLOAT32) * gain, scalar(zero))
