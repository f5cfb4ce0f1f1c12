"""Elementwise functions that are a few primitives each. They expand where they are called, and so fuse."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import numpy as np

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.types import BOOL, FLOATS, DType
from fuseline.trace import Operand, Tensor

Rest = ParamSpec("Rest")

_HUGE = 2.0**30  # Beyond it, 1 is lost beside x * x in every float type.


def in_full_precision(
    function: Callable[Concatenate[Tensor, Rest], Tensor],
) -> Callable[Concatenate[Tensor, Rest], Tensor]:
    """Make `function` compute in float32 for a half-precision first operand, and round once."""

    @functools.wraps(function)
    def call(x: Tensor, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Tensor:
        return t.cast(function(t.widen(x), *args, **kwargs), x.dtype)

    return call


def sign_bit(x: Tensor) -> Tensor:
    """True for negative numbers and for minus zero."""
    if x.dtype not in FLOATS:
        return x < 0
    return t.bitcast(x, np.dtype(f"int{8 * x.dtype.itemsize}")) < 0


def copy_sign(magnitude: Tensor, sign: Tensor) -> Tensor:
    return t.where(sign_bit(sign), -abs(magnitude), abs(magnitude))


def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1. NaN stays NaN."""
    if x.dtype == BOOL or x.dtype.kind == "u":
        return t.cast(t.cast(x, BOOL), x.dtype)
    return t.where(x > 0, 1, t.where(x < 0, -1, x))


def is_inf(x: Tensor) -> Tensor:
    return t.equal(abs(x), math.inf) if x.dtype in FLOATS else t.full(x.shape, False, BOOL)


def is_finite(x: Tensor) -> Tensor:
    return abs(x) < math.inf if x.dtype in FLOATS else t.full(x.shape, True, BOOL)


def checked_divisor(dividend: Tensor, divisor: Tensor) -> Tensor:
    """`divisor`, after a check that no element of the quotient divides an integer by zero."""
    stored = divisor.value
    while stored.node is not None and stored.node.kind in ("fsl::broadcast", "fsl::reshape"):
        stored = stored.node.inputs[0]
    elements = Tensor(stored)
    if divisor.dtype in FLOATS or (elements.array is not None and elements.array.all()):
        return divisor
    is_empty = dims.equal(dims.product(t.broadcast_shapes(dividend.shape, divisor.shape)), 0)
    is_nonzero = t.bind_size(t.reduce(t.cast(elements, BOOL), "min"), "valid")
    t.require_if_reached(dims.maximum(is_nonzero, is_empty), "integer division by zero")
    return divisor


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """A float to a power of any dtype. An odd one keeps the sign, though it may round to an even float."""
    rounded = t.cast(exponent, base.dtype)
    result = t.power(base, rounded)
    if is_exact_in(exponent, base.dtype):
        return result
    return t.where(t.equal(abs(t.fmod(exponent, 2)), 1), copy_sign(result, base), result)


def is_exact_in(x: Tensor, dtype: DType) -> bool:
    """Whether a cast to the float type `dtype` is sure to change no element."""
    if x.dtype == dtype or x.dtype.itemsize < dtype.itemsize:
        return True
    with np.errstate(all="ignore"):
        return x.array is not None and np.array_equal(x.array.astype(dtype).astype(x.dtype), x.array)


def _rounded_up(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether the truncated quotient that left this remainder is above the true one."""
    return ~t.equal(rest, 0) & ((rest < 0) ^ (divisor < 0))


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """Python's `%`: the result has the divisor's sign."""
    rest = t.fmod(a, b)
    return t.where(_rounded_up(rest, b), rest + b, rest)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Python's `//`. For floats it is not `floor(a / b)`, whose division may round up to a whole number."""
    if a.dtype not in FLOATS:
        truncated = a / b
        return truncated - t.cast(_rounded_up(a - truncated * b, b), a.dtype)
    rest = t.fmod(a, b)
    quotient = t.round_even((a - rest) / b) - t.cast(_rounded_up(rest, b), a.dtype)
    return t.where(t.equal(b, 0), a / b, t.where(t.equal(quotient, 0), copy_sign(quotient, a / b), quotient))


@in_full_precision
def tan(x: Tensor) -> Tensor:
    return t.sin(x) / t.cos(x)


@in_full_precision
def asin(x: Tensor) -> Tensor:
    return t.atan2(x, t.sqrt((1 - x) * (1 + x)))


@in_full_precision
def acos(x: Tensor) -> Tensor:
    return t.atan2(t.sqrt((1 - x) * (1 + x)), x)


def atan(x: Tensor) -> Tensor:
    return t.atan2(x, 1)


def _half_exp(x: Tensor) -> Tensor:
    """`exp(x) / 2`, which is finite for a little longer than `exp(x)`."""
    root = t.exp(x * 0.5)
    return root * 0.5 * root


@in_full_precision
def sinh(x: Tensor) -> Tensor:
    grown = t.expm1(abs(x))
    return copy_sign(t.where(abs(x) < 20, (grown + grown / (grown + 1)) * 0.5, _half_exp(abs(x))), x)


@in_full_precision
def cosh(x: Tensor) -> Tensor:
    half = _half_exp(abs(x))
    return half + 0.25 / half


@in_full_precision
def asinh(x: Tensor) -> Tensor:
    size = abs(x)
    moderate = t.log1p(size + size * size / (1 + t.sqrt(1 + size * size)))
    return copy_sign(t.where(size < _HUGE, moderate, t.log(size) + math.log(2)), x)


@in_full_precision
def acosh(x: Tensor) -> Tensor:
    moderate = t.log1p(x - 1 + t.sqrt(x - 1) * t.sqrt(x + 1))
    return t.where(x < _HUGE, moderate, t.log(x) + math.log(2))


@in_full_precision
def atanh(x: Tensor) -> Tensor:
    return copy_sign(t.log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    """`sqrt(a * a + b * b)` without overflow in the squares."""
    large, small = t.maximum(abs(a), abs(b)), t.minimum(abs(a), abs(b))
    ratio = t.where(t.equal(large, 0), 0, small / large)
    return t.where(is_inf(a) | is_inf(b), math.inf, large * t.sqrt(1 + ratio * ratio))


def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    gap = t.where(t.equal(a, b), 0, -abs(a - b))  # Equal infinities have no difference.
    return t.maximum(a, b) + t.log1p(t.exp(gap))


@in_full_precision
def softplus(x: Tensor) -> Tensor:
    return t.maximum(x, 0) + t.log1p(t.exp(-abs(x)))


@in_full_precision
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@in_full_precision
def elu(x: Tensor, alpha: Operand = 1.0) -> Tensor:
    return t.where(x > 0, x, t.expm1(x) * alpha)


@in_full_precision
def selu(x: Tensor, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return elu(x, alpha) * gamma


@in_full_precision
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return t.where(x > 0, x, t.expm1(x / alpha) * alpha)


def leaky_relu(x: Tensor, slope: Operand) -> Tensor:
    return t.where(x > 0, x, x * slope)


@in_full_precision
def hard_sigmoid(x: Tensor, alpha: float = 1 / 6, beta: float = 0.5) -> Tensor:
    return t.clamp(x * alpha + beta, 0, 1)


@in_full_precision
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x)


@in_full_precision
def silu(x: Tensor) -> Tensor:
    return x * t.sigmoid(x)


@in_full_precision
def mish(x: Tensor) -> Tensor:
    return x * t.tanh(softplus(x))
