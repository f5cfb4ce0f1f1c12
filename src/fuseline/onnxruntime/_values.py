"""`OrtValue`, over an array in the CPU's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline.ir.onnx_dtypes import code_of, dtype_of
from fuseline.ir.types import DType
from fuseline.onnxruntime import _dlpack
from fuseline.onnxruntime._devices import OrtMemoryInfo, device_of, require_cpu
from fuseline.onnxruntime._errors import Refused
from fuseline.onnxruntime._metadata import tensor_type
from fuseline.prims.define import Array


def _dtype(element_type: Any) -> DType:
    """A NumPy type, or the number of an ONNX one."""
    return dtype_of(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or (size and not address):
        raise Refused(f"cannot bind a tensor of {dtype} at address {address}")
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)) if size else None)


class OrtValue:
    """A tensor that shares the memory of the array that it was made from."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        return cls(np.asarray(data, order="C").view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        require_cpu(device_type if memory_info is None else device_of(memory_info))
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(_dlpack.from_dlpack(data))

    def __dlpack__(self, **options: Any) -> Any:
        return _dlpack.to_dlpack(self._array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CPU_DEVICE

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return tensor_type(self._array.dtype)

    def element_type(self) -> int:
        return code_of(self._array.dtype)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._array is not None

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._array, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        array = np.asarray(data)
        if (array.size, array.dtype) != (self._array.size, self._array.dtype):
            raise Refused(f"cannot put {describe(array)} in a value that holds {describe(self._array)}")
        np.copyto(self._array, array.reshape(self._array.shape))


def describe(array: Array) -> str:
    return f"{array.dtype}{array.shape}"


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise Refused(f"cannot copy {len(src)} values into {len(dst)}")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)
