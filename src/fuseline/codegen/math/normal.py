"""The tails of the normal distribution, and their inverses: erfc, erfcx, ndtr, log_ndtr, erfinv and ndtri.

A tail is exp(-a^2) erfcx(a). The square is never rounded, since the exponential would magnify that error a^2 times.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuseline.codegen.math import coefficients
from fuseline.codegen.math import special_coefficients as tables
from fuseline.codegen.math.exponential import LIMITS, LN2_PARTS
from fuseline.codegen.math.floats import (
    at_most,
    exponent_bias,
    fraction_bits,
    from_bits,
    from_exponent,
    magnitude,
    nearest_integer,
    patched,
    polynomial,
    to_bits,
    with_sign,
)
from fuseline.codegen.math.logarithm import log, log_of_normal
from fuseline.codegen.registers import Register

_HEADROOM = 64  # A power of two is made this many binades nearer to 1, where it neither overflows nor vanishes.


def _scaled_tail(a: Register, width: float) -> tuple[Register, Register]:
    """p and d for which erfcx(a / width) / 2 = (1 + p) / (4 d). `a` is not negative."""
    bounded = at_most(a, 2.0**60)
    excess = polynomial(a.code.fma(bounded / (bounded + 2 * width), 2, -1), tables.ERFCX[a.dtype])
    return excess, a + 0.5 if width == 1 else a.code.fma(a, 1 / width, 0.5)


def _exp_of_square(a: Register, factor: float) -> tuple[Register, Register]:
    """e and p for which exp(factor a^2) = (1 + e) p, but for `_HEADROOM`. |factor| is a power of two."""
    code, (high, low) = a.code, LN2_PARTS[a.dtype]
    a = at_most(a, math.sqrt(-LIMITS[a.dtype].vanishes / abs(factor)))
    scaled = a if factor == 1 else -a if factor == -1 else a * factor
    offset = exponent_bias(a) + (_HEADROOM if factor < 0 else -_HEADROOM)
    n, bits = nearest_integer(a * a, factor / math.log(2), offset)
    if code.target.level == "baseline":  # There may be no FMA, but the square of half of the digits is exact.
        head = from_bits(to_bits(a) & -(1 << (fraction_bits(a) // 2 + 1)))
        r = (head * head * factor - n * high) + code.fma((a - head) * factor, a + head, n * -low)
    else:
        r = code.fma(n, -low, code.intrinsic("fma", scaled, a, n * -high))
    return code.fma(r * r, polynomial(r, coefficients.EXPM1[a.dtype]), r), from_exponent(bits)


def _tail(x: Register, variance: float, total: float) -> Register:
    """The mass beyond |x| of a normal distribution whose whole mass is `total`."""
    a = magnitude(x)
    excess, divisor = _scaled_tail(a, math.sqrt(2 * variance))
    growth, power = _exp_of_square(a, -0.5 / variance)
    product = x.code.fma(growth, excess, growth) + excess
    return x.code.fma(product, power, power) / divisor * (total * 2.0 ** (-_HEADROOM - 2))


def erfc(x: Register) -> Register:
    tail = _tail(x, 0.5, 2)
    return x.code.select(x < 0, 2 - tail, tail)


def ndtr(x: Register) -> Register:
    tail = _tail(x, 1, 1)
    return x.code.select(x > 0, 1 - tail, tail)


def erfcx(x: Register) -> Register:
    excess, divisor = _scaled_tail(magnitude(x), 1)
    right = x.code.fma(excess, 0.5, 0.5) / divisor

    def left() -> Register:
        growth, power = _exp_of_square(magnitude(x), 1)
        return x.code.fma(growth, power, power) * 2.0 ** (_HEADROOM + 1) - right

    return patched(right, x < 0, left)


def log_ndtr(x: Register) -> Register:
    code, tail = x.code, _tail(x, 1, 1)
    excess, divisor = _scaled_tail(magnitude(x), math.sqrt(2))
    term = code.select(x < 0, excess, -tail)
    rounded = term + 1
    lost = (term - (rounded - 1)) / rounded  # It is put back, as in log1p.
    logarithm = log(code.select(x < 0, rounded * 0.25 / divisor, rounded), lost)
    return code.select(x < 0, code.fma(x * -0.5, x, logarithm), logarithm)


def _inverse(y: Register, gap: Register, scale: float, central: Sequence[float]) -> Register:
    """`scale` erfinv(y), given `gap` = 1 - y^2 too, and the polynomial for all but the tails."""
    code = y.code

    def tail() -> Register:
        w = -log(gap)
        root = code.intrinsic("sqrt", w * round(scale * scale))
        place = scale**0.5 / code.intrinsic("sqrt", root) - 0.4375
        size = code.fma(root, polynomial(place, tables.ERFINV_TAIL[y.dtype]), root)
        return with_sign(code.select(w < math.inf, size, w), y)

    return patched(y * polynomial(-2 - log_of_normal(gap), central), ~(gap > math.exp(-5)), tail)


def erfinv(x: Register) -> Register:
    return _inverse(x, (1 - x) * (1 + x), 1, tables.ERFINV[x.dtype])


def ndtri(p: Register) -> Register:
    return _inverse(p.code.fma(p, 2, -1), p * 4 * (1 - p), math.sqrt(2), tables.NDTRI[p.dtype])
