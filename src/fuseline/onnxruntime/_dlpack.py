"""Sharing a tensor's memory with another library through DLPack."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from fuseline.ir.types import BFLOAT16
from fuseline.onnxruntime._errors import Refused, WrongType
from fuseline.prims.define import Array
from fuseline.runtime.tensors import from_torch, is_torch_tensor, to_torch

CPU_DEVICE = (1, 0)


def from_dlpack(data: Any) -> Array:
    """`data` has `__dlpack__`, or is the capsule that this gives."""
    is_capsule = type(data).__name__ == "PyCapsule"
    if not is_capsule and not hasattr(data, "__dlpack__"):
        raise WrongType(f"from_dlpack takes a DLPack capsule or a tensor that gives one, not {type(data).__name__}")
    try:
        if is_capsule:
            array = _from_capsule(data)
        elif is_torch_tensor(data) and data.is_cpu:  # NumPy's DLPack has no bfloat16.
            array = from_torch(data)
        else:
            array = np.from_dlpack(data)
    except (BufferError, RuntimeError, ValueError) as error:
        raise Refused(f"cannot share the tensor, which must be in the CPU's memory: {error}") from None
    if not array.flags.c_contiguous:
        raise Refused(f"only a contiguous tensor can be shared, and this one has strides of {array.strides} bytes")
    return array


def _from_capsule(capsule: object) -> Array:
    """NumPy makes a capsule without a version read-only, but the memory may be bound to an output."""
    producer: Any = SimpleNamespace(__dlpack__=lambda **options: capsule)
    array = np.from_dlpack(producer)
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def to_dlpack(array: Array, **options: Any) -> Any:
    return (to_torch(array) if array.dtype == BFLOAT16 else array).__dlpack__(**options)
