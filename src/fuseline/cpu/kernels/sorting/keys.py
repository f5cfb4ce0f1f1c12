"""Elements as integers that sort in the same order."""

from __future__ import annotations

from fuseline.codegen.halves import register_dtype
from fuseline.codegen.registers import Register
from fuseline.ir.types import FLOAT32, FLOATS, INT32, INT64, UINT32, UINT64, DType


def key_dtype(dtype: DType) -> DType:
    """The narrowest that holds every key."""
    return INT32 if register_dtype(dtype).itemsize <= INT32.itemsize and dtype != UINT32 else INT64


def ascending_key(x: Register) -> Register:
    """Signed integers in the order of `x`, with every NaN equal and largest, and the two zeros equal."""
    code = x.code
    if x.dtype == UINT64:
        return code.bitcast(x, INT64) ^ -(2**63)
    if x.dtype not in FLOATS:
        return code.convert(x, INT64)
    dtype = INT32 if x.dtype == FLOAT32 else INT64
    bits, largest = code.bitcast(x, dtype), 2 ** (8 * dtype.itemsize - 1) - 1
    return code.select(x.ne(x), largest, code.select(bits < 0, -(bits & largest), bits))
