"""A cache entry holds a weight once. One that is there packed is left out of its source, and unpacked when needed.

So the entry still stands alone, whatever becomes of the model's file.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fuseline.formats.fsl.container import Json, Reader, Writer
from fuseline.ir.types import UINT8

if TYPE_CHECKING:
    from fuseline.prims.define import Array
    from fuseline.runtime.code_cache import VersionData
    from fuseline.runtime.weights import Layout, WeightStore


class PackedStorages:
    """Writes a source's storages, each as itself or as a reference to one of these versions' weights."""

    def __init__(self, weights: WeightStore, versions: Sequence[VersionData], writer: Writer) -> None:
        self._origins, self._writer = weights.origins, writer
        self._written = {array.ctypes.data for version in versions for array in version.weights.values()}

    def __call__(self, storage: Array) -> Json:
        if storage.ctypes.data not in self._written:  # A table that is read as it is has been written already.
            for packed, layout in list(self._origins.get((storage.ctypes.data, storage.nbytes), {}).values()):
                # The memory may hold something else by now, and a narrow type drops a NaN's payload.
                if packed.ctypes.data in self._written and _are_equal(_unpack(packed, layout), storage):
                    return {"packed": self._writer.add(packed), "layout": self._writer.add_bytes(pickle.dumps(layout))}
        return self._writer.add(storage)


def read_packed(reader: Reader, record: Json) -> Array:
    """Only for an entry of the cache, which this build wrote."""
    return _unpack(reader.blob(record["packed"]), pickle.loads(reader.blob(record["layout"]).data))


def _unpack(packed: Array, layout: Layout) -> Array:
    storage = np.empty(np.prod(layout.shape) * layout.dtype.itemsize, UINT8)
    layout.packing.unpack(packed.view(UINT8), np.ndarray(layout.shape, layout.dtype, storage, 0, layout.strides))
    return storage


def _are_equal(first: Array, second: Array) -> bool:
    step = 1 << 20  # A whole comparison would allocate as much again.
    return all(np.array_equal(first[at : at + step], second[at : at + step]) for at in range(0, first.size, step))
