"""lgamma and digamma.

Positive arguments fall into three ranges that share one logarithm. In the middle one the function's zeros are factored
out. Negative arguments are reflected, always in float64: the terms cancel around a zero between each two integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fuseline.codegen.math import special_coefficients as tables
from fuseline.codegen.math.floats import at_most, magnitude, polynomial
from fuseline.codegen.math.logarithm import log
from fuseline.codegen.registers import Register
from fuseline.ir.types import FLOAT32, FLOAT64

_SMALL, _LARGE = 0.5, 8
_DIGAMMA_ROOT = 1.4616321449683622, 9.549995429965697e-17  # The nearest float64, and what that leaves.

Function = Callable[[Register], Register]


def _shared_logarithm(x: Register) -> Register:
    """log(x / 2) in the middle range, and log(x) in the others."""
    return log(x.code.select((x >= _SMALL) & (x < _LARGE), x * 0.5, x))


def _by_range(x: Register, small: Register, middle: Register, large: Register) -> Register:
    return x.code.select(x < _SMALL, small, x.code.select(x < _LARGE, middle, large))


def _inverse_square(x: Register) -> tuple[Register, Register]:
    """1 / x, and a square of it that is never subnormal, which would be slow."""
    inverse = 1 / x
    bounded = x.code.select(x > 2.0**30, 0, at_most(inverse, 1))
    return inverse, bounded * bounded


def _positive_lgamma(x: Register) -> Register:
    code, logarithm, (inverse, square) = x.code, _shared_logarithm(x), _inverse_square(x)
    small = code.fma(x, polynomial(x, tables.LGAMMA_SMALL[x.dtype]), -logarithm)
    middle = code.fma((x - 1) * (x - 2), polynomial(logarithm, tables.LGAMMA[x.dtype]), 0)  # Adding 0 makes -0 into 0.
    series = code.fma(inverse, polynomial(square, tables.LGAMMA_LARGE[x.dtype]), (math.log(2 * math.pi) - 1) / 2)
    return _by_range(x, small, middle, code.fma(x - 0.5, logarithm - 1, series))


def _positive_digamma(x: Register) -> Register:
    code, logarithm, (inverse, square) = x.code, _shared_logarithm(x), _inverse_square(x)
    root = float(np.array(_DIGAMMA_ROOT[0], x.dtype))
    distance = (x - root) - (_DIGAMMA_ROOT[0] - root + _DIGAMMA_ROOT[1])
    small = polynomial(x, tables.DIGAMMA_SMALL[x.dtype]) - inverse
    middle = distance / x * polynomial(logarithm, tables.DIGAMMA[x.dtype])
    series = code.fma(square, polynomial(square, tables.DIGAMMA_LARGE[x.dtype]), inverse * -0.5)
    return _by_range(x, small, middle, logarithm + series)


def _sine_over_pi(r: Register) -> Register:
    """sin(pi r) / pi, for |r| <= 1/2."""
    return r * polynomial(r * r, tables.SIN_PI[FLOAT64])


def _fraction(x: Register) -> Register:
    return x - x.code.intrinsic("roundeven", x)


def _reflected_lgamma(a: Register, positive: Register) -> Register:
    """lgamma(-a), given lgamma(a). The product below would vanish for a tiny `a`, where the function is even."""
    reflected = -log(a * _sine_over_pi(magnitude(_fraction(a)))) - positive
    return a.code.select((a < 2.0**-70) | (a > 2.0**60), a.code.select(a < 1, positive, math.inf), reflected)


def _reflected_digamma(a: Register, positive: Register) -> Register:
    """digamma(-a), given digamma(a)."""
    code, r = a.code, _fraction(a)
    cotangent = _sine_over_pi(0.5 - magnitude(r)) * math.pi / _sine_over_pi(r)
    reflected = code.select(r.eq(0), math.nan, positive + 1 / a + cotangent)
    return code.select(a < 2.0**-70, -positive, reflected)


def _on_both_sides(x: Register, positive: Function, reflect: Callable[[Register, Register], Register]) -> Register:
    code, result = x.code, x.code.variable(x)
    is_mixed = code.any(x < 0)
    if x.dtype == FLOAT32:
        with code.when(~is_mixed):
            result.set(positive(x))
        with code.when(is_mixed, likelihood=0.1):
            a = code.convert(magnitude(x), FLOAT64)
            negative = code.convert(reflect(a, positive(a)), FLOAT32)
            result.set(code.select(x < 0, negative, positive(x)))  # An element never depends on its neighbours.
        return result.get()
    a = code.select(x < 0, -x, x)
    result.set(positive(a))
    with code.when(is_mixed, likelihood=0.1):
        result.set(code.select(x < 0, reflect(a, positive(a)), positive(a)))
    return result.get()


def lgamma(x: Register) -> Register:
    return _on_both_sides(x, _positive_lgamma, _reflected_lgamma)


def digamma(x: Register) -> Register:
    return _on_both_sides(x, _positive_digamma, _reflected_digamma)
