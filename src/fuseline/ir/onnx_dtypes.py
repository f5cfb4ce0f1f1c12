"""ONNX's element types."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

from fuseline.errors import UnsupportedError
from fuseline.ir.types import DType

STRING: DType = np.dtype(object)

# In the order of `TensorProto.DataType`, from 1.
_NAMES = (
    *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool", "float16", "float64"),
    *("uint32", "uint64", "complex64", "complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"),
    *("float8_e5m2fnuz", "uint4", "int4", "float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2", "float6_e2m3fn"),
    "float6_e3m2fn",
)
DTYPES: dict[int, DType] = {code: np.dtype(getattr(ml_dtypes, name, name)) for code, name in enumerate(_NAMES, 1)}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
NARROW_FLOATS = frozenset(dtype for dtype in _CODES if dtype.itemsize == 1 and dtype.name.startswith("float"))
NARROW_INTEGERS = frozenset(dtype for dtype in _CODES if dtype.name in ("int2", "uint2", "int4", "uint4"))
_PACKED_WIDTHS = {
    "uint2": 2,
    "int2": 2,
    "uint4": 4,
    "int4": 4,
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        raise UnsupportedError(f"ONNX has no element type number {code}")
    return DTYPES[code]


def code_of(dtype: DType) -> int:
    return _CODES[dtype]


@functools.cache
def bit_width(dtype: DType) -> int:
    """The bits that an element takes in a file. In an array it takes at least a byte."""
    return _PACKED_WIDTHS.get(dtype.name, dtype.itemsize * 8)


def is_narrow(dtype: DType | None) -> bool:
    return dtype in NARROW_FLOATS or dtype in NARROW_INTEGERS


def limits_of(dtype: DType) -> Any:
    """NumPy's `iinfo` or `finfo`, for narrow types too."""
    describe: Any = ml_dtypes.finfo if dtype in NARROW_FLOATS else ml_dtypes.iinfo
    return describe(dtype)
