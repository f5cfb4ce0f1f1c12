"""The steps that the elementary functions share: clamps, polynomials, and work on a float's bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fuseline.codegen.registers import Operand, Register
from fuseline.ir.types import FLOAT32, FLOAT64, INT32, INT64


def fraction_bits(x: Register) -> int:
    return int(np.finfo(x.dtype).nmant)


def exponent_bias(x: Register) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def to_bits(x: Register) -> Register:
    return x.code.bitcast(x, INT32 if x.dtype == FLOAT32 else INT64)


def from_bits(bits: Register) -> Register:
    return bits.code.bitcast(bits, FLOAT32 if bits.dtype.itemsize == 4 else FLOAT64)


def magnitude(x: Register) -> Register:
    return x.code.intrinsic("fabs", x)


def with_sign(size: Operand, sign: Register) -> Register:
    return sign.code.intrinsic("copysign", size, sign)


def at_least(x: Register, limit: Operand) -> Register:
    """One instruction on x86. A NaN in `x` stays."""
    return x.code.select(x < limit, limit, x)


def at_most(x: Register, limit: Operand) -> Register:
    """One instruction on x86. A NaN in `x` stays."""
    return x.code.select(x > limit, limit, x)


def clamp(x: Register, low: float, high: float) -> Register:
    return at_most(at_least(x, low), high)


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Horner's rule. The lowest power comes first."""
    total = x.code.constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = x.code.fma(total, x, coefficient)
    return total


def patched(usual: Register, is_rare: Register, rare: Callable[[], Register]) -> Register:
    """`rare()` in the lanes where `is_rare`, and `usual` in the rest. It is computed only if a lane needs it."""
    code, result = usual.code, usual.code.variable(usual)
    with code.when(code.any(is_rare), likelihood=0.1):
        result.set(code.select(is_rare, rare(), usual))
    return result.get()


def nearest_integer(x: Register, scale: float, offset: int = 0) -> tuple[Register, Register]:
    """The integer n nearest to `x * scale`, as a float, and bits whose low end holds `n + offset`.

    Adding a number whose last place is 1 does the rounding, and leaves the integer in the significand.
    """
    shifter = 1.5 * 2.0 ** fraction_bits(x) + offset
    shifted = x.code.fma(x, scale, shifter)
    return shifted - shifter, to_bits(shifted)


def from_exponent(biased: Register) -> Register:
    """The power of two whose exponent field is the low end of `biased`."""
    return from_bits(biased << (23 if biased.dtype.itemsize == 4 else 52))


def split(x: Register) -> tuple[Register, Register]:
    """A float64's leading 26 bits and the other 27. The product of either with 26 bits is exact."""
    high = from_bits(to_bits(x) & -(1 << 27))
    return high, x - high
