"""A model's weights as its kernels read them. Versions that want equal arrays share one copy."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import numpy as np

from fuseline import system
from fuseline.ir.types import UINT8, DType
from fuseline.parallel import map_in_shares
from fuseline.runtime.tensors import is_torch_tensor
from fuseline.target import LINE

if TYPE_CHECKING:
    from fuseline.codegen.frame import Packing
    from fuseline.prims.define import Array

_SAMPLES = 256
_LARGEST_PIECE = 64 << 20
_WORTH_UNPACKING = 1 << 12


@runtime_checkable
class Reversible(Protocol):
    """A packing that loses nothing."""

    def unpack(self, packed: Array, array: Array) -> None: ...


class Layout(NamedTuple):
    """How a packed weight was made from one block of memory."""

    packing: Reversible
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


def _fills_its_memory(array: Array) -> bool:
    return array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis])).flags.c_contiguous


def _is_table(array: Array) -> bool:
    """Too large to be worth holding twice, as embeddings are."""
    return array.flags.c_contiguous and array.nbytes > system.HUGE_PAGE


def _is_pytorchs(array: Array) -> bool:
    return _is_pytorchs(array.base) if isinstance(array.base, np.ndarray) else is_torch_tensor(array.base)


class _Pages:
    """Memory handed out in order of use, so that prefetching past one weight's end reaches the next."""

    def __init__(self) -> None:
        self.spare: Array = np.empty(0, UINT8)
        self._allocated = 0

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size > self.spare.size:
            piece = max(size, min(max(self._allocated, 4 * size), _LARGEST_PIECE), 1 << 16)
            self.spare = np.frombuffer(system.allocate_pages(piece), UINT8)
            self._allocated += piece
        taken, self.spare = self.spare[:size], self.spare[math.ceil(size / LINE) * LINE :]
        return taken.view(dtype).reshape(shape)


class WeightStore:
    """`origins` has, by the address and size of a block of memory, the packed weights that can give it back."""

    def __init__(self) -> None:
        self.origins: dict[tuple[int, int], dict[int, tuple[Array, Layout]]] = {}
        self._known: dict[Hashable, list[Array]] = {}
        self._pages: dict[int, _Pages] = defaultdict(_Pages)  # For each thread that packs.
        self._adopted: dict[int, Array] = {}
        self._borrowed: set[int] = set()

    def place_all(self, wanted: list[tuple[Array, Packing | None]], threads: int) -> list[Array]:
        """Each array in the layout of its packing, or else row-major. It is taken out of `wanted`, and may be freed."""
        while self._adopted:
            _, ready = self._adopted.popitem()
            self._twins(ready).append(ready)
        sizes = [0 if packing is None and _is_table(array) else array.nbytes for array, packing in wanted]
        waiting, shares = dict(enumerate(wanted)), itertools.count()
        wanted.clear()

        def place(pages: _Pages, number: int) -> Array:
            placed = self._place(*waiting[number], pages)
            del waiting[number]
            return placed

        return map_in_shares(lambda: partial(place, self._pages[next(shares)]), range(len(sizes)), sizes, threads)

    def _place(self, array: Array, packing: Packing | None, pages: _Pages) -> Array:
        placed = self._pack(array, packing, pages)
        if array.nbytes >= _WORTH_UNPACKING and isinstance(packing, Reversible) and _fills_its_memory(array):
            layout = Layout(packing, array.shape, array.strides, array.dtype)
            self.origins.setdefault((array.ctypes.data, array.nbytes), {})[placed.ctypes.data] = placed, layout
        return placed

    def _pack(self, array: Array, packing: Packing | None, pages: _Pages) -> Array:
        mark = pages.spare
        if packing is not None:
            placed = packing(array, pages.allocate)
        elif _is_table(array):
            placed = array
            self._borrowed.add(array.ctypes.data)
        else:
            placed = pages.allocate(array.shape, array.dtype)
            placed[...] = array
        # Folding makes new arrays for each version, so they are told apart by content.
        content = placed.reshape(-1).view(f"u{placed.itemsize}")
        if placed is array and _is_pytorchs(array):  # `share_memory` frees it, so no later version may look at it.
            return content
        twins = self._twins(content)
        for twin in twins:
            if twin.ctypes.data == content.ctypes.data or np.array_equal(twin.view(content.dtype), content):
                if mark.base is pages.spare.base:
                    pages.spare = mark
                return twin
        twins.append(content)
        return content

    def adopt(self, placed: Array) -> None:
        """Let later versions share a weight that came ready from a file. It is not read unless there is one."""
        self._adopted[placed.ctypes.data] = placed

    def is_borrowed(self, placed: Array) -> bool:
        """Whether it is the model's own array and no copy, so that a write to the model's state would reach it."""
        return placed.ctypes.data in self._borrowed

    def _twins(self, content: Array) -> list[Array]:
        sample = content.view(UINT8)[:: content.nbytes // _SAMPLES | 1]
        return self._known.setdefault((content.nbytes, sample.tobytes()), [])
