"""The exact remainder of floats, with the dividend's sign: C's fmod."""

from __future__ import annotations

import math

from fuseline.codegen.math.floats import at_least, at_most, from_exponent, magnitude, split, with_sign
from fuseline.codegen.registers import Register
from fuseline.ir.types import FLOAT64, UINT64

_SHORT_QUOTIENT = 2.0**25
_SPARE_BITS = 11  # Of a uint64 that holds a significand.


def remainder(x: Register, y: Register) -> Register:
    code = x.code
    a, b = (code.convert(magnitude(operand), FLOAT64) for operand in (x, y))
    defined = (a < math.inf) & (b > 0)
    quotient = code.intrinsic("trunc", a / b)
    high, low = split(b)
    rest = a - quotient * high - quotient * low  # Every step is exact while the quotient is short.
    result = code.variable(code.select(a < b, a, code.select(rest < 0, rest + b, rest)))
    long = defined & (quotient >= _SHORT_QUOTIENT)
    with code.when(code.any(long), likelihood=0.01):
        exact = _long_division(code.select(long, a, 1), code.select(long, b, 1))
        result.set(code.select(long, exact, result.get()))
    return code.select(defined, with_sign(code.convert(result.get(), x.dtype), x), math.nan)


def _long_division(a: Register, b: Register) -> Register:
    """The remainder for finite a >= b > 0, found in their integer significands, a few bits at a time."""
    code = a.code
    (dividend, a_exponent), (divisor, b_exponent) = _unpack(a), _unpack(b)
    rest, gap = code.variable(dividend % divisor), code.variable(a_exponent - b_exponent)
    with code.forever():
        left = gap.get()
        code.leave_if(~code.any(left > 0))
        step = at_most(left, _SPARE_BITS)
        rest.set((rest.get() << step) % divisor)
        gap.set(left - step)
    return code.convert(rest.get(), FLOAT64) * 2.0**-52 * from_exponent(b_exponent)


def _unpack(x: Register) -> tuple[Register, Register]:
    """A positive float64's integer significand and biased exponent."""
    bits = x.code.bitcast(x, UINT64)
    exponent = at_least(bits >> 52, 1)
    return bits - ((exponent - 1) << 52), exponent
