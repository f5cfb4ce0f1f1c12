"""A library's weights. Each is written to the file as soon as it is met, once for all levels and versions."""

from __future__ import annotations

import ctypes
import hashlib
import math
from typing import BinaryIO

import numpy as np

from fuseline.codegen import linker
from fuseline.codegen.builder import Module
from fuseline.codegen.frame import Packing
from fuseline.codegen.object_files import ELF_HEADER_BYTES
from fuseline.cpu.kernels.quantized.byte_tile import BytePanels
from fuseline.cpu.kernels.quantized.byte_winograd import TransformedPanels
from fuseline.cpu.kernels.quantized.packed_product import ColumnPanels
from fuseline.cpu.launch import workspace
from fuseline.embed.native.placing import Placement, define_place
from fuseline.ir.types import UINT8, UINT32, DType
from fuseline.prims.define import Array
from fuseline.target import LINE, host_target
from fuseline.weights.panels import Panels
from fuseline.weights.winograd import POINTS

_MOST_PATCHED = 0.25  # Of a weight's words. With more, storing it as it is packed takes less room.


def _in_lines(size: int) -> int:
    return math.ceil(size / LINE) * LINE


class StoredWeights:
    """The bytes of the object file's largest section."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, LINE  # Never empty, so that its symbol has an address.
        self._offsets: dict[bytes, int] = {}
        file.write(bytes(ELF_HEADER_BYTES + LINE))
        module = Module(host_target())
        workspace.define_copy(module)
        define_place(module)
        self._library = linker.Library(linker.assemble(module), ("place",))

    def add(self, array: Array) -> int:
        """The offset of the array's bytes, in row-major order."""
        content = np.ascontiguousarray(array).reshape(-1).view(UINT8)
        digest = hashlib.sha256(content.data).digest()
        if digest not in self._offsets:
            self._offsets[digest] = self.size
            self._file.write(content.data)
            self._file.write(bytes(-content.size % LINE))
            self.size += _in_lines(content.size)
        return self._offsets[digest]

    def add_packed(self, array: Array, packing: Packing | None) -> tuple[Placement, int]:
        """How `open` is to make what `packing` makes of `array`, and the bytes that this takes.

        The packing stays the authority: whatever the native code would get wrong, such as a column's total, is patched.
        """
        packed = array if packing is None else packing(array, _zeros_in_lines)
        if packing is not None and packed.size and (found := _as_panels(array, packing)):
            source, placement = np.ascontiguousarray(found[0]), found[1]
            panels = placement.batch * placement.groups * math.ceil(placement.columns / placement.width)
            if panels * placement.panel_bytes == packed.nbytes:
                wanted = np.asarray(packed.base).view(UINT32)
                places = np.flatnonzero(self._placed(source, placement, wanted.size) != wanted)
                if places.size <= _MOST_PATCHED * wanted.size:
                    patches = np.stack([places.astype(UINT32), wanted[places]], axis=1)
                    offsets = {"source": self.add(source), "patches": self.add(patches), "patch_count": places.size}
                    return placement._replace(**offsets), wanted.nbytes
        size = packed.nbytes
        return Placement(1, 1, 1, 1, size, max(size, 1), 1, size, source=self.add(packed)), _in_lines(size)

    def _placed(self, source: Array, placement: Placement, words: int) -> Array:
        record, placed = np.array(placement, np.int64), np.zeros(words, UINT32)
        place = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(self._library["place"])
        place(record.ctypes.data, source.ctypes.data, placed.ctypes.data)
        return placed


class PlacedWeights:
    """The memory that `open` fills for one level. As in Python, weights lie there in the order of their use."""

    def __init__(self, stored: StoredWeights) -> None:
        self.stored, self.size = stored, 0
        self._offsets: dict[Placement, int] = {}

    def add(self, array: Array, packing: Packing | None) -> int:
        placement, size = self.stored.add_packed(array, packing)
        if placement not in self._offsets:
            self._offsets[placement] = self.size
            self.size += size
        return self._offsets[placement]

    @property
    def placements(self) -> list[Placement]:
        return [placement._replace(target=offset) for placement, offset in self._offsets.items()]


def _zeros_in_lines(shape: tuple[int, ...], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    return np.zeros(_in_lines(size), UINT8)[:size].view(dtype).reshape(shape)


def _as_panels(array: Array, packing: Packing) -> tuple[Array, Placement] | None:
    """What to store, which is the same for every level, and how it becomes nearly all that `packing` gives."""
    match packing:
        case ColumnPanels(width, dtype):
            return _as_panels(np.ascontiguousarray(array).view(dtype).T, Panels(width, dtype, 1, 0, 1))
        case Panels(width, stored, together, batch_rank, groups):
            batch, item = math.prod(array.shape[:batch_rank]), stored.itemsize
            depth = math.prod(array.shape[batch_rank:-1])
            matrices = batch, depth, groups, array.shape[-1] // groups
            return array.astype(stored, copy=False), Placement(item, *matrices, width, together, depth * width * item)
        case BytePanels(tile, groups):
            matrices = 1, math.prod(array.shape[:-1]), groups, array.shape[-1] // groups
            return array, Placement(1, *matrices, tile.shape.width, tile.together, tile.panel_bytes, tile.sections[0])
        case TransformedPanels(width):
            depth, columns = array.shape[-2:]
            return array, Placement(1, 1, depth, 1, columns, width, 2, POINTS * depth * width * 2, is_transformed=1)
    return None
