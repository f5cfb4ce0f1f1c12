"""Quantised tensors. Every format is written over `quantize` and `dequantize`.

Those stay whole through lowering, so that `passes/quantized.py` can join them with the product or convolution between
them. It makes a `byte_matmul` or a `byte_conv`, whose sums are exact integers.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.graph import Node
from fuseline.ir.sealed import derive
from fuseline.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, UINT16, TensorType
from fuseline.prims.contractions import conv_shape
from fuseline.prims.define import common_shape
from fuseline.trace import Tensor
from fuseline.trace.composite import register
from fuseline.trace.movement import align
from fuseline.weights.quantized import as_one_number

BYTES = (UINT8, INT8)
QUANTIZED = (*BYTES, UINT16, INT16)


def quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """`x / scale` in float32, rounded to even, plus `zero`, and saturated to its dtype. NaN gives the least value.

    `scale` and `zero` broadcast to `x`.
    """
    if zero.dtype not in QUANTIZED:
        raise OperandError(f"cannot quantise to {zero.dtype}")
    x = t.cast(x, FLOAT32)
    return t.emit("quantize", x, _parameter(t.cast(scale, FLOAT32), x), _parameter(zero, x))


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """`(x - zero) * scale` in float32, or in int32 for a `scale` of that type. Both broadcast to `x`."""
    scale = _parameter(scale if scale.dtype == INT32 else t.cast(scale, FLOAT32), x)
    zero = t.constant(0, x.dtype) if zero is None else _parameter(zero, x)
    if x.dtype not in BYTES or zero.dtype != x.dtype or (x.is_constant and x.rank < 2):  # No kernel takes it.
        return _dequantize(x, scale, zero)
    return t.emit("dequantize", x, scale, zero)


def centred(x: Tensor, zero: Tensor | None = None) -> Tensor:
    """`x - zero` in int32, as the operand of an integer product."""
    return dequantize(x, t.constant(1, INT32), zero)


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8 over its own range, which includes 0; and the scale and zero point, as ONNX defines them."""
    low, high = t.minimum(t.reduce(x, "min"), 0), t.maximum(t.reduce(x, "max"), 0)
    scale = t.where(t.equal(low, high), 1, (high - low) / 255)
    zero = quantize(-low, scale, t.constant(0, UINT8))
    return quantize(x, scale, zero), scale, zero


def _parameter(values: Tensor, x: Tensor) -> Tensor:
    """As a scalar if it is one number, and otherwise with the rank of `x`."""
    if values.size == 1:
        return t.reshape(values, ())
    aligned = align(values, x.shape)
    if values.is_constant and (single := derive(as_one_number, values.contents)):
        return t.constant(single[0])
    return t.reshape(aligned, (*[1] * (x.rank - aligned.rank), *aligned.shape))


def _quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    limits, steps = np.iinfo(zero.dtype), t.round_even(x / scale) + t.cast(zero, FLOAT32)
    return t.cast(t.minimum(t.where(steps > limits.min, steps, limits.min), limits.max), zero.dtype)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return t.cast(t.cast(x, INT32) - t.cast(zero, INT32), scale.dtype) * scale


def _byte_matmul(x: Tensor, weight: Tensor, zero: Tensor) -> Tensor:
    """`(x - zero) @ weight`, for bytes `x`, one zero point, and a matrix of int8."""
    return t.emit("matmul", t.cast(x, INT32) - t.cast(zero, INT32), t.cast(weight, INT32))


def _byte_conv(x: Tensor, weight: Tensor, zero: Tensor, **attrs: Any) -> Tensor:
    """As `_byte_matmul`, for `fsl::conv`. So the padding holds `zero`. A depthwise `weight` may be int16."""
    return t.emit("conv", t.cast(x, INT32) - t.cast(zero, INT32), t.cast(weight, INT32), **attrs)


def _typed_as(place: int) -> Any:
    return lambda node: [TensorType(node.inputs[place].dtype, common_shape(*(x.shape for x in node.inputs)))]


def _conv_type(node: Node) -> list[TensorType]:
    return [TensorType(INT32, conv_shape(node.inputs[0].shape, node.inputs[1].shape, **node.attrs))]


register(_quantize, "quantize", _typed_as(2))
register(_dequantize, "dequantize", _typed_as(1))
register(
    _byte_matmul,
    "byte_matmul",
    lambda node: [TensorType(INT32, (*node.inputs[0].shape[:-1], node.inputs[1].shape[-1]))],
)
register(_byte_conv, "byte_conv", _conv_type)
