"""exp and its relatives. Each writes x as n ln(2) + r, with |r| <= ln(2) / 2, so that exp(x) = 2^n exp(r)."""

from __future__ import annotations

import math
from typing import NamedTuple

from fuseline.codegen.math import coefficients
from fuseline.codegen.math.floats import (
    at_least,
    at_most,
    clamp,
    exponent_bias,
    fraction_bits,
    from_exponent,
    magnitude,
    nearest_integer,
    polynomial,
    with_sign,
)
from fuseline.codegen.registers import Register
from fuseline.ir.types import FLOAT32, FLOAT64

# The first part is short enough that its product with any exponent is exact, even without FMA.
LN2_PARTS = {
    FLOAT32: (0.693145751953125, 1.4286068203094173e-06),
    FLOAT64: (0.6931471803691238, 1.9082149292705877e-10),
}


class _Limits(NamedTuple):
    vanishes: float  # Below it, exp rounds to zero.
    negligible: float  # Below it, 1 + exp rounds to 1.
    overflows: float


LIMITS = {FLOAT32: _Limits(-105, -20, 89), FLOAT64: _Limits(-746, -40, 710)}


def _reduce(x: Register, offset: int, sign: int = 1) -> tuple[Register, Register]:
    """Write `sign * x` as n ln(2) + sign * r. Give r, and bits whose low end holds `n + offset`."""
    n, bits = nearest_integer(x, sign / math.log(2), offset)
    for part in LN2_PARTS[x.dtype]:
        x = x.code.fma(n, -sign * part, x)
    return x, bits


def exp(x: Register, correction: Register | None = None) -> Register:
    """`correction` is a part of the argument too small to have been added to `x`."""
    limits = LIMITS[x.dtype]
    r, bits = _reduce(clamp(x, limits.vanishes, limits.overflows), 2 * exponent_bias(x))
    return _scaled(r if correction is None else r + correction, bits)


def exp2(x: Register) -> Register:
    limits = LIMITS[x.dtype]
    x = clamp(x, limits.vanishes / math.log(2), limits.overflows / math.log(2))
    n, bits = nearest_integer(x, 1, 2 * exponent_bias(x))
    return _scaled((x - n) * math.log(2), bits)


def _scaled(r: Register, bits: Register) -> Register:
    """2^n exp(r), where `bits` ends in n and twice the bias. 2^n may be out of range, but its two halves are not."""
    half = bits >> 1
    return polynomial(r, coefficients.EXP[r.dtype]) * from_exponent(half) * from_exponent(bits - half)


def exp_of_negative(x: Register) -> Register:
    """exp of what is at most zero, or NaN. A result below the normal range may be flushed to zero."""
    bias = exponent_bias(x)
    r, bits = _reduce(at_least(x, -bias * math.log(2)), bias)  # The limit's exponent field is 0, which reads as 0.0.
    return polynomial(r, coefficients.EXP[x.dtype]) * from_exponent(bits)


def expm1(x: Register) -> Register:
    code, limits = x.code, LIMITS[x.dtype]
    r, bits = _reduce(clamp(x, limits.negligible, limits.overflows), exponent_bias(x) - 1)
    small = code.fma(r * r, polynomial(r, coefficients.EXPM1[x.dtype]), r)
    half_scale = from_exponent(bits)  # 2^n itself may overflow where the result does not.
    half = code.fma(half_scale, small, half_scale - 0.5)
    return code.select(magnitude(x) < 2.0 ** -(fraction_bits(x) + 1), x, half + half)


def sigmoid(x: Register) -> Register:
    """c / (c + c exp(-x)), where the small c keeps the exponential finite for as long as the result is not zero."""
    limits, shrink = LIMITS[x.dtype], 64
    r, bits = _reduce(clamp(x, limits.vanishes, -limits.negligible), exponent_bias(x) - shrink, sign=-1)
    reflected = [value * (-1) ** power for power, value in enumerate(coefficients.EXP[x.dtype])]
    return 2.0**-shrink / x.code.fma(polynomial(r, reflected), from_exponent(bits), 2.0**-shrink)


def tanh(x: Register) -> Register:
    """expm1(2x) / (expm1(2x) + 2), with expm1(2r) = r / d for d = (r coth(r) - r) / 2, so that one division serves."""
    code = x.code
    a = at_most(magnitude(x), -LIMITS[x.dtype].negligible / 2)
    n, bits = nearest_integer(a, 2 / math.log(2), exponent_bias(x))
    r = code.fma(n, -math.log(2) / 2, a)  # One part of ln(2) is enough: where n is large, tanh is flat.
    square, scale = r * r, from_exponent(bits)
    half, *even = coefficients.COTH[x.dtype]
    d = code.fma(square, polynomial(square, even), code.fma(r, -half, half))
    numerator = code.fma(r, scale, (scale - 1) * d)
    return with_sign(numerator / code.fma(d, 2, numerator), x)
