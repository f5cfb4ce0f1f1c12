"""Elementwise arithmetic, comparison and logic."""

from __future__ import annotations

import math
from collections.abc import Callable

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.types import BOOL, FLOAT64, FLOATS, INT64
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Compared, Floating, Promoted, Scalar
from fuseline.ops.aten.define import aten, pointwise
from fuseline.ops.aten.dtypes import convert, dtype_of, float_limits, floating, result_type, widened
from fuseline.ops.composites import arithmetic
from fuseline.ops.composites.arithmetic import checked_divisor
from fuseline.trace import Tensor

Binary = Callable[[Tensor, Tensor], Tensor]

_WIDEST_SHIFT = 2100  # Takes any float64 to zero or to infinity.


def with_in_place(names: str) -> list[str]:
    """Each of these names, and its in-place form."""
    written = [f"__i{name[2:]}" if name[0] == "_" else f"{name}_" for name in names.split() if "special" not in name]
    return names.split() + written


def scaled(x: Tensor, factor: Scalar) -> Tensor:
    return x if factor == 1 else mul(x, convert(factor, x.dtype))


@pointwise("add", "add_")
def add(x: Promoted, other: Promoted, alpha: Scalar = 1) -> Tensor:
    return x | scaled(other, alpha) if x.dtype == BOOL else x + scaled(other, alpha)


@pointwise("sub", "sub_", "subtract", "subtract_")
def sub(x: Promoted, other: Promoted, alpha: Scalar = 1) -> Tensor:
    return x - scaled(other, alpha)


@aten("rsub", layout=layouts.led_by_second)
def rsub(x: Promoted, other: Promoted, alpha: Scalar = 1) -> Tensor:
    return other - scaled(x, alpha)


@pointwise("mul", "mul_", "multiply", "multiply_")
def mul(x: Promoted, other: Promoted) -> Tensor:
    return x & other if x.dtype == BOOL else x * other


@pointwise(*with_in_place("div divide true_divide"))
def div(x: Floating, other: Floating, rounding_mode: None = None) -> Tensor:
    return x / other


@pointwise(*with_in_place("div divide"))
def div_rounding(x: Promoted, other: Promoted, rounding_mode: str) -> Tensor:
    if rounding_mode not in ("floor", "trunc"):
        raise OperandError(f"rounding_mode must be None, 'trunc' or 'floor', not '{rounding_mode}'")
    if rounding_mode == "floor":
        return arithmetic.floor_divide(x, checked_divisor(x, other))
    return t.trunc(x / other) if x.dtype in FLOATS else x / checked_divisor(x, other)


def power(x: Tensor, exponent: Tensor) -> Tensor:
    """Small whole and half exponents become products and roots, as they do in PyTorch."""
    known = None if exponent.array is None or exponent.rank else float(exponent.array)
    if known in (1, 2, 3, 4):
        return x if known == 1 else x * x if known == 2 else x * x * x if known == 3 else (x * x) * (x * x)
    if x.dtype in FLOATS and known in (0.5, -0.5, -1, -2):
        return t.sqrt(x) if known == 0.5 else 1 / power(x, -exponent)
    return t.power(x, exponent)


@aten("pow")
def power_of_number(x: Scalar, exponent: Tensor) -> Tensor:
    """Unlike other pointwise results, this one is contiguous whatever its operand."""
    dtype = result_type(x, exponent)
    return t.cast(pow_(convert(x, widened(dtype)), convert(exponent, widened(dtype))), dtype)


@pointwise("pow", "pow_")
def power_by_number(x: Tensor, exponent: Scalar) -> Tensor:
    """A number's oddness counts. A tensor of exponents is rounded to the result's dtype first, as in PyTorch."""
    dtype = result_type(x, exponent)
    base, exact = convert(x, widened(dtype)), convert(exponent, FLOAT64 if dtype_of(exponent) in FLOATS else INT64)
    is_rounded = dtype in FLOATS and not arithmetic.is_exact_in(exact, base.dtype)
    if is_rounded and (exact.array is None or exact.array.item() % 2 == 1):
        return t.cast(arithmetic.power(base, exact), dtype)
    return t.cast(pow_(base, convert(exponent, base.dtype)), dtype)


@pointwise("pow", "pow_")
def pow_(x: Promoted, exponent: Promoted) -> Tensor:
    return x | ~exponent if x.dtype == BOOL else power(x, exponent)


def _promoted(names: str, function: Binary) -> None:
    @pointwise(*with_in_place(names))
    def operator(x: Promoted, other: Promoted) -> Tensor:
        return function(x, other)


def _floating(names: str, function: Binary) -> None:
    @pointwise(*with_in_place(names))
    def operator(x: Floating, other: Floating) -> Tensor:
        return function(x, other)


def _compared(names: str, function: Binary) -> None:
    @pointwise(*with_in_place(names))
    def operator(x: Compared, other: Compared) -> Tensor:
        return function(x, other)


def _ignoring_nan(function: Binary) -> Binary:
    return lambda a, b: t.where(t.is_nan(a), b, t.where(t.is_nan(b), a, function(a, b)))


def _logical(function: Binary) -> Binary:
    return lambda a, b: function(t.cast(a, BOOL), t.cast(b, BOOL))


def _times_logarithm(logarithm: Callable[[Tensor], Tensor]) -> Binary:
    return lambda a, b: t.where(t.equal(a, 0) & ~t.is_nan(b), 0, a * logarithm(b))


_promoted("floor_divide", lambda a, b: arithmetic.floor_divide(a, checked_divisor(a, b)))
_promoted("remainder", lambda a, b: arithmetic.remainder(a, checked_divisor(a, b)))
_promoted("fmod", lambda a, b: t.fmod(a, checked_divisor(a, b)))
_compared("maximum", t.maximum)
_compared("minimum", t.minimum)
_compared("fmax", _ignoring_nan(t.maximum))
_compared("fmin", _ignoring_nan(t.minimum))
_floating("atan2 arctan2", t.atan2)
_floating("hypot", arithmetic.hypot)
_floating("copysign", arithmetic.copy_sign)
_floating("logaddexp", arithmetic.log_add_exp)
_floating("logaddexp2", lambda a, b: arithmetic.log_add_exp(a * math.log(2), b * math.log(2)) / math.log(2))
_floating("xlogy special_xlogy", _times_logarithm(t.log))
_floating("special_xlog1py", _times_logarithm(t.log1p))

_compared("eq", t.equal)
_compared("ne not_equal", lambda a, b: ~t.equal(a, b))
_compared("lt less", lambda a, b: a < b)
_compared("le less_equal", lambda a, b: a <= b)
_compared("gt greater", lambda a, b: a > b)
_compared("ge greater_equal", lambda a, b: a >= b)

_compared("bitwise_and __and__", lambda a, b: a & b)
_compared("bitwise_or __or__", lambda a, b: a | b)
_compared("bitwise_xor __xor__", lambda a, b: a ^ b)
_compared("bitwise_left_shift __lshift__", lambda a, b: a << b)
_compared("bitwise_right_shift __rshift__", lambda a, b: a >> b)
_compared("logical_and", _logical(lambda a, b: a & b))
_compared("logical_or", _logical(lambda a, b: a | b))
_compared("logical_xor", _logical(lambda a, b: a ^ b))


def _of_two_tensors(name: str, function: Binary) -> None:
    """For `max` and `min`, whose second argument is an axis if it is a number."""

    @pointwise(name)
    def operator(x: Tensor, other: Tensor) -> Tensor:
        dtype = result_type(x, other)
        return function(t.cast(x, dtype), t.cast(other, dtype))


_of_two_tensors("max", t.maximum)
_of_two_tensors("min", t.minimum)


@aten("ldexp", "ldexp_", layout=layouts.times_power)
def ldexp(x: Tensor, other: Tensor) -> Tensor:
    dtype = floating(result_type(x, other))
    if other.dtype in FLOATS:
        return t.cast(t.cast(x, widened(dtype)) * t.power(2, t.cast(other, widened(dtype))), dtype)
    # The power may overflow where the result does not, so it is applied in three parts.
    whole = t.clamp(t.cast(other, INT64), -_WIDEST_SHIFT, _WIDEST_SHIFT)
    third, rest = (t.power(2, t.cast(part, FLOAT64)) for part in (whole / 3, whole - whole / 3 * 2))
    return t.cast(t.cast(x, FLOAT64) * third * third * rest, dtype)


@pointwise("_add_relu", "_add_relu_")
def add_relu(x: Promoted, other: Promoted, alpha: Scalar = 1) -> Tensor:
    return t.maximum(add(x, other, alpha), 0)


@pointwise("float_power", "float_power_")
def float_power(x: Tensor | Scalar, exponent: Tensor | Scalar) -> Tensor:
    return power(convert(x, FLOAT64), convert(exponent, FLOAT64))


@pointwise("heaviside", "heaviside_")
def heaviside(x: Compared, values: Compared) -> Tensor:
    return t.where(t.equal(x, 0), values, t.cast(x > 0, x.dtype))


@pointwise("where")
def where(condition: Tensor, self: Compared, other: Compared) -> Tensor:
    return t.where(t.cast(condition, BOOL), self, other)


@pointwise(*with_in_place("clamp clip"))
def clamp(x: Compared, min: Compared | None = None, max: Compared | None = None) -> Tensor:
    if min is None and max is None:
        raise OperandError("clamp needs a lower or an upper limit")
    return t.clamp(x, min, max)


@pointwise("clamp_min", "clamp_min_")
def clamp_min(x: Compared, min: Compared) -> Tensor:
    return t.maximum(x, min)


@pointwise("clamp_max", "clamp_max_")
def clamp_max(x: Compared, max: Compared) -> Tensor:
    return t.minimum(x, max)


@pointwise("addcmul", "addcmul_")
def addcmul(x: Promoted, tensor1: Promoted, tensor2: Promoted, value: Scalar = 1) -> Tensor:
    return x + scaled(tensor1, value) * tensor2


@pointwise("prims::fma")
def multiply_add(a: Promoted, b: Promoted, c: Promoted) -> Tensor:
    return a * b + c


@pointwise("addcdiv", "addcdiv_")
def addcdiv(x: Floating, tensor1: Floating, tensor2: Floating, value: Scalar = 1) -> Tensor:
    return x + scaled(tensor1, value) / tensor2


@pointwise("lerp", "lerp_")
def lerp(x: Floating, end: Floating, weight: Floating) -> Tensor:
    """Measured from the nearer end, so that a weight of 1 gives `end` exactly."""
    return t.where(abs(weight) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


@pointwise("isclose")
def isclose(x: Floating, other: Floating, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    gap = abs(x - other)
    close = t.equal(x, other) | (arithmetic.is_finite(gap) & (gap <= abs(other) * rtol + atol))
    return close | (t.is_nan(x) & t.is_nan(other)) if equal_nan else close


@pointwise("nan_to_num", "nan_to_num_")
def nan_to_num(x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    if x.dtype not in FLOATS:
        return x
    limits = float_limits(x.dtype)
    y = t.where(t.is_nan(x), nan or 0.0, x)
    y = t.where(t.equal(x, math.inf), float(limits.max) if posinf is None else posinf, y)
    return t.where(t.equal(x, -math.inf), float(limits.min) if neginf is None else neginf, y)
