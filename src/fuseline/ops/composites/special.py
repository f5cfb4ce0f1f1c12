"""The gamma and error functions, defined by series in float64.

Those are the reference, and what is exported. Generated code has polynomials of its own, in `codegen/math/`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from fuseline import trace as t
from fuseline.ir.graph import Value
from fuseline.ir.types import FLOAT64, FLOATS, TensorType
from fuseline.ops.composites import arithmetic
from fuseline.prims.define import expect
from fuseline.trace import Tensor
from fuseline.trace.composite import register

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_SHIFT = 10  # The asymptotic series below reach float64 precision from here on.
_ERFC_TAIL = 3.0  # Where the continued fraction takes over from 1 - erf.


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total = t.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _lgamma(x: Tensor) -> Tensor:
    """Stirling's series, after the recurrence and, for a negative argument, the reflection formula."""
    positive = t.where(x < 0, 1 - x, x)
    small = t.minimum(positive, _SHIFT)
    rising = small
    for step in range(1, _SHIFT):
        rising = rising * (small + step)
    z = t.where(positive < _SHIFT, positive + _SHIFT, positive)
    series = polynomial(1 / (z * z), [b / (2 * n * (2 * n - 1)) for n, b in enumerate(BERNOULLI, 1)]) / z
    y = (z - 0.5) * t.log(z) - z + 0.5 * math.log(2 * math.pi) + series - t.where(positive < _SHIFT, t.log(rising), 0)
    y = t.where(x < 0, t.log(math.pi / abs(t.sin((x - t.round_even(x)) * math.pi))) - y, y)
    return t.where(arithmetic.is_inf(x), math.inf, t.where(t.equal(x, 1) | t.equal(x, 2), 0, y))


def _digamma(x: Tensor) -> Tensor:
    positive = t.where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    y = t.log(z) - 0.5 / z - polynomial(1 / (z * z), [0, *(b / (2 * n) for n, b in enumerate(BERNOULLI, 1))])
    for step in range(_SHIFT):
        y = y - 1 / (positive + step if step else positive)
    fraction = x - t.round_even(x)
    return t.where(x < 0, t.where(t.equal(fraction, 0), math.nan, y - math.pi / arithmetic.tan(fraction * math.pi)), y)


def _scaled_erfc_tail(x: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)` by Laplace's continued fraction."""
    denominator = x
    for depth in range(32, 0, -1):
        denominator = x + depth / 2 / denominator
    return 1 / (denominator * math.sqrt(math.pi))


def _erfc(x: Tensor) -> Tensor:
    return t.where(x > _ERFC_TAIL, t.exp(-x * x) * _scaled_erfc_tail(x), 1 - t.erf(x))


def _erfcx(x: Tensor) -> Tensor:
    return t.where(x > _ERFC_TAIL, _scaled_erfc_tail(x), t.exp(x * x) * (1 - t.erf(x)))


def _log_ndtr(x: Tensor) -> Tensor:
    u = x * math.sqrt(0.5)
    return t.where(x < -1, t.log(_erfcx(-u) * 0.5) - u * u, t.log1p(_erfc(u) * -0.5))


def _inverse_erf(y: Tensor, complement: Tensor) -> Tensor:
    """The inverse of a `y` that is not negative, given `1 - y` too. Halley's method refines Winitzki's estimate."""
    logarithm = t.where(y < 0.5, t.log1p(-y * y), t.log(complement * (1 + y)))
    middle = 2 / (math.pi * 0.147) + logarithm * 0.5
    x = t.sqrt(t.maximum(t.sqrt(middle * middle - logarithm / 0.147) - middle, 0))
    for _ in range(3):
        excess = t.where(y < 0.5, t.erf(x) - y, complement - _erfc(x))
        step = excess * t.exp(x * x) * (math.sqrt(math.pi) / 2)
        x = x - step / (1 + x * step)
    return t.where(t.equal(complement, 0), math.inf, x)


def _ndtri(p: Tensor) -> Tensor:
    return arithmetic.copy_sign(_inverse_erf(abs(2 * p - 1), 2 * t.minimum(p, 1 - p)) * math.sqrt(2), p - 0.5)


_DEFINITIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "lgamma": _lgamma,
    "digamma": _digamma,
    "erfc": _erfc,
    "erfcx": _erfcx,
    "ndtr": lambda x: _erfc(x * -math.sqrt(0.5)) * 0.5,
    "log_ndtr": _log_ndtr,
    "ndtri": _ndtri,
    "erfinv": lambda x: arithmetic.copy_sign(_inverse_erf(abs(x), 1 - abs(x)), x),
}


def _definition(x: Tensor, *, function: str) -> Tensor:
    _result_type(x.value, function=function)  # A node from IR text comes unchecked.
    return t.cast(_DEFINITIONS[function](t.cast(x, FLOAT64)), x.dtype)


def _result_type(x: Value, *, function: str) -> TensorType:
    expect(function in _DEFINITIONS and x.dtype in FLOATS, f"there is no special function '{function}' of {x.dtype}")
    return TensorType(x.dtype, x.shape)


register(_definition, "special", lambda node: [_result_type(*node.inputs, **node.attrs)])


def special(function: str, x: Tensor) -> Tensor:
    return t.emit("special", x, function=function)
