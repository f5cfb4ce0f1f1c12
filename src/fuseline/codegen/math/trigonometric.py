"""sin, cos and atan2."""

from __future__ import annotations

import math

from fuseline.codegen import memory
from fuseline.codegen.builder import Code
from fuseline.codegen.math import coefficients
from fuseline.codegen.math.floats import magnitude, nearest_integer, polynomial, to_bits, with_sign
from fuseline.codegen.registers import Register
from fuseline.ir.types import FLOAT32, FLOAT64, INT32, INT64, UINT16, UINT64

_LARGE = 2.0**20
# pi / 2 in float64 parts. All but the last have 33 bits, so their products with an integer below _LARGE are exact.
_QUARTER_TURN = {
    FLOAT32: (1.5707963267341256, 6.077100506506192e-11),
    FLOAT64: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
}
_TURNS_PER_RADIAN = bytes.fromhex(  # The first 1168 bits of the fraction 1 / (2 pi).
    "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107f9458eaf7aef1586dc91b8e909374b801924bba827464873f87"
    "7ac72c4a69cfba208d7d4baed1213a671c09ad17df904e64758e60d4ce7d272117e2ef7e4a0ec7fe25fff7816603fbcbc462"
    "d6829b47db4d9fb3c9f2c26dd3d18fd9a797fa8b5d49eeb1faf97c5ecf41ce7de294a4ba9afed7ec47e357421580"
)
_WINDOW_BYTES = 24


def sin(x: Register) -> Register:
    return _sine(x, quarter_turns=0)


def cos(x: Register) -> Register:
    return _sine(x, quarter_turns=1)


def _sine(x: Register, quarter_turns: int) -> Register:
    code = x.code
    r, quadrant = _reduce(x)
    quadrant, square = code.convert(quadrant, to_bits(x).dtype) + quarter_turns, r * r
    sine, cosine = r * polynomial(square, coefficients.SIN[x.dtype]), polynomial(square, coefficients.COS[x.dtype])
    value = code.select((quadrant & 1).eq(0), sine, cosine)
    return code.select((quadrant & 2).eq(0), value, -value)


def _reduce(x: Register) -> tuple[Register, Register]:
    """Write x as n pi / 2 + r, with |r| <= pi / 4. Give r, and an integer whose last two bits are those of n."""
    code = x.code
    r = wide = code.convert(x, FLOAT64)
    n, bits = nearest_integer(wide, 2 / math.pi)
    for part in _QUARTER_TURN[x.dtype]:
        r = code.fma(n, -part, r)
    angle, quadrant = code.variable(code.convert(r, x.dtype)), code.variable(code.convert(bits, INT32))
    large = magnitude(x) > _LARGE
    with code.when(code.any(large), likelihood=0.01):
        r, bits = _reduce_large(code.select(large, wide, _LARGE))
        r = code.select(magnitude(x) < math.inf, code.convert(r, x.dtype), math.nan)
        angle.set(code.select(large, r, angle.get()))
        quadrant.set(code.select(large, code.convert(bits, INT32), quadrant.get()))
    return angle.get(), quadrant.get()


def _reduce_large(x: Register) -> tuple[Register, Register]:
    """Payne and Hanek's reduction: multiply x by just the bits of 1 / (2 pi) that reach the product's fraction."""
    code = x.code
    bits = code.bitcast(magnitude(x), UINT64)
    significand, exponent = bits & (1 << 52) - 1 | 1 << 52, code.bitcast(bits >> 52, INT64) - 1075
    first_bit = 8 * (len(_TURNS_PER_RADIAN) - _WINDOW_BYTES) - exponent
    window, shift = memory.offset(_table(code), first_bit >> 3), code.bitcast(first_bit & 7, UINT64)
    carry, high, low = (code.variable(0, UINT64, x.lanes) for _ in range(3))
    with code.loop(0, _WINDOW_BYTES) as place:  # Long multiplication by bytes, which keeps the last 128 bits.
        digit = code.convert(memory.load(memory.offset(window, place), UINT16), UINT64) >> shift & 0xFF
        total = significand * digit + carry.get()
        carry.set(total >> 8)
        low.set(low.get() >> 8 | high.get() << 56)
        high.set(high.get() >> 8 | total << 56)
    quadrant = high.get() + (1 << 61) >> 62
    leading = code.convert(code.bitcast(high.get() << 2 | low.get() >> 62, INT64), FLOAT64)
    r = code.fma(code.convert(low.get() << 2, FLOAT64), 2.0**-64, leading) * (2.0**-64 * math.pi / 2)
    return code.select(x < 0, -r, r), code.select(x < 0, -quadrant, quadrant)


def _table(code: Code) -> Register:
    """The bits of 1 / (2 pi), least significant first. Zeros follow, for the windows that start above the point."""
    data = _TURNS_PER_RADIAN[::-1] + bytes(8)
    elements = ", ".join(f"i8 {byte}" for byte in data)
    code.module.declarations["turns"] = f"@turns = private constant [{len(data)} x i8] [{elements}]"
    return code.address_of("turns")


def atan2(y: Register, x: Register) -> Register:
    code = x.code
    rise, run = magnitude(y), magnitude(x)
    steep = rise > run
    t = code.select(steep, run, rise) / code.select(steep, rise, run)
    t = code.select(rise.eq(run), code.select(run.eq(0), 0, 1, x.dtype), t)  # 0 / 0 and inf / inf have angles too.
    square = t * t
    angle = code.fma(t * square, polynomial(square, coefficients.ATAN[x.dtype]), t)
    angle = code.select(steep, math.pi / 2 - angle, angle)
    return with_sign(code.select(to_bits(x) < 0, math.pi - angle, angle), y)
