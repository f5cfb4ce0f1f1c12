"""The 32-bit MurmurHash3, which scikit-learn's FeatureHasher is converted to."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.types import INT32, UINT32, UINT64
from fuseline.ops.onnx.define import onnx
from fuseline.ops.strings.define import of_numbers, on_strings, texts_of
from fuseline.prims.define import Array
from fuseline.trace import Tensor

_KIND = "com.microsoft::MurmurHash3"
_WORD = 2**32 - 1


def _hash(words: Iterable[Any], tail: int, length: int, seed: Any) -> Any:
    """Of `length` bytes: whole words, and then any that are left as `tail`. It takes integers or uint32 tensors."""

    def rotated(x: Any, bits: int) -> Any:
        return (x << bits | x >> 32 - bits) & _WORD

    def scrambled(word: Any) -> Any:
        return rotated(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD

    state = seed
    for word in words:
        state = rotated(state ^ scrambled(word), 13) * 5 + 0xE6546B64 & _WORD
    state ^= scrambled(tail) ^ length
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        state = (state ^ state >> shift) * factor & _WORD
    return state


@onnx(_KIND)
def hash_numbers(x: Tensor, *, seed: int = 0, positive: int = 1) -> Tensor:
    size = x.dtype.itemsize
    if size not in (4, 8):
        raise OperandError(f"it hashes strings, or numbers of 4 or 8 bytes, but not {x.dtype}")
    bits = t.bitcast(x, UINT32 if size == 4 else UINT64)
    words = [t.cast(bits >> shift, UINT32) for shift in range(0, 8 * size, 32)]
    return t.bitcast(_hash(words, 0, size, seed & _WORD), UINT32 if positive else INT32)


@on_strings(_KIND, of_numbers)
def hash_strings(*, seed: int = 0, positive: int = 1) -> Callable[[Array], Array]:
    def of_text(text: str) -> Any:
        whole = len(data := text.encode()) // 4
        tail = int.from_bytes(data[4 * whole :], "little")
        return _hash(struct.unpack_from(f"<{whole}I", data), tail, len(data), seed & _WORD)

    return lambda x: np.fromiter(map(of_text, texts_of(x)), UINT32).view(UINT32 if positive else INT32).reshape(x.shape)
