"""A model's weights as its kernels read them. Versions that want equal arrays share one copy."""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np

from fuseline import system
from fuseline.cpu.frame import LINE, Packing
from fuseline.ir.types import UINT8, DType
from fuseline.prims.define import Array

_SAMPLES = 64
_LARGEST_PIECE = 64 << 20


class WeightStore:
    def __init__(self) -> None:
        self._known: dict[Hashable, list[Array]] = {}
        self._spare: Array = np.empty(0, UINT8)
        self._allocated = 0

    def place(self, array: Array, packing: Packing | None) -> Array:
        """`array` in the layout of `packing`, or else row-major."""
        mark = self._spare
        if packing is not None:
            placed = packing(array, self._allocate)
        elif array.flags.c_contiguous and array.nbytes > system.HUGE_PAGE:
            placed = array  # A table of embeddings, most likely, which is not worth holding twice.
        else:
            placed = self._allocate(array.shape, array.dtype)
            placed[...] = array
        # Folding makes new arrays for each version, so they are told apart by content.
        content = placed.reshape(-1).view(f"u{placed.itemsize}")
        twins = self._known.setdefault((placed.nbytes, content[:: content.size // _SAMPLES + 1].tobytes()), [])
        for twin in twins:
            if twin.ctypes.data == content.ctypes.data or np.array_equal(twin, content):
                if mark.base is self._spare.base:
                    self._spare = mark
                return twin
        twins.append(content)
        return content

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Memory handed out in order of use, so that prefetching past one weight's end reaches the next."""
        size = math.prod(shape) * dtype.itemsize
        if size > self._spare.size:
            piece = max(size, min(max(self._allocated, 4 * size), _LARGEST_PIECE), 1 << 16)
            self._spare = np.frombuffer(system.allocate_pages(piece), UINT8)
            self._allocated += piece
        taken, self._spare = self._spare[:size], self._spare[math.ceil(size / LINE) * LINE :]
        return taken.view(dtype).reshape(shape)
