"""Elementwise operators: arithmetic, comparisons, logic and activations."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from fuseline import trace as t
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import FLOAT64, FLOATS, INT64
from fuseline.ops.composites import activations, arithmetic, normalization
from fuseline.ops.onnx.define import onnx, pick, scalar
from fuseline.trace import Tensor

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": abs,
    "Acos": arithmetic.acos,
    "Acosh": arithmetic.acosh,
    "Asin": arithmetic.asin,
    "Asinh": arithmetic.asinh,
    "Atan": arithmetic.atan,
    "Atanh": arithmetic.atanh,
    "BitwiseNot": operator.invert,
    "Ceil": t.ceil,
    "Cos": t.cos,
    "Cosh": arithmetic.cosh,
    "Erf": t.erf,
    "Exp": t.exp,
    "Expm1": t.expm1,
    "Floor": t.floor,
    "HardSwish": arithmetic.hard_swish,
    "IsNaN": t.is_nan,
    "Log1p": t.log1p,
    "Mish": arithmetic.mish,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: t.maximum(x, 0),
    "Round": t.round_even,
    "Sigmoid": t.sigmoid,
    "Sign": arithmetic.sign,
    "Sin": t.sin,
    "Sinh": arithmetic.sinh,
    "Softplus": arithmetic.softplus,
    "Softsign": arithmetic.softsign,
    "Sqrt": t.sqrt,
    "Tan": arithmetic.tan,
    "Tanh": t.tanh,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "And": operator.and_,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Div": lambda a, b: a / arithmetic.checked_divisor(a, b),
    "Equal": t.equal,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Mul": operator.mul,
    "Or": operator.or_,
    "PRelu": arithmetic.leaky_relu,
    "Sub": operator.sub,
    "Xor": operator.xor,
}


def _define_unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    onnx(name)(lambda x: function(x))


def _define_binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    onnx(name)(lambda a, b: function(a, b))


for _name, _unary in _UNARY.items():
    _define_unary(_name, _unary)
for _name, _binary in _BINARY.items():
    _define_binary(_name, _binary)

onnx("Max")(lambda *xs: functools.reduce(t.maximum, xs))
onnx("Min")(lambda *xs: functools.reduce(t.minimum, xs))
onnx("Sum")(lambda *xs: functools.reduce(operator.add, xs))
onnx("Mean")(lambda *xs: functools.reduce(operator.add, xs) / len(xs))
onnx("Where")(lambda condition, x, y: t.where(condition, x, y))


def _uncast(value: Value) -> Value:
    while value.node and value.node.kind == "fsl::cast" and {value.dtype, value.node.inputs[0].dtype} <= FLOATS:
        value = value.node.inputs[0]
    return value


def _made_by(value: Value, name: str, **attrs: object) -> Node | None:
    node = _uncast(value).node
    return node if node and node.kind == f"fsl::{name}" and attrs.items() <= node.attrs.items() else None


@onnx("Log")
def log(x: Tensor) -> Tensor:
    """Exporters spell log-softmax out with `log(sum(exp(y - max(y))))`, which gets the operator's own accuracy."""
    total = _made_by(x.value, "reduce", combine="add")
    terms = total and _made_by(total.inputs[0], "exp")
    shifted = terms and _made_by(terms.inputs[0], "sub")
    if total and shifted:
        peak = _made_by(shifted.inputs[1], "reduce", combine="max", axes=total.attrs["axes"])
        if peak and _uncast(peak.inputs[0]) is _uncast(shifted.inputs[0]):
            below = t.widen(Tensor(shifted.output))
            return t.cast(normalization.log_sum_exp_below_peak(below, total.attrs["axes"]), x.dtype)
    return t.log(x)


@onnx("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    b = arithmetic.checked_divisor(a, b)
    if fmod:
        return t.fmod(a, b)
    rest = arithmetic.remainder(a, b)
    return arithmetic.copy_sign(rest, b) if a.dtype in FLOATS else rest


@onnx("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype == exponent.dtype:
        return t.power(base, exponent)
    if base.dtype not in FLOATS and exponent.dtype not in FLOATS:
        return t.cast(t.power(t.cast(base, INT64), t.cast(exponent, INT64)), base.dtype)
    wide = t.widen(base)
    if base.dtype not in FLOATS or (exponent.dtype in FLOATS and not arithmetic.is_exact_in(exponent, wide.dtype)):
        wide = t.cast(base, FLOAT64)
    return t.cast(arithmetic.power(wide, exponent), base.dtype)


@onnx("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    return x << count if pick("direction", direction, {"LEFT": True, "RIGHT": False}) else x >> count


@onnx("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return arithmetic.is_inf(x)
    return t.equal(x, math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@onnx("Clip")
def clip_by_attributes(x: Tensor, *, min: float = -_LARGEST_FLOAT32, max: float = _LARGEST_FLOAT32) -> Tensor:
    return t.clamp(x, min, max)


@onnx("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return t.clamp(x, None if low is None else scalar(low), None if high is None else scalar(high))


@onnx("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return activations.gelu(x, approximate=pick("approximate", approximate, {"none": False, "tanh": True}))


@onnx("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return arithmetic.leaky_relu(x, alpha)


@onnx("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return t.where(x > alpha, x, 0)


@onnx("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return arithmetic.elu(x, alpha)


@onnx("Selu")
def selu(x: Tensor, **constants: float) -> Tensor:
    return arithmetic.selu(x, **constants)


@onnx("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return arithmetic.celu(x, alpha)


@onnx("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return arithmetic.hard_sigmoid(x, alpha, beta)


@onnx("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * t.sigmoid(x if alpha == 1 else x * alpha)


@onnx("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.dtype in FLOATS else t.cast(x, FLOAT64)
    return t.cast(t.where(real < -lambd, real + bias, t.where(real > lambd, real - bias, 0)), x.dtype)
