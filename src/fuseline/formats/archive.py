"""The zip container of PyTorch's files, whose records lie under one folder of any name, or in old ones under none."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np

from fuseline.errors import FormatError, UnsupportedError
from fuseline.ir.types import DType
from fuseline.prims.define import Array

_CHUNK = 1 << 20
_LARGEST_EXPANSION = 100  # Unpacked size over packed. Weights are not compressed, and code shrinks about 10-fold.
_ALWAYS_ALLOWED = 1 << 28


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError) as error:
        raise FormatError(f"the zip archive is damaged or cut short ({error})") from None


class Archive:
    def __init__(self, file: BinaryIO) -> None:
        with _reporting_damage():
            self._zip = zipfile.ZipFile(file)
        entries = [entry for entry in self._zip.infolist() if not entry.filename.endswith("/")]
        unpacked = sum(entry.file_size for entry in entries)
        if unpacked > max(_ALWAYS_ALLOWED, _LARGEST_EXPANSION * file.seek(0, 2)):
            raise FormatError(f"it unpacks to {unpacked} bytes, over {_LARGEST_EXPANSION} times its own size")
        self.records = {entry.filename.split("/", 1)[-1]: entry for entry in entries}
        self._storages: dict[str, Array] = {}
        if "byteorder" in self.records and self.read("byteorder") != b"little":
            raise UnsupportedError("it was saved on a big-endian machine. Load and save it again with PyTorch")

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if name not in self.records:
            raise FormatError(f"the archive has no record '{name}'")
        return self.records[name]

    def read(self, name: str) -> bytes:
        with _reporting_damage():
            return self._zip.read(self._entry(name))

    def storage(self, name: str) -> Array:
        """A record's bytes, writable, and read once however many tensors share them."""
        if name not in self._storages:
            entry = self._entry(name)
            storage = self._storages[name] = np.empty(entry.file_size, np.uint8)
            with _reporting_damage(), self._zip.open(entry) as stream:
                for start in range(0, storage.size, _CHUNK):
                    storage[start : start + _CHUNK] = np.frombuffer(stream.read(_CHUNK), np.uint8)
        return self._storages[name]


def tensor_over(storage: Array, dtype: DType, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """A view of a storage's bytes, checked to lie within them. `offset` and `strides` count elements."""
    if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)):
        raise FormatError(f"a tensor has impossible sizes {shape} or strides {strides}")
    if 0 in shape:
        return np.empty(shape, dtype)
    needed = (offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))) * dtype.itemsize
    if needed > storage.size:
        raise FormatError(f"a tensor of shape {tuple(shape)} needs {needed} bytes, but its storage has {storage.size}")
    return np.ndarray(shape, dtype, storage, offset * dtype.itemsize, [step * dtype.itemsize for step in strides])
