"""How a quantised operator is declared, and the ways between a quantised tensor and floats."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir.objects import Item
from fuseline.ir.quantized import QuantizedTensor
from fuseline.ir.types import FLOAT32, FLOAT64, UINT8, DType
from fuseline.ops.composites.quantization import dequantize, quantize
from fuseline.ops.script.define import Definition, aten, script
from fuseline.trace import Tensor, views
from fuseline.trace.numbers import to_tensor

_LEAST_SCALE = float(np.float32(6.1e-5))  # PyTorch keeps a dynamic scale normal in float16.


def quantized(names: str, computes: bool = True) -> Callable[[Definition], Definition]:
    """Declare each name in the domain `quantized`."""
    return script(" ".join(f"quantized::{name}" for name in names.split()), computes=computes)


def parameters(scale: Item, zero_point: Item, dtype: DType) -> tuple[Tensor, Tensor]:
    """A scale and a zero point, which are numbers or tensors, as tensors of float32 and of `dtype`."""
    scale, zero = (t.cast(x, FLOAT64) if isinstance(x, Tensor) else to_tensor(x, FLOAT64) for x in (scale, zero_point))
    limits = np.iinfo(dtype)
    if scale.array is not None and not np.all(np.isfinite(scale.array) & (scale.array > 0)):
        raise OperandError("a scale must be positive and finite")
    if zero.array is not None and not np.all((zero.array >= limits.min) & (zero.array <= limits.max)):
        raise OperandError(f"a zero point is outside the range of {dtype}")
    return t.cast(scale, FLOAT32), t.cast(zero, dtype)


def along(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    """One number for each index of an axis of `x`, shaped to broadcast."""
    if not 0 <= axis < x.rank or vector.shape != (x.shape[axis],):
        raise OperandError(f"scales or zero points of shape {vector.shape} do not fit axis {axis} of shape {x.shape}")
    return t.reshape(vector, [size if place == axis else 1 for place, size in enumerate(x.shape)])


def checked(x: Item, per_tensor: bool = True) -> Item:
    if type(x) is not QuantizedTensor or (per_tensor and x.axis is not None):
        raise OperandError(f"an operand must be a quantised tensor{' with a single scale' * per_tensor}")
    return x


def to_floats(x: Item) -> Tensor:
    values = checked(x, per_tensor=False).int_repr.content
    if x.axis is not None and x.zero_point.dtype == FLOAT32:
        raise UnsupportedError("only an embedding may have zero points that are not whole")
    scale, zero = parameters(x.scale, x.zero_point, values.dtype)
    if x.axis is not None:
        scale, zero = along(scale, values, x.axis), along(zero, values, x.axis)
    return dequantize(values, scale, zero)


def from_floats(y: Tensor, scale: Item, zero_point: Item, dtype: DType) -> Item:
    """It has the strides of `y`, if that has any."""
    values = quantize(Tensor(y.value), *parameters(scale, zero_point, dtype))
    return QuantizedTensor(views.wrap(values, getattr(y, "strides", None)), scale, zero_point, None)


def through_floats(name: str, x: Item, scale: Item, zero_point: Item, *args: Item, **kwargs: Item) -> Item:
    """The aten operator `name`, on the values that `x` stands for."""
    return from_floats(aten(name, to_floats(x), *args, **kwargs), scale, zero_point, x.int_repr.dtype)


def to_steps(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """As `quantize`, but as PyTorch multiplies by the reciprocal and adds `zero` first, a tie may go the other way."""
    return quantize(x * (1 / scale) + t.cast(zero, FLOAT32), t.constant(1.0), t.constant(0, zero.dtype))


def rounded_dynamically(x: Tensor, reduce_range: bool) -> Tensor:
    """`x` rounded to 256 or 128 levels over its own range, which includes 0. These are FBGEMM's rules."""
    if x.dtype != FLOAT32:
        raise OperandError(f"a dynamically quantised layer takes float32, not {x.dtype}")
    low, high = t.minimum(t.reduce(x, "min"), 0), t.maximum(t.reduce(x, "max"), 0)
    step = (t.cast(high, FLOAT64) - t.cast(low, FLOAT64)) / (127 if reduce_range else 255)
    step = t.where(abs(1 / t.cast(step, FLOAT32)) > float(np.finfo(FLOAT32).max), 0.1, step)
    zero = quantize(t.round_even(t.cast(-low, FLOAT64) / step), t.constant(1.0), t.constant(0, UINT8))
    scale = t.maximum(t.cast(step, FLOAT32), _LEAST_SCALE)
    return dequantize(to_steps(x, scale, zero), scale, zero)
