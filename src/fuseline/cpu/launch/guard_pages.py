"""A debugging aid: buffers that end, or start, right at a page that may not be touched. A stray access then faults."""

from __future__ import annotations

import ctypes
import mmap

import numpy as np

from fuseline.cpu.launch import workspace
from fuseline.ir.types import UINT8
from fuseline.prims.define import Array

_PROT_NONE = 0


def guarded_bytes(count: int, side: str) -> Array:
    """`count` bytes between two guard pages, touching the one "before" or "after" them."""
    inner = -(-count // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE), UINT8)
    protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("mprotect", ctypes.CDLL(None))
    )
    for offset in 0, inner + mmap.PAGESIZE:
        if protect(pages.ctypes.data + offset, mmap.PAGESIZE, _PROT_NONE):
            raise OSError("cannot protect a guard page")
    start = mmap.PAGESIZE + (inner - count if side == "after" else 0)
    return pages[start:][:count] if count else pages[:0]


def guarded_copy(array: Array, side: str) -> Array:
    copy = guarded_bytes(array.nbytes, side)
    copy[:] = np.ascontiguousarray(array).reshape(-1).view(UINT8)
    return copy


class GuardedSlots:
    """Stands in for the generated `reserve`, and gives a slot new memory of the exact size whenever that changes."""

    def __init__(self, side: str) -> None:
        self._side = side
        self._held: dict[int, Array] = {}
        signature = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
        self._callback = signature(self._reserve)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    def _reserve(self, address: int, count: int, kept: int, madvise: int) -> bool:
        slot = (ctypes.c_int64 * workspace.SLOT_WORDS).from_address(address)
        if slot[workspace.START] and slot[workspace.CAPACITY] == count:
            return True
        try:
            fresh = guarded_bytes(count, self._side)
        except (OSError, OverflowError):
            return False
        fresh[kept:] = 0xFF  # NaN in every float type, so that reading what was never written shows too.
        fresh[:kept] = self._held.pop(slot[workspace.START], fresh)[:kept]
        self._held[fresh.ctypes.data] = fresh
        slot[workspace.START], slot[workspace.CAPACITY] = fresh.ctypes.data, count
        return True
