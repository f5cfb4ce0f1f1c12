"""ONNX's tensors as arrays, wherever their bytes are kept."""

from __future__ import annotations

import io
import math
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fuseline import system
from fuseline.errors import FormatError
from fuseline.formats.external import locate
from fuseline.formats.onnx.messages import protos
from fuseline.formats.onnx.wire import IN_MODEL_FILE
from fuseline.ir.onnx_dtypes import STRING, bit_width, dtype_of
from fuseline.parallel import map_in_shares
from fuseline.prims.define import Array

_LARGEST_SPARSE = 1 << 32  # Bytes, once made dense.
# The lists that exporters and quantisers commonly write. They are read here, which spares importing all of `onnx`.
_PLAIN_FIELDS = {"float32": "float_data", "int64": "int64_data"}
_PLAIN_FIELDS |= dict.fromkeys(("int8", "uint8", "int32"), "int32_data")
_STORAGE = (*(f"{x}_data" for x in ("raw", "float", "double", "int32", "int64", "uint64", "external")), "data_location")
_TOUCH_STEP = 1024  # Less than a page, since NumPy keeps the GIL for a few hundred elements.


class TensorReader:
    """`file` is the model's own file, and `folders` are where its external data may be, unless `in_memory` has it."""

    def __init__(
        self,
        file: BinaryIO | None = None,
        folders: Sequence[Path] = (),
        in_memory: Mapping[str, bytes] | None = None,
        threads: int = 1,
    ) -> None:
        self.file, self.folders, self._threads = file, folders, threads
        self._seeking = threading.Lock()
        self.in_memory = {os.path.normpath(location): data for location, data in (in_memory or {}).items()}
        self.external_files: dict[str, Path] = {}

    def read(self, tensor: protos.TensorProto) -> Array:
        try:
            array = self._read(tensor)
        except (ValueError, TypeError, OverflowError) as error:
            raise FormatError(f"tensor '{tensor.name}' of shape {tuple(tensor.dims)} is damaged: {error}") from None
        array.flags.writeable = False
        return array

    def take_out(self, tensors: Sequence[protos.TensorProto]) -> list[Array]:
        """Each tensor is left with its place in the result, and no trace of its elements or of how they were stored."""
        sizes = [max(math.prod(tensor.dims), 0) for tensor in tensors]  # Most elements are of one size.
        arrays = map_in_shares(lambda: self.read, tensors, [4 * size for size in sizes], self._threads)
        for place, tensor in enumerate(tensors):
            for field in _STORAGE:
                tensor.ClearField(field)
            tensor.external_data.add(value=str(place))
        return arrays

    def read_sparse(self, sparse: protos.SparseTensorProto) -> Array:
        values, indices, shape = self.read(sparse.values), self.read(sparse.indices), tuple(sparse.dims)
        if math.prod(shape) * values.itemsize > _LARGEST_SPARSE:
            raise FormatError(f"sparse tensor '{sparse.values.name}' of shape {shape} is too large to make dense")
        try:
            dense = np.zeros(shape, values.dtype)
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
        except (ValueError, TypeError, IndexError) as error:
            raise FormatError(f"sparse tensor '{sparse.values.name}' is damaged: {error}") from None
        return dense

    def _read(self, tensor: protos.TensorProto) -> Array:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        dtype, entries = dtype_of(tensor.data_type), {entry.key: entry.value for entry in tensor.external_data}
        if tensor.data_location == protos.TensorProto.EXTERNAL:
            return self._read_external(tensor, entries)
        if IN_MODEL_FILE in entries and self.file is not None and dtype != STRING:
            offset, length = map(int, entries[IN_MODEL_FILE].split())
            return self._read_span(tensor, self.file, offset, length, "the file")
        if tensor.HasField("raw_data") and dtype != STRING:
            data = tensor.raw_data
            _require_length(tensor, len(data))
            return _from_bytes(tensor, np.frombuffer(data, np.uint8))
        if dtype.name in _PLAIN_FIELDS and not tensor.HasField("segment"):
            return np.array(getattr(tensor, _PLAIN_FIELDS[dtype.name])).astype(dtype).reshape(tensor.dims)
        return _decode(tensor)

    def _read_external(self, tensor: protos.TensorProto, entries: dict[str, str]) -> Array:
        location = entries.get("location", "")
        what = f"external data file '{location}'"
        span = int(entries.get("offset", 0)), int(entries.get("length", 0)) or _byte_count(tensor)
        if (data := self.in_memory.get(os.path.normpath(location))) is not None:
            return self._read_span(tensor, io.BytesIO(data), *span, what)
        if not self.folders:
            remedy = "which was not given" if self.in_memory else "so load the model by its path, not from bytes"
            raise FormatError(f"tensor '{tensor.name}' is in {what}, {remedy}")
        if location not in self.external_files:
            self.external_files[location] = locate(location, self.folders)
        with self.external_files[location].open("rb") as file:
            return self._read_span(tensor, file, *span, what)

    def _read_span(self, tensor: protos.TensorProto, file: BinaryIO, offset: int, length: int, what: str) -> Array:
        _require_length(tensor, length)
        with self._seeking:
            size = file.seek(0, os.SEEK_END)
        if not 0 <= offset <= size - length:
            needed = f"tensor '{tensor.name}' needs bytes {offset} to {offset + length}"
            raise FormatError(f"{what} is truncated: {needed}, but its size is {size}")
        data = np.frombuffer(system.allocate_bytes(length), np.uint8)
        data[::_TOUCH_STEP] = 0  # Getting the pages takes longer than filling them, and threads can do it side by side.
        with self._seeking:
            file.seek(offset)
            if file.readinto(data) != length:  # type: ignore[attr-defined]
                raise FormatError(f"{what} was truncated while it was read")
        return _from_bytes(tensor, data)


class TakenTensors(TensorReader):
    """Reads the tensors of a model from which `take_out` has taken `arrays`."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        super().__init__()
        self._arrays = arrays

    def read(self, tensor: protos.TensorProto) -> Array:
        return self._arrays[int(tensor.external_data[0].value)] if tensor.external_data else super().read(tensor)


def _decode(tensor: protos.TensorProto) -> Array:
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)


def _byte_count(tensor: protos.TensorProto) -> int:
    return -(-math.prod(tensor.dims) * bit_width(dtype_of(tensor.data_type)) // 8)


def _require_length(tensor: protos.TensorProto, length: int) -> None:
    if length != _byte_count(tensor):
        raise ValueError(f"it needs {_byte_count(tensor)} bytes, but has {length}")


def _from_bytes(tensor: protos.TensorProto, data: Array) -> Array:
    dtype = dtype_of(tensor.data_type)
    if bit_width(dtype) < 8:
        return _decode(protos.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()))
    return (data != 0 if dtype == np.bool_ else data.view(dtype)).reshape(tensor.dims)
