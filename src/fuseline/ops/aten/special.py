"""The gamma, error and Bessel functions."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOAT64, DType
from fuseline.ops.aten.arguments import Floating, Ignored, Strided
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.factories import sample_window
from fuseline.ops.aten.unary import floating
from fuseline.ops.composites import arithmetic
from fuseline.ops.composites.special import BERNOULLI, polynomial, special
from fuseline.trace import Tensor

_HIGHEST_DERIVATIVE = 100

floating("lgamma special_gammaln", partial(special, "lgamma"))
floating("digamma special_digamma special_psi", partial(special, "digamma"))
floating("erfc special_erfc", partial(special, "erfc"))
floating("special_erfcx", partial(special, "erfcx"))
floating("special_ndtr", partial(special, "ndtr"))
floating("special_log_ndtr", partial(special, "log_ndtr"))
floating("special_ndtri", partial(special, "ndtri"))
floating("erfinv special_erfinv", partial(special, "erfinv"))


@aten("mvlgamma", "mvlgamma_", "special_multigammaln")
def mvlgamma(x: Floating, p: int) -> Tensor:
    terms = special("lgamma", t.unsqueeze(x, 0) - t.reshape(t.iota(p, x.dtype), [p] + [1] * x.rank) * 0.5)
    return t.reduce(terms, "add", [0]) + p * (p - 1) / 4 * math.log(math.pi)


def _whole_power(x: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return x
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _hurwitz_zeta(s: int, x: Tensor, terms: int) -> Tensor:
    """The sum of `(x + k) ** -s`: some terms one by one, and the rest by Euler and Maclaurin's formula."""
    inverse = 1 / (x + terms)
    series = [b * math.comb(s + 2 * k - 2, 2 * k - 1) / (2 * k) for k, b in enumerate(BERNOULLI, 1)]
    total = _whole_power(inverse, s - 1) * (polynomial(inverse * inverse, [1 / (s - 1), *series]) + inverse * 0.5)
    for k in reversed(range(terms)):
        total = total + _whole_power(1 / (x + k), s)
    return total


@aten("polygamma", "special_polygamma")
def polygamma(n: int, x: Floating) -> Tensor:
    if not 0 <= n <= _HIGHEST_DERIVATIVE:
        error = OperandError if n < 0 else UnsupportedError
        raise error(f"polygamma takes an n from 0 to {_HIGHEST_DERIVATIVE}, not {n}")
    if n == 0:
        return special("digamma", x)
    wide, sign = t.cast(x, FLOAT64), (-1) ** (n + 1)
    total = _hurwitz_zeta(n + 1, t.where(wide < 0, 1 - wide, abs(wide)), 12 if x.dtype == FLOAT64 else 4)
    # The sum over every whole k is a derivative of the cotangent, and each of those is a polynomial in it.
    derivative = np.polynomial.Polynomial([0, math.pi])
    for order in range(1, n + 1):
        derivative = derivative.deriv() * np.polynomial.Polynomial([1, 0, 1]) * (math.pi / order)
    fraction = wide - t.round_even(wide)
    cotangent = t.sin((0.5 - abs(fraction)) * math.pi) / t.sin(fraction * math.pi)
    both_sides = polynomial(cotangent * cotangent, derivative.coef[(n + 1) % 2 :: 2].tolist())
    reflected = both_sides - total if n % 2 else both_sides * cotangent + total
    return t.cast(t.where(wide < 0, reflected, total) * float(sign * math.factorial(n)), x.dtype)


def _bessel_i(order: int, x: Tensor, is_scaled: bool = False) -> Tensor:
    """Of order 0 or 1, in float64: the power series, and for large arguments the asymptotic one."""
    limit, near_terms, far_terms = (20, 36, 22) if x.dtype == FLOAT64 else (10, 19, 12)
    a = abs(t.cast(x, FLOAT64))
    near = polynomial(a * a * 0.25, [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(near_terms)])
    terms = [math.prod(((2 * j + 1) ** 2 - 4 * order) / (8 * (j + 1)) for j in range(k)) for k in range(far_terms)]
    inverse = 1 / a
    far = t.sqrt(inverse * (0.5 / math.pi)) * polynomial(inverse, terms)
    exponent = t.where(a < limit, -a, 0) if is_scaled else t.where(a < limit, 0, a)
    y = t.cast(t.where(a < limit, near * a * 0.5 if order else near, far) * t.exp(exponent), x.dtype)
    return arithmetic.copy_sign(y, x) if order else y


floating("i0 special_i0 special_modified_bessel_i0", partial(_bessel_i, 0))
floating("special_i1 special_modified_bessel_i1", partial(_bessel_i, 1))
floating("special_i0e", partial(_bessel_i, 0, is_scaled=True))
floating("special_i1e", partial(_bessel_i, 1, is_scaled=True))


@aten("kaiser_window")
def kaiser_window(
    window_length: Dim,
    periodic: bool = True,
    beta: float = 12.0,
    *,
    dtype: DType | None = None,
    layout: Strided = None,
    device: Ignored = None,
    pin_memory: Ignored = None,
) -> Tensor:
    def height(place: Tensor) -> Tensor:
        return _bessel_i(0, t.sqrt(place * (1 - place)) * (2 * beta)) / _bessel_i(0, t.constant(beta, FLOAT64))

    return sample_window(height, window_length, periodic, dtype)
