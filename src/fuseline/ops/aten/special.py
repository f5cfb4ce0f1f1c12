"""The gamma, error and Bessel functions."""

from __future__ import annotations

import math
from functools import partial

from fuseline import trace as t
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOAT64, DType
from fuseline.ops.aten.arguments import Floating, Ignored, Strided
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.factories import sample_window
from fuseline.ops.aten.unary import floating
from fuseline.ops.composites.special import polynomial, special
from fuseline.trace import Tensor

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


def _bessel_i0(x: Tensor) -> Tensor:
    """The power series, and for large arguments the asymptotic one."""
    near = polynomial(x * x * 0.25, [1 / math.factorial(k) ** 2 for k in range(40)])
    terms = [math.prod((2 * j + 1) ** 2 / (8 * (j + 1)) for j in range(k)) for k in range(16)]
    far = t.exp(abs(x)) / t.sqrt(abs(x) * (2 * math.pi)) * polynomial(1 / abs(x), terms)
    return t.where(abs(x) < 20, near, far)


floating("i0 special_i0 special_modified_bessel_i0", lambda x: t.cast(_bessel_i0(t.cast(x, FLOAT64)), x.dtype))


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
        return _bessel_i0(t.sqrt(place * (1 - place)) * (2 * beta)) / _bessel_i0(t.constant(beta, FLOAT64))

    return sample_window(height, window_length, periodic, dtype)
