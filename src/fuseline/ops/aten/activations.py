"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.types import FLOAT32, DType
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Compared, Floating, axis_of, with_an_axis
from fuseline.ops.aten.define import aten, pointwise
from fuseline.ops.aten.dtypes import require_float
from fuseline.ops.aten.unary import floating
from fuseline.ops.composites import activations, arithmetic, normalization
from fuseline.trace import Tensor

floating("silu", arithmetic.silu)
floating("mish", arithmetic.mish)
floating("selu", arithmetic.selu)
floating("hardsigmoid", arithmetic.hard_sigmoid)
floating("hardswish", arithmetic.hard_swish)


@pointwise("relu", "relu_")
def relu(x: Tensor) -> Tensor:
    return t.maximum(x, 0)


@pointwise("relu6", "relu6_")
def relu6(x: Tensor) -> Tensor:
    return t.clamp(x, 0, 6)


@pointwise("hardtanh", "hardtanh_")
def hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    return t.clamp(x, t.constant(min_val, x.dtype), t.constant(max_val, x.dtype))


@pointwise("threshold", "threshold_")
def threshold(x: Compared, threshold: Compared, value: Compared) -> Tensor:
    return t.where(x <= threshold, value, x)


@pointwise("leaky_relu", "leaky_relu_")
def leaky_relu(x: Floating, negative_slope: float = 0.01) -> Tensor:
    return arithmetic.leaky_relu(x, negative_slope)


@aten("rrelu", "rrelu_")
def rrelu(
    x: Floating, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: None = None
) -> Tensor:
    if training:
        raise UnsupportedError("rrelu is not supported in training mode")
    return arithmetic.leaky_relu(x, (lower + upper) / 2)


@pointwise("_prelu_kernel")
def prelu_kernel(x: Floating, weight: Floating) -> Tensor:
    return arithmetic.leaky_relu(x, weight)


@aten("prelu", layout=layouts.like_first)
def prelu(x: Floating, weight: Floating) -> Tensor:
    slopes = t.reshape(weight, [weight.size, *[1] * (x.rank - 2)] if x.rank > 1 else [])
    return t.assume_shape(arithmetic.leaky_relu(x, slopes), x.shape)


@pointwise("elu", "elu_")
def elu(x: Floating, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    if scale == input_scale == 1:
        return arithmetic.elu(x, alpha)
    return t.where(x > 0, x * scale, t.expm1(x * input_scale) * (alpha * scale))


@pointwise("celu", "celu_")
def celu(x: Floating, alpha: float = 1.0) -> Tensor:
    return arithmetic.celu(x, alpha)


@pointwise("gelu", "gelu_")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise OperandError(f"approximate must be 'none' or 'tanh', not '{approximate}'")
    require_float(x)
    return activations.gelu(x, approximate=approximate == "tanh")


@pointwise("softplus")
def softplus(x: Floating, beta: float = 1, threshold: float = 20) -> Tensor:
    return t.where(x * beta > threshold, x, arithmetic.softplus(x * beta) / beta)


@aten("log_sigmoid")
def log_sigmoid(x: Floating) -> Tensor:
    return -arithmetic.softplus(-x)


@aten("log_sigmoid_forward")
def log_sigmoid_forward(x: Floating) -> tuple[Tensor, Tensor]:
    return log_sigmoid(x), t.exp(-abs(x))


@pointwise("hardshrink")
def hardshrink(x: Floating, lambd: float = 0.5) -> Tensor:
    return t.where(abs(x) <= lambd, 0, x)


@pointwise("softshrink")
def softshrink(x: Floating, lambd: float = 0.5) -> Tensor:
    return x - t.clamp(x, -lambd, lambd)


@aten("glu", layout=layouts.ordered_like_first)
def glu(x: Floating, dim: int = -1) -> Tensor:
    size = x.shape[x.axis(dim)]
    t.require(dims.equal(size % 2, 0), "glu halves an axis, but its size is {}", size)
    return t.narrow(x, dim, 0, size // 2) * t.sigmoid(t.narrow(x, dim, size // 2, size // 2))


def _along(function: Callable[..., Tensor], x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    x = x if dtype is None else t.cast(x, dtype)
    require_float(x)
    return t.reshape(function(with_an_axis(x), axis=axis_of(x, dim)), x.shape)


@aten("softmax", "special_softmax", stand_ins={"dim": 0})
def softmax(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _along(normalization.softmax, x, dim, dtype)


@aten("log_softmax", "special_log_softmax", stand_ins={"dim": 0})
def log_softmax(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _along(normalization.log_softmax, x, dim, dtype)


@aten("_softmax", stand_ins={"dim": 0})
def softmax_kernel(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return softmax(x, dim, FLOAT32 if half_to_float else None)


@aten("_log_softmax", stand_ins={"dim": 0})
def log_softmax_kernel(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return log_softmax(x, dim, FLOAT32 if half_to_float else None)


@aten("_safe_softmax", stand_ins={"dim": 0})
def safe_softmax(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Zeros where a whole row is minus infinity."""
    peak = t.reduce(x, "max", [dim] if x.rank else [], keepdims=True)
    return t.where(t.equal(peak, -math.inf), 0, softmax(x, dim, dtype))
