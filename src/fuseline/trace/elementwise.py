"""Elementwise functions of tensors."""

from __future__ import annotations

from collections.abc import Callable

from fuseline.ir.types import BOOL, FLOAT32, INT64, DType
from fuseline.trace.movement import align, broadcast_shapes
from fuseline.trace.tensor import Operand, Tensor, as_tensor, emit


def _tensors(*operands: Operand) -> list[Tensor]:
    default = FLOAT32 if any(isinstance(x, float) for x in operands) else INT64
    dtype = next((x.dtype for x in operands if isinstance(x, Tensor)), default)
    return [as_tensor(x, dtype) for x in operands]


def _emit_aligned(name: str, tensors: list[Tensor]) -> Tensor:
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return emit(name, *(x if x.shape == shape else align(x, shape) for x in tensors))


def apply(name: str, *operands: Operand) -> Tensor:
    """The elementwise primitive `name`."""
    return _emit_aligned(name, _tensors(*operands))


def _function(name: str) -> Callable[..., Tensor]:
    return lambda *operands: apply(name, *operands)


sqrt, exp, expm1, log, log1p = map(_function, ("sqrt", "exp", "expm1", "log", "log1p"))
tanh, erf, sigmoid, sin, cos, atan2 = map(_function, ("tanh", "erf", "sigmoid", "sin", "cos", "atan2"))
floor, ceil, trunc, round_even = map(_function, ("floor", "ceil", "trunc", "round"))
maximum, minimum, power, fmod, equal = map(_function, ("max", "min", "pow", "rem", "eq"))


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Tensor:
    return _emit_aligned("select", [as_tensor(condition, BOOL), *_tensors(if_true, if_false)])


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else emit("bitcast", x, dtype=dtype)


def is_nan(x: Tensor) -> Tensor:
    return ~equal(x, x)


def clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)
