"""erf and GELU.

In float32 both rest on one fact: a Gaussian tail's fourth root is close to a short polynomial. That needs neither an
exponential nor a division, and two squarings shrink the polynomial's error wherever the tail is small.
"""

from __future__ import annotations

import math

from fuseline.codegen.math import coefficients
from fuseline.codegen.math.exponential import exp_of_negative
from fuseline.codegen.math.floats import at_least, at_most, magnitude, polynomial, with_sign
from fuseline.codegen.registers import Register
from fuseline.ir.types import FLOAT32

_TAIL_ENDS = 5.62  # Where the polynomial NORMAL_TAIL_ROOT reaches zero.


def erf(x: Register) -> Register:
    code = x.code
    if x.dtype == FLOAT32:
        a = at_most(magnitude(x), 4.2)
        u = a * polynomial(a, coefficients.ERFC_ROOT[x.dtype])
        for _ in range(2):
            u = code.fma(-u, u, u + u)  # 1 - (1 - u)^2, without the cancellation.
        return with_sign(u, x)
    a = at_most(magnitude(x), 6)
    square = a * a
    near = a * polynomial(square, coefficients.ERF[x.dtype])
    far = code.fma(-exp_of_negative(-square), polynomial((a - 1) / (a + 3), coefficients.ERFC_SCALED[x.dtype]), 1)
    return with_sign(code.select(a < 1, near, far), x)


def gelu(x: Register) -> Register:
    """x Phi(x), with an absolute error under 2e-7 max(1, |x|) in float32. It is max(x, 0) - |x| Phi(-|x|)."""
    if x.dtype != FLOAT32:
        return x * x.code.fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)
    a = at_most(magnitude(x), _TAIL_ENDS)
    root = polynomial(a, coefficients.NORMAL_TAIL_ROOT[x.dtype])
    square = root * root
    return x.code.fma(-a, square * square, at_least(x, 0))
