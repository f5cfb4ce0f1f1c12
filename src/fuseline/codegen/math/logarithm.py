"""Logarithms. Each writes x as 2^n (1 + f), and uses log(1 + f) = 2 atanh(s) for s = f / (2 + f)."""

from __future__ import annotations

import math

import numpy as np

from fuseline.codegen.math import coefficients
from fuseline.codegen.math.exponential import LN2_PARTS
from fuseline.codegen.math.floats import fraction_bits, from_bits, polynomial, to_bits
from fuseline.codegen.registers import Register
from fuseline.ir.types import INT32


def decompose(x: Register) -> tuple[Register, Register]:
    """The floats n and f of a positive, finite `x`, with sqrt(1/2) <= 1 + f < sqrt(2)."""
    code, width = x.code, fraction_bits(x)
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    n, f = _decompose_normal(code.select(subnormal, x * 2.0**width, x))
    return code.select(subnormal, n - width, n), f


def _decompose_normal(x: Register) -> tuple[Register, Register]:
    code, width, bits = x.code, fraction_bits(x), to_bits(x)
    n = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(bits.dtype))) >> width
    exponent = code.convert(code.convert(n, INT32), x.dtype)  # Only AVX-512 converts vectors of int64.
    return exponent, from_bits(bits - (n << width)) - 1


def with_special_cases(x: Register, logarithm: Register) -> Register:
    """`logarithm` where `x` is positive and finite, and log(x) elsewhere."""
    code = x.code
    not_positive = code.select(x.eq(0), -math.inf, math.nan, x.dtype)
    return code.select(x > 0, code.select(x < math.inf, logarithm, x), not_positive)


def log(x: Register, correction: Register | None = None) -> Register:
    """`correction` is a small term to add before the result is rounded."""
    return with_special_cases(x, _log_of_parts(*decompose(x), correction))


def log_of_normal(x: Register) -> Register:
    """Right only for what is positive, finite and not subnormal."""
    return _log_of_parts(*_decompose_normal(x), None)


def _log_of_parts(n: Register, f: Register, correction: Register | None) -> Register:
    code, (high, low) = f.code, LN2_PARTS[f.dtype]
    s = f / (f + 2)
    square = s * s
    small = n * low if correction is None else code.fma(n, low, correction)
    # 2s = f - s f, which keeps the rounding of s out of the leading term.
    rest = code.fma(s, code.fma(square, polynomial(square, coefficients.ATANH[f.dtype]), -f), small)
    return code.fma(n, high, f + rest)


def log1p(x: Register) -> Register:
    rounded = x + 1
    return x.code.select(rounded.eq(1), x, log(rounded, (x - (rounded - 1)) / rounded))
