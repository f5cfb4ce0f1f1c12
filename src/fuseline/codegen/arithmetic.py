"""The elementwise primitives on registers, as `prims/elementwise.py` defines them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from fuseline.codegen import halves, math
from fuseline.codegen.math.division import quotient
from fuseline.codegen.math.floats import at_least, at_most, from_bits, magnitude, to_bits
from fuseline.codegen.registers import Register
from fuseline.ir.types import FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, INT64, INTEGERS, UINT16, UINT64, DType
from fuseline.prims.reductions import identity_of


def apply(name: str, operands: Sequence[Register]) -> Register:
    """The primitive `fsl::name`. An operand with one lane is spread over the others' lanes."""
    return _PRIMITIVES[name](*operands[0].code.alike(*operands))


def fold_lanes(combine: str, x: Register) -> Register:
    """The scalar left by applying the primitive `combine` between all lanes, in a tree."""
    code, half = x.code, x.lanes // 2
    if x.lanes == 1:
        return x
    pairs = apply(combine, [code.shuffle(x, x, range(start, start + half)) for start in (0, half)])
    total = fold_lanes(combine, pairs)
    return apply(combine, [total, code.extract(x, x.lanes - 1)]) if x.lanes % 2 else total


def scan_lanes(combine: str, x: Register) -> Register:
    """In each lane, the primitive `combine` applied between it and all the lanes before it."""
    # LLVM shifts in zero bits by AVX-512's expansion, which on AMD's CPUs waits for the register that it overwrites.
    # A negative zero is as neutral, and has a bit set.
    neutral = -0.0 if combine == "add" and x.dtype in FLOATS else identity_of(combine, x.dtype)
    code, identity = x.code, x.code.constant(neutral, x.dtype, x.lanes)
    for gap in (1 << power for power in range((x.lanes - 1).bit_length())):
        x = apply(combine, [code.shuffle(identity, x, range(x.lanes - gap, 2 * x.lanes - gap)), x])
    return x


def cast(x: Register, source: DType, target: DType) -> Register:
    code = x.code
    if source == target:
        return x
    if target in halves.HALVES:
        single = _round_to_odd(x) if (source, target) == (FLOAT64, FLOAT16) else code.convert(x, FLOAT32)
        return halves.widen(halves.narrow(single, target), target)
    if source in FLOATS and target in INTEGERS:
        return _float_to_integer(x, target)
    return code.convert(x, target)


def bitcast(x: Register, source: DType, target: DType) -> Register:
    bits = halves.narrow(x, source) if source in halves.HALVES else x
    if target in halves.HALVES:
        return halves.widen(x.code.bitcast(bits, UINT16), target)
    return x.code.bitcast(bits, target)


def quantize(x: Register, scale: Register, zero: Register) -> Register:
    """`fsl::quantize`. The dtype of `zero` is the result's."""
    code, limits = x.code, np.iinfo(zero.dtype)
    offset = code.convert(zero, INT32) if zero.literal is None else code.constant(zero.literal, INT32)
    steps, shift = x if scale.literal == 1 else x / scale, code.convert(offset, FLOAT32)
    steps = code.select(steps > limits.min - shift, steps, limits.min - shift)
    steps = code.select(steps < limits.max - shift, steps, limits.max - shift)
    # Adding 1.5 * 2**23 rounds to a whole number, which is then the sum's low bits.
    return code.convert(code.bitcast(steps + 1.5 * 2**23, INT32) + offset, zero.dtype)


def _round_to_odd(x: Register) -> Register:
    """A float32 whose last bit says whether float64 `x` was inexact, so that rounding it again rounds only once."""
    bits, dropped = to_bits(x), (1 << 29) - 1
    return x.code.convert(from_bits(((bits & dropped) + dropped | bits) & ~dropped), FLOAT32)


def _float_to_integer(x: Register, dtype: DType) -> Register:
    """Truncate to 64 bits, then wrap."""
    code = x.code
    if dtype == UINT64:
        return code.select(x < 0, code.bitcast(code.convert(x, INT64), UINT64), code.convert(x, UINT64))
    if dtype == INT64 or x.lanes == 1:
        return code.convert(code.convert(x, INT64), dtype)
    result = code.variable(code.convert(x, INT32))  # Most CPUs convert to int64 one lane at a time.
    with code.when(code.any(magnitude(x) >= 2.0**31), likelihood=0.01):
        result.set(code.convert(code.convert(x, INT64), INT32))
    return code.convert(result.get(), dtype)


def _abs(x: Register) -> Register:
    if x.dtype in FLOATS:
        return magnitude(x)
    return x.code.select(x < 0, -x, x) if x.dtype.kind == "i" else x


def _extreme(limit: Callable[[Register, Register], Register], a: Register, b: Register) -> Register:
    """`limit` lets a NaN through from its first operand only."""
    if a.dtype not in FLOATS or _is_number(b):
        return limit(a, b)
    return limit(b, a) if _is_number(a) else a.code.select(b.ne(b), b, limit(a, b))


def _is_number(x: Register) -> bool:
    return x.literal is not None and x.literal == x.literal


def _may_trap(divisor: Register) -> bool:
    return divisor.literal is None or divisor.literal in (0, -1)


def _harmless(divisor: Register) -> Register:
    """1 in place of the divisors that can trap: zero, and -1, by which the least integer overflows."""
    traps = divisor.eq(0) | divisor.eq(-1) if divisor.dtype.kind == "i" else divisor.eq(0)
    return divisor.code.select(traps, 1, divisor)


def _divide(a: Register, b: Register) -> Register:
    if a.dtype in FLOATS:
        return a / b
    if not _may_trap(b):
        return quotient(a, b)
    divisor = _harmless(b)
    return a.code.select(divisor.eq(b), quotient(a, divisor), -a & b)  # That is 0 for 0, and -a for -1.


def _remainder(a: Register, b: Register) -> Register:
    if a.dtype in FLOATS:
        return math.remainder(a, b)
    divisor = _harmless(b) if _may_trap(b) else b
    return a - quotient(a, divisor) * divisor


def _power(base: Register, exponent: Register) -> Register:
    if base.dtype in FLOATS:
        return math.power(base, exponent)
    code = base.code
    negative = exponent < 0
    result, factor = code.variable(1, base.dtype, base.lanes), code.variable(base)
    bits = code.variable(code.select(negative, exponent & 1, exponent))
    with code.forever(trips=3):
        left, square = bits.get(), factor.get()
        code.leave_if(~code.any(left.ne(0)))
        result.set(result.get() * code.select((left & 1).eq(0), 1, square))
        factor.set(square * square)
        bits.set(left >> 1)
    return code.select(negative & _abs(base).ne(1), 0, result.get())


def _shift(
    shift: Callable[[Register, Register], Register], x: Register, count: Register, emptied: Register
) -> Register:
    """`emptied` is the result for a count outside the width, which LLVM leaves undefined."""
    last = 8 * x.dtype.itemsize - 1
    return x.code.select((count & ~last).eq(0), shift(x, count & last), emptied)


def _shift_left(x: Register, count: Register) -> Register:
    return _shift(operator.lshift, x, count, x.code.constant(0, x.dtype))


def _shift_right(x: Register, count: Register) -> Register:
    emptied = x >> (8 * x.dtype.itemsize - 1) if x.dtype.kind == "i" else x.code.constant(0, x.dtype)
    return _shift(operator.rshift, x, count, emptied)


def _intrinsic(name: str) -> Callable[[Register], Register]:
    return lambda x: x.code.intrinsic(name, x)


_PRIMITIVES: dict[str, Callable[..., Register]] = {
    "neg": operator.neg,
    "abs": _abs,
    "not": operator.invert,
    "sqrt": _intrinsic("sqrt"),
    "exp": math.exp,
    "expm1": math.expm1,
    "log": math.log,
    "log1p": math.log1p,
    "tanh": math.tanh,
    "erf": math.erf,
    "sigmoid": math.sigmoid,
    "sin": math.sin,
    "cos": math.cos,
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "trunc": _intrinsic("trunc"),
    "round": _intrinsic("roundeven"),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "atan2": math.atan2,
    "max": lambda a, b: _extreme(at_least, a, b),
    "min": lambda a, b: _extreme(at_most, a, b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": _shift_left,
    "shr": _shift_right,
    "eq": Register.eq,
    "lt": operator.lt,
    "le": operator.le,
    "select": lambda condition, if_true, if_false: condition.code.select(condition, if_true, if_false),
}
