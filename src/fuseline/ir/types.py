"""The types of values. A field that is None is unknown."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from fuseline.ir.dims import Dim, equal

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

    def __str__(self) -> str:
        from fuseline.ir.printer import print_type

        return print_type(self)


@dataclass(frozen=True)
class TensorType(Type):
    """A tensor. A primitive's result has a dtype and a whole shape, is row-major, and states nothing else."""

    dtype: DType | None = None
    shape: tuple[Dim | None, ...] | None = None
    strides: tuple[Dim | None, ...] | None = None
    requires_grad: bool | None = None
    device: str | None = None
    undefined: bool | None = None  # Autograd's absent gradient.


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
    fields: tuple[str, ...] = ()  # The names of a named tuple's elements.


@dataclass(frozen=True)
class DictType(Type):
    key: Type
    value: Type


TENSOR = TensorType()
INT, FLOAT, BOOLEAN, STRING, NONE = (NamedType(name) for name in ("int", "float", "bool", "str", "NoneType"))

_EXACT = frozenset((INT, FLOAT, BOOLEAN, STRING, NONE))  # Other names, such as Scalar and Any, cover several types.


def contradicts(a: Type, b: Type) -> bool:
    """Whether no value can have both types. A field that either leaves out contradicts nothing."""
    if a == b:
        return False
    if isinstance(b, OptionalType):
        return a != NONE and not isinstance(a, OptionalType) and contradicts(a, b.element)
    if isinstance(a, OptionalType):
        return contradicts(b, a)
    if any(isinstance(type, NamedType) and type not in _EXACT for type in (a, b)):
        return False
    match a, b:
        case TensorType() as left, TensorType() as right:
            return _tensors_contradict(left, right)
        case ListType(x), ListType(y):
            return contradicts(x, y)
        case TupleType(xs), TupleType(ys):
            return len(xs) != len(ys) or any(map(contradicts, xs, ys))
        case DictType(key, value), DictType(other_key, other_value):
            return contradicts(key, other_key) or contradicts(value, other_value)
    return True


def _tensors_contradict(a: TensorType, b: TensorType) -> bool:
    fields = ((a.dtype, b.dtype), (a.requires_grad, b.requires_grad), (a.device, b.device))
    if any(x is not None and y is not None and x != y for x, y in fields):
        return True
    if a.shape is None or b.shape is None:
        return False
    if len(a.shape) != len(b.shape) or any(map(_dims_differ, a.shape, b.shape)):
        return True
    if a.strides is None or b.strides is None or 0 in a.shape:
        return False
    # No element is reached through the stride of an axis of size 1, and PyTorch's kernels do not agree on it.
    return any(size != 1 and _dims_differ(x, y) for size, x, y in zip(a.shape, a.strides, b.strides, strict=False))


def _dims_differ(a: Dim | None, b: Dim | None) -> bool:
    return a is not None and b is not None and equal(a, b) == 0


def refine(type: Type, other: Type) -> Type:
    """`type`, with the fields that it leaves out taken from `other`, which must not contradict it."""
    if isinstance(type, ListType) and isinstance(other, ListType):
        return ListType(refine(type.element, other.element))
    if not isinstance(type, TensorType) or not isinstance(other, TensorType):
        return type
    return TensorType(**{name: _refine_field(field, getattr(other, name)) for name, field in vars(type).items()})


def _refine_field(field: Any, other: Any) -> Any:
    if isinstance(field, tuple) and other is not None and len(field) == len(other):
        return tuple(map(_refine_field, field, other))
    return other if field is None else field


def common(a: Type, b: Type) -> Type:
    """All that holds of a value that has one type or the other."""
    if not isinstance(a, TensorType) or not isinstance(b, TensorType):
        return a if a == b else TENSOR
    return TensorType(**{name: _common_field(field, getattr(b, name)) for name, field in vars(a).items()})


def _common_field(a: Any, b: Any) -> Any:
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        return tuple(map(_common_field, a, b))
    return a if a is not None and b is not None and a == b else None


def implies(known: Type, wanted: Type) -> bool:
    """Whether every value of type `known` has type `wanted`."""
    if isinstance(known, TensorType) and isinstance(wanted, TensorType):
        return all(_field_implies(getattr(known, name), field) for name, field in vars(wanted).items())
    return known == wanted


def _field_implies(known: Any, wanted: Any) -> bool:
    if wanted is None or known is None:
        return wanted is None
    if isinstance(wanted, tuple):
        return len(known) == len(wanted) and all(map(_field_implies, known, wanted))
    return bool(known == wanted)


def without_requires_grad(type: Type, flag: bool | None = None) -> Type:
    """`type`, leaving `requires_grad` out: wherever it is `flag`, or by default everywhere."""
    if isinstance(type, TupleType):
        return TupleType(tuple(without_requires_grad(element, flag) for element in type.elements))
    if isinstance(type, TensorType) and flag in (None, type.requires_grad):
        return replace(type, requires_grad=None)
    return type
