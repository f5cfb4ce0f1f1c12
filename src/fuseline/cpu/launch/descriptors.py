"""The tensors and statuses of the native entry. A tensor is DLPack's `DLTensor`, field for field."""

from __future__ import annotations

from fuseline.ir.types import BFLOAT16, DType

# A descriptor's words. `TYPE` is two fields: the rank in its low half, and the dtype in its high half.
DATA, DEVICE, TYPE, SHAPE, STRIDES, BYTE_OFFSET = range(6)
WORDS = 6
CPU = 1

MISFIT, SUCCESS, OUT_OF_MEMORY, INTERRUPTED = range(-1, 3)  # A higher status indexes the program's messages.
MOST_DETAILS = 28  # The numbers in an error's message.

_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_BFLOAT = 4


def type_word(dtype: DType, rank: int = 0) -> int:
    code, bits, lanes = _BFLOAT if dtype == BFLOAT16 else _CODES[dtype.kind], 8 * dtype.itemsize, 1
    return rank | code << 32 | bits << 40 | lanes << 48
