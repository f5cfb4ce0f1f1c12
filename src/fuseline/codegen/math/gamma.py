"""lgamma and digamma.

Positive arguments fall into three ranges that share one logarithm. In the middle one the function's zeros are factored
out. Negative arguments are reflected, always in float64: the terms cancel around a zero between each two integers.
"""

from __future__ import annotations

import math

import numpy as np

from fuseline.codegen.math import special_coefficients as tables
from fuseline.codegen.math.floats import at_most, magnitude, patched, polynomial
from fuseline.codegen.math.logarithm import log, log_of_normal
from fuseline.codegen.registers import Register
from fuseline.ir.types import FLOAT64

_SMALL, _LARGE = 0.5, 8
_WHOLE = 2.0**60  # Every float from here on is a whole number, and so a pole when negated.
_DIGAMMA_ROOT = 1.4616321449683622, 9.549995429965697e-17  # The nearest float64, and what that leaves.


def _logarithm_argument(x: Register) -> Register:
    """The middle range's polynomials are in log(x / 2)."""
    return x.code.select((x >= _SMALL) & (x < _LARGE), x * 0.5, x)


def _inverse_square(x: Register) -> tuple[Register, Register]:
    """1 / x, and a square of it that is never subnormal, which would be slow."""
    inverse = 1 / x
    bounded = x.code.select(x > 2.0**30, 0, inverse)
    return inverse, bounded * bounded


def _lgamma_unless_small(x: Register, logarithm: Register) -> Register:
    code, (inverse, square) = x.code, _inverse_square(x)
    middle = code.fma((x - 1) * (x - 2), polynomial(logarithm, tables.LGAMMA[x.dtype]), 0)  # Adding 0 makes -0 into 0.
    series = code.fma(inverse, polynomial(square, tables.LGAMMA_LARGE[x.dtype]), (math.log(2 * math.pi) - 1) / 2)
    return code.select(x < _LARGE, middle, code.fma(x - 0.5, logarithm - 1, series))


def _digamma_unless_small(x: Register, logarithm: Register) -> Register:
    code, (inverse, square) = x.code, _inverse_square(x)
    root = float(np.array(_DIGAMMA_ROOT[0], x.dtype))
    distance = (x - root) - (_DIGAMMA_ROOT[0] - root + _DIGAMMA_ROOT[1])
    middle = distance / x * polynomial(logarithm, tables.DIGAMMA[x.dtype])
    series = code.fma(square, polynomial(square, tables.DIGAMMA_LARGE[x.dtype]), inverse * -0.5)
    return code.select(x < _LARGE, middle, logarithm + series)


def _sine_over_pi(r: Register) -> Register:
    """sin(pi r) / pi, for |r| <= 1/2."""
    return r * polynomial(r * r, tables.SIN_PI[FLOAT64])


def _fraction(x: Register) -> Register:
    return x - x.code.intrinsic("roundeven", x)


def lgamma(x: Register) -> Register:
    code, logarithm = x.code, log(_logarithm_argument(x))
    small = code.fma(x, polynomial(x, tables.LGAMMA_SMALL[x.dtype]), -logarithm)

    def reflected() -> Register:
        a = at_most(code.convert(magnitude(x), FLOAT64), _WHOLE)
        mirrored = _lgamma_unless_small(a + 1, log_of_normal(_logarithm_argument(a + 1)))
        return code.convert(-log(_sine_over_pi(magnitude(_fraction(a)))) - mirrored, x.dtype)

    return patched(code.select(x < _SMALL, small, _lgamma_unless_small(x, logarithm)), x < 0, reflected)


def digamma(x: Register) -> Register:
    code, logarithm = x.code, log(_logarithm_argument(x))
    small = polynomial(x, tables.DIGAMMA_SMALL[x.dtype]) - 1 / x

    def reflected() -> Register:
        a = at_most(code.convert(magnitude(x), FLOAT64), _WHOLE)
        mirrored, r = _digamma_unless_small(a + 1, log_of_normal(_logarithm_argument(a + 1))), _fraction(a)
        cotangent = _sine_over_pi(0.5 - magnitude(r)) * math.pi / _sine_over_pi(r)
        return code.convert(code.select(r.eq(0), math.nan, mirrored + cotangent), x.dtype)

    return patched(code.select(x < _SMALL, small, _digamma_unless_small(x, logarithm)), x < 0, reflected)
