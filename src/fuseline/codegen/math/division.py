"""Division of integers. No CPU divides vectors of them, but a quotient of floats truncates to the same number.

That holds while the dividend has fewer digits than the float: a quotient that is not whole is at least 1 / b from a
whole number, and rounding moves it by less.
"""

from __future__ import annotations

from fuseline.codegen.math.floats import from_bits, to_bits
from fuseline.codegen.registers import Register
from fuseline.ir.types import FLOAT32, FLOAT64, INT32, INT64, UINT64

_DIGITS = 51
_SHIFTER = 1.5 * 2.0**52  # Added to a whole number of up to `_DIGITS` bits, it leaves that in the significand.
_SHIFTER_BITS = 0x4338 << 48


def quotient(a: Register, b: Register) -> Register:
    """Truncated. `b` is never 0, nor -1."""
    code, size = a.code, a.dtype.itemsize
    is_by_shifts = b.literal is not None and (size < 8 or abs(int(b.literal)).bit_count() == 1)
    if a.lanes == 1 or is_by_shifts:  # LLVM multiplies by a constant's reciprocal, but in vectors only up to 32 bits.
        return a / b
    if size < 4:
        return code.convert(code.convert(code.convert(a, FLOAT32) / code.convert(b, FLOAT32), INT32), a.dtype)
    if size == 4:
        return code.convert(code.convert(a, FLOAT64) / code.convert(b, FLOAT64), a.dtype)
    offset = 2**_DIGITS if a.dtype == INT64 else 0
    is_large = code.bitcast((a + offset) | (b + offset), UINT64) >= 2**_DIGITS + offset
    result = code.variable(code.bitcast(_whole(_exact(a) / _exact(b)), a.dtype))
    with code.when(code.any(is_large), likelihood=0.01):
        result.set(a / b)
    return result.get()


def _exact(x: Register) -> Register:
    """Only AVX-512 converts vectors of int64."""
    signed = x.code.bitcast(x, INT64)
    if x.code.target.level == "avx512":
        return x.code.convert(signed, FLOAT64)
    return from_bits(signed + _SHIFTER_BITS) - _SHIFTER


def _whole(x: Register) -> Register:
    if x.code.target.level == "avx512":
        return x.code.convert(x, INT64)
    return to_bits(x.code.intrinsic("trunc", x) + _SHIFTER) - _SHIFTER_BITS
