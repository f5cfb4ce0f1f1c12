"""Sums of neighbouring products of small integers, in each 32-bit lane. All are exact, and each has a generic twin."""

from __future__ import annotations

from fuseline.codegen.registers import Register
from fuseline.ir.types import INT8, INT16, INT32, UINT8
from fuseline.target import LEVELS, VNNI, Target

_PAIRS = {16: "llvm.x86.sse2.pmadd.wd", 32: "llvm.x86.avx2.pmadd.wd", 64: "llvm.x86.avx512.pmaddw.d.512"}
_BYTE_PAIRS = {
    16: "llvm.x86.ssse3.pmadd.ub.sw.128",
    32: "llvm.x86.avx2.pmadd.ub.sw",
    64: "llvm.x86.avx512.pmaddubs.w.512",
}


def _is_x86_vector(target: Target, size: int) -> bool:
    return target.is_x86 and size == 16 << LEVELS.index(target.level)


def add_products(total: Register, left: Register, right: Register) -> Register:
    """`total` plus the products that share its lanes. `right` is int8 for a `left` of bytes, and otherwise int16."""
    code, target, size = total.code, total.code.target, 4 * total.lanes
    if left.dtype == INT16 and _is_x86_vector(target, size):
        return total + code.pure_call(_PAIRS[size], total, left, right)
    if left.dtype == UINT8 and _is_x86_vector(target, size) and target.has(VNNI.get(target.level, "")):
        words = (code.bitcast(x, INT32) for x in (left, right))
        return code.pure_call(f"llvm.x86.avx512.vpdpbusd.{8 * size}", total, total, *words)
    if left.dtype == INT8 and size == 16 and target.has("dotprod"):
        return code.pure_call("llvm.aarch64.neon.sdot.v4i32.v16i8", total, total, left, right)
    products, count = code.convert(left, INT32) * code.convert(right, INT32), left.lanes // total.lanes
    for first in range(count):
        total += code.shuffle(products, products, range(first, left.lanes, count))
    return total


def byte_pairs(left: Register, right: Register) -> Register:
    """Each two neighbouring products of uint8 `left` and int8 `right`, summed. The sums must fit in int16."""
    code, target, size = left.code, left.code.target, left.lanes
    if _is_x86_vector(target, size):
        return code.pure_call(_BYTE_PAIRS[size], code.constant(0, INT16, size // 2), left, right)
    products = code.convert(left, INT16) * code.convert(right, INT16)
    even, odd = (code.shuffle(products, products, range(first, size, 2)) for first in (0, 1))
    return even + odd


def add_modest_products(total: Register, left: Register, right: Register) -> Register:
    """As `add_products`, for uint8 and int8 whose pairs of products each sum within int16. It needs no VNNI."""
    return add_products(total, byte_pairs(left, right), total.code.constant(1, INT16, 2 * total.lanes))
