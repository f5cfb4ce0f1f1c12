"""Quantisation, in its operator and QDQ forms."""

from __future__ import annotations

from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.onnx_dtypes import NARROW_FLOATS, dtype_of, is_narrow, limits_of
from fuseline.ir.types import FLOAT32, FLOATS, INT32, UINT8, DType
from fuseline.ops.composites import quantization, resize
from fuseline.ops.composites.quantization import QUANTIZED, centred
from fuseline.ops.onnx import windows
from fuseline.ops.onnx.casts import Narrow, convert, decode
from fuseline.ops.onnx.define import along, onnx, scalar
from fuseline.ops.onnx.halves import as_stored
from fuseline.trace import Tensor
from fuseline.trace.movement import align


def per_tensor(name: str, parameter: Tensor) -> Tensor:
    t.require(dims.equal(parameter.size, 1), f"the {name} must be one number, but has shape {{}}", parameter.shape)
    return scalar(parameter)


def spread(name: str, parameter: Tensor | Narrow, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole of `x`, for each position along `axis`, or for each block along it."""
    values = decode(parameter)
    if block_size < 0:
        raise OperandError(f"block_size is {block_size}, but must not be negative")
    if not block_size and t.holds(dims.equal(values.size, 1)):
        return scalar(values)
    axis = x.axis(axis)
    count = dims.ceil_divide(x.shape[axis], block_size or 1)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :]) if block_size else (count,)
    fits = int(values.rank == len(shape)) and dims.product(map(dims.equal, values.shape, shape))
    layout = f"blocks of {block_size} along axis {axis}" if block_size else f"axis {axis}"
    t.require(fits, f"the {name} has shape {{}}, but must have {{}} for {layout} of {{}}", values.shape, shape, x.shape)
    values = t.assume_shape(values, shape)
    if not block_size:
        return along(values, axis, x.rank)
    return values if count == 1 else t.narrow(resize.repeat(values, axis, block_size), axis, 0, x.shape[axis])


def require_quantized(dtype: DType, zero: Tensor | Narrow | None) -> None:
    if dtype not in (*QUANTIZED, INT32) and not is_narrow(dtype):
        raise OperandError(f"{dtype} is not a quantised type")
    if zero is not None and zero.dtype != dtype:
        raise OperandError(f"the zero point is {zero.dtype}, but must be {dtype} like the quantised values")


def require_scales(*scales: Tensor) -> None:
    for scale in scales:
        if scale.dtype not in FLOATS:
            raise OperandError(f"a scale is {scale.dtype}, but must be a float")


def _parameters(
    x: Tensor, scale: Tensor | Narrow, zero: Tensor | Narrow | None, axis: int, block_size: int
) -> tuple[Tensor, Tensor | None]:
    """The scale and zero point, shaped to broadcast to `x`."""
    step = spread("scale", scale, x, axis, block_size)
    if zero is None:
        return step, None
    same = dims.equal(dims.product(scale.shape), dims.product(zero.shape))
    t.require(same, "the zero point has shape {}, but must have the scale's, {}", zero.shape, scale.shape)
    return step, spread("zero point", zero, x, axis, block_size)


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
    dtype = dtype_of(output_dtype) if output_dtype else UINT8 if zero_point is None else zero_point.dtype
    require_quantized(dtype, zero_point)
    step, zero = _parameters(x, scale, zero_point, axis, block_size)
    if step.dtype != INT32:
        require_scales(step)
    working = dtype_of(precision) if precision else FLOAT32 if step.dtype == INT32 else step.dtype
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
    require_quantized(x.dtype, zero_point)
    values = decode(x)
    step, zero = _parameters(values, scale, zero_point, axis, block_size)
    require_scales(step)
    dtype, step = dtype_of(output_dtype) if output_dtype else step.dtype, t.cast(step, FLOAT32)
    if x.dtype in NARROW_FLOATS:
        return t.cast((values if zero is None else values - zero) * step, dtype)
    return t.cast(quantization.dequantize(values, step, zero), dtype)


onnx("DynamicQuantizeLinear")(quantization.quantize_dynamically)


def _per_row(name: str, parameter: Tensor) -> Tensor:
    return _per_line(name, parameter[:, None] if parameter.rank == 1 else parameter, "row", -1)


def _per_column(name: str, parameter: Tensor) -> Tensor:
    return _per_line(name, parameter, "column", -2)


def _per_line(name: str, parameter: Tensor, line: str, shared_axis: int) -> Tensor:
    """Broadcasting alone would accept a parameter that varies along `shared_axis`."""
    if parameter.size == 1:
        return scalar(parameter)
    if parameter.rank > 1:
        message = f"the {name} has shape {{}}, but must be one number, or one for each {line}"
        t.require(dims.equal(parameter.shape[shared_axis], 1), message, parameter.shape)
    return parameter


def rescaled(sums: Tensor, gain: Tensor) -> Tensor:
    """In float32. `gain` must broadcast to `sums`, and not the other way."""
    return t.cast(sums, FLOAT32) * align(gain, sums.shape)


@onnx("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    require_quantized(a.dtype, a_zero)
    require_quantized(b.dtype, b_zero)
    left = centred(a, None if a_zero is None else _per_row("zero point of A", a_zero))
    return left @ centred(b, None if b_zero is None else _per_column("zero point of B", b_zero))


@onnx("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Any:
    require_scales(a_scale, b_scale, scale)
    require_quantized(zero.dtype, None)
    gain = _per_row("scale of A", t.widen(a_scale)) * _per_column("scale of B", t.widen(b_scale))
    gain = gain / _per_row("output's scale", t.widen(scale))
    return _requantized(rescaled(matmul_integer(a, b, a_zero, b_zero), gain), _per_row("output's zero point", zero))


@onnx("ConvInteger")
def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **attrs: Any
) -> Tensor:
    require_quantized(x.dtype, x_zero)
    require_quantized(weight.dtype, weight_zero)
    factors = centred(weight, None if weight_zero is None else spread("weight's zero point", weight_zero, weight, 0))
    return windows.conv(
        centred(x, None if x_zero is None else per_tensor("input's zero point", x_zero)), factors, **attrs
    )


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
    require_scales(x_scale, weight_scale, scale)
    require_quantized(zero.dtype, None)
    y = windows.with_bias(conv_integer(x, weight, x_zero, weight_zero, **attrs), bias)
    gain = per_tensor("input's scale", x_scale) * spread("weight's scale", weight_scale, y, 1)
    gain = gain / per_tensor("output's scale", scale)
    return _requantized(rescaled(y, gain), per_tensor("output's zero point", zero))
