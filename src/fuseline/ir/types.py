"""The types of values. A field that is None is unknown."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from fuseline.ir.dims import Dim

DType: TypeAlias = np.dtype[Any]

BOOL, INT8, INT16, INT32, INT64 = (np.dtype(name) for name in ("bool", "int8", "int16", "int32", "int64"))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(name) for name in ("uint8", "uint16", "uint32", "uint64"))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("float16", "float32", "float64"))
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

FLOATS: frozenset[DType] = frozenset((FLOAT16, BFLOAT16, FLOAT32, FLOAT64))
INTEGERS: frozenset[DType] = frozenset((INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64))
NATIVE_DTYPES: frozenset[DType] = FLOATS | INTEGERS | {BOOL}  # What a primitive can hold.


@dataclass(frozen=True)
class Type:
    """Base of every type."""


@dataclass(frozen=True)
class TensorType(Type):
    """A tensor. A primitive's result has a dtype and a whole shape, is row-major, and states nothing else."""

    dtype: DType | None = None
    shape: tuple[Dim | None, ...] | None = None
    strides: tuple[Dim | None, ...] | None = None
    requires_grad: bool | None = None
    device: str | None = None


@dataclass(frozen=True)
class NamedType(Type):
    """A type that is only a name: `int`, `NoneType`, `Device`, or a class such as `__torch__.Net`."""

    name: str


@dataclass(frozen=True)
class ListType(Type):
    element: Type


@dataclass(frozen=True)
class OptionalType(Type):
    element: Type


@dataclass(frozen=True)
class TupleType(Type):
    elements: tuple[Type, ...]


@dataclass(frozen=True)
class DictType(Type):
    key: Type
    value: Type


TENSOR = TensorType()
