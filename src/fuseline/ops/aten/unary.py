"""Elementwise functions of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fuseline import trace as t
from fuseline.ir.types import BOOL, FLOAT32, FLOATS, INT64
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Floating, Promoted, Scalar
from fuseline.ops.aten.arithmetic import with_in_place
from fuseline.ops.aten.define import aten, pointwise
from fuseline.ops.aten.dtypes import convert
from fuseline.ops.composites import arithmetic
from fuseline.trace import Tensor

Unary = Callable[[Tensor], Tensor]


def floating(names: str, function: Unary) -> None:
    @pointwise(*with_in_place(names))
    def operator(x: Floating) -> Tensor:
        return function(x)


def _promoted(names: str, function: Unary) -> None:
    @pointwise(*with_in_place(names))
    def operator(x: Promoted) -> Tensor:
        return function(x)


def _predicate(name: str, function: Unary) -> None:
    @pointwise(name)
    def operator(x: Tensor) -> Tensor:
        return function(x)


def _of_floats(function: Unary) -> Unary:
    return lambda x: function(x) if x.dtype in FLOATS else x


def _sign(x: Tensor) -> Tensor:
    """PyTorch's sign of NaN is 0."""
    return x if x.dtype == BOOL else t.cast(x > 0, x.dtype) - t.cast(x < 0, x.dtype)


floating("exp", t.exp)
floating("exp2 special_exp2", lambda x: t.power(2, x))
floating("expm1 special_expm1", t.expm1)
floating("log", t.log)
floating("log2", lambda x: t.log(x) / math.log(2))
floating("log10", lambda x: t.log(x) / math.log(10))
floating("log1p special_log1p", t.log1p)
floating("sqrt", t.sqrt)
floating("rsqrt", lambda x: 1 / t.sqrt(x))
floating("reciprocal", lambda x: 1 / x)
floating("sin", t.sin)
floating("cos", t.cos)
floating("tan", arithmetic.tan)
floating("asin arcsin", arithmetic.asin)
floating("acos arccos", arithmetic.acos)
floating("atan arctan", arithmetic.atan)
floating("sinh", arithmetic.sinh)
floating("cosh", arithmetic.cosh)
floating("tanh", t.tanh)
floating("asinh arcsinh", arithmetic.asinh)
floating("acosh arccosh", arithmetic.acosh)
floating("atanh arctanh", arithmetic.atanh)
floating("sigmoid special_expit", t.sigmoid)
floating("erf special_erf", t.erf)
floating("sinc special_sinc", lambda x: t.where(t.equal(x, 0), 1, t.sin(x * math.pi) / (x * math.pi)))
floating("deg2rad", lambda x: x * (math.pi / 180))
floating("rad2deg", lambda x: x * (180 / math.pi))
floating("angle", lambda x: t.where(t.is_nan(x), x, t.cast(x < 0, x.dtype) * math.pi))
floating("special_entr", lambda x: t.where(x < 0, -math.inf, t.where(t.equal(x, 0), 0, -x * t.log(x))))

_promoted("neg negative", lambda x: -x)
_promoted("abs absolute", abs)
_promoted("square", lambda x: t.cast(x, INT64) if x.dtype == BOOL else x * x)
_promoted("sign sgn", _sign)
_promoted("floor", _of_floats(t.floor))
_promoted("ceil", _of_floats(t.ceil))
_promoted("trunc fix", _of_floats(t.trunc))
_promoted("frac", lambda x: x - t.trunc(x))
_promoted("bitwise_not", lambda x: ~x)
_promoted("logical_not", lambda x: ~t.cast(x, BOOL))

_predicate("isnan", t.is_nan)
_predicate("isinf", arithmetic.is_inf)
_predicate("isfinite", arithmetic.is_finite)
_predicate("isposinf", lambda x: arithmetic.is_inf(x) & (x > 0))
_predicate("isneginf", lambda x: arithmetic.is_inf(x) & (x < 0))
_predicate("isreal", lambda x: t.full(x.shape, True, BOOL))
_predicate("signbit", arithmetic.sign_bit)


@pointwise("round", "round_", "special_round")
def round_(x: Promoted, decimals: int = 0) -> Tensor:
    if x.dtype not in FLOATS or not decimals:
        return _of_floats(t.round_even)(x)
    scale = 10.0 ** abs(decimals)
    return t.round_even(x * scale) / scale if decimals > 0 else t.round_even(x / scale) * scale


@pointwise("logit", "logit_", "special_logit")
def logit(x: Floating, eps: float | None = None) -> Tensor:
    x = x if eps is None or eps < 0 else t.where(x < eps, eps, t.minimum(x, 1 - eps))
    return t.log(x / (1 - x))


@pointwise("nextafter", "nextafter_")
def nextafter(x: Tensor, other: Tensor) -> Tensor:
    integers = np.dtype(f"int{8 * x.dtype.itemsize}")
    bits = t.bitcast(x, integers)
    stepped = t.bitcast(t.where((x < other) ^ (x < 0), bits + 1, bits - 1), x.dtype)
    least = arithmetic.copy_sign(t.bitcast(t.constant(1, integers), x.dtype), other)
    moved = t.where(t.equal(x, other), other, t.where(t.equal(x, 0), least, stepped))
    return t.where(t.is_nan(x) | t.is_nan(other), math.nan, moved)


@pointwise("fake_quantize_per_tensor_affine")
def fake_quantize(
    x: Tensor, scale: Tensor | Scalar, zero_point: Tensor | Scalar, quant_min: int, quant_max: int
) -> Tensor:
    step, zero = convert(scale, FLOAT32), convert(zero_point, FLOAT32)
    levels = t.clamp(t.round_even(t.cast(x, FLOAT32) * (1 / step)) + zero, quant_min, quant_max)
    return t.cast((levels - zero) * step, x.dtype)


@aten("fake_quantize_per_channel_affine", layout=layouts.like_first)
def fake_quantize_channels(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    shape = [size if other == x.axis(axis) else 1 for other, size in enumerate(x.shape)]
    return fake_quantize(x, t.reshape(scale, shape), t.reshape(zero_point, shape), quant_min, quant_max)
