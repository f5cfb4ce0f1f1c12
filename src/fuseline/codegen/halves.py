"""float16 and bfloat16, converted with integer arithmetic where LLVM would otherwise call a runtime library."""

from __future__ import annotations

from fuseline.codegen.registers import Register
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, UINT16, UINT32, DType

HALVES = frozenset((FLOAT16, BFLOAT16))
_BIAS_GAP = (127 - 15) << 23


def register_dtype(dtype: DType) -> DType:
    return FLOAT32 if dtype in HALVES else dtype


def _half_type(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def widen(bits: Register, dtype: DType) -> Register:
    """The float32 that the 16 `bits` of a `dtype` stand for."""
    code, lanes = bits.code, bits.lanes
    if dtype == FLOAT16 and code.target.converts_half:
        half = code.pure(f"bitcast {bits} to {_half_type(lanes)}", FLOAT16, lanes, bits)
        wide = code.constant(0, FLOAT32, lanes).type
        return code.pure(f"fpext {_half_type(lanes)} {half.text} to {wide}", FLOAT32, lanes, half)
    word = code.convert(bits, UINT32)
    if dtype == BFLOAT16:
        return code.bitcast(word << 16, FLOAT32)
    magnitude = word & 0x7FFF
    normal = (magnitude << 13) + code.select(magnitude >= 0x7C00, 2 * _BIAS_GAP, _BIAS_GAP, UINT32)
    subnormal = code.bitcast(code.convert(magnitude, FLOAT32) * 2.0**-24, UINT32)
    return code.bitcast(code.select(magnitude < 0x400, subnormal, normal) | ((word & 0x8000) << 16), FLOAT32)


def narrow(x: Register, dtype: DType) -> Register:
    """The 16 bits of the `dtype` nearest to a float32, ties to even."""
    code, lanes = x.code, x.lanes
    if dtype == FLOAT16 and code.target.converts_half:
        half = code.pure(f"fptrunc {x} to {_half_type(lanes)}", FLOAT16, lanes, x)
        bits = code.constant(0, UINT16, lanes).type
        return code.pure(f"bitcast {_half_type(lanes)} {half.text} to {bits}", UINT16, lanes, half)
    word = code.bitcast(x, UINT32)
    if dtype == BFLOAT16:
        return code.convert(code.select(x.ne(x), 0x7FC0, _shift_rounding(word, 16)), UINT16)
    size = code.intrinsic("fabs", x)
    # Adding a half moves a subnormal's bits to the bottom of the significand, and the addition rounds them.
    subnormal = code.bitcast(size + 0.5, UINT32) - 0x3F000000
    finite = code.select(size < 2.0**-14, subnormal, _shift_rounding(code.bitcast(size, UINT32) - _BIAS_GAP, 13))
    magnitude = code.select(size < 65536.0, finite, code.select(x.ne(x), 0x7E00, 0x7C00, UINT32))
    return code.convert(magnitude | ((word >> 16) & 0x8000), UINT16)


def _shift_rounding(word: Register, count: int) -> Register:
    return (word + ((1 << (count - 1)) - 1) + ((word >> count) & 1)) >> count
