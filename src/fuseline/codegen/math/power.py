"""pow, as exp(y log|x|). The product can reach 745, so the logarithm needs more precision than the result has."""

from __future__ import annotations

import math

from fuseline.codegen.math import coefficients
from fuseline.codegen.math.exponential import LN2_PARTS, exp, exp2
from fuseline.codegen.math.floats import magnitude, polynomial, split, with_sign
from fuseline.codegen.math.logarithm import decompose, log, with_special_cases
from fuseline.codegen.registers import Register
from fuseline.ir.types import FLOAT32, FLOAT64

_TWO_THIRDS_REST = 2.0**-53 / 3  # What float64 drops of 2/3.


def power(x: Register, y: Register) -> Register:
    if x.literal == 2:
        return exp2(y)
    code, base = x.code, magnitude(x)
    size = _power_float32(base, y) if x.dtype == FLOAT32 else _power_float64(base, y)
    size = code.select(y.eq(0) | base.eq(1) & (y.eq(y) | x.eq(1)), 1, size)
    whole = code.intrinsic("trunc", y).eq(y)
    odd = whole & code.intrinsic("trunc", y * 0.5).ne(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & ~whole
    return code.select(undefined, math.nan, code.select(odd, with_sign(size, x), size))


def _power_float32(base: Register, y: Register) -> Register:
    code = base.code
    product = code.convert(y, FLOAT64) * log(code.convert(base, FLOAT64))
    rounded = code.convert(product, FLOAT32)
    return _exp_of_sum(rounded, code.convert(product - code.convert(rounded, FLOAT64), FLOAT32))


def _power_float64(base: Register, y: Register) -> Register:
    high, low = _long_log(base)
    product, error = _product(with_special_cases(base, high), y)
    return _exp_of_sum(product, base.code.fma(low, y, error))


def _exp_of_sum(high: Register, low: Register) -> Register:
    return exp(high, high.code.select(magnitude(low) < 2.0**-10, low, 0))  # `low` is noise once `high` is out of range.


def _long_log(x: Register) -> tuple[Register, Register]:
    """Two float64 values whose sum is log(x) to about 64 bits: n ln(2) + 2s + 2s^3 / 3 + s^5 tail(s^2)."""
    code, (ln2_high, ln2_low) = x.code, LN2_PARTS[x.dtype]
    n, f = decompose(x)
    divisor, divisor_low = _sum(code.constant(2, x.dtype), f)
    s = f / divisor
    back, back_low = _product(s, divisor)
    s_low = (f - back - back_low - s * divisor_low) / divisor
    square, square_low = _product(s, s)
    cube, cube_low = _product(square, s)
    third, third_low = _product(cube, code.constant(2 / 3, x.dtype))
    third_low += code.fma(square_low, s, cube_low) * (2 / 3) + cube * _TWO_THIRDS_REST
    tail = cube * square * polynomial(square, coefficients.ATANH_TAIL[x.dtype])
    first, first_low = _sum(n * ln2_high, s + s)
    second, second_low = _sum(first, third)
    slope = polynomial(square, (2, 2, 2))  # Of 2 atanh, at s.
    return _sum(second, code.fma(s_low, slope, third_low + first_low + second_low) + n * ln2_low + tail)


def _sum(large: Register, small: Register) -> tuple[Register, Register]:
    """A rounded sum and its error. `large` is zero or the greater in size."""
    total = large + small
    return total, small - (total - large)


def _product(a: Register, b: Register) -> tuple[Register, Register]:
    """A rounded product and its error, by Dekker's method, which needs no FMA."""
    code, product = a.code, a * b
    (a_high, a_low), (b_high, b_low) = split(a), split(b)
    error = code.fma(a_low, b_high, code.fma(a_high, b_low, code.fma(a_high, b_high, -product)))
    return product, code.fma(a_low, b_low, error)
