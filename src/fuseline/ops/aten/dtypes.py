"""PyTorch's dtypes, and its rules for promoting them."""

from __future__ import annotations

import functools
from typing import Any

import ml_dtypes
import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import types
from fuseline.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, DType
from fuseline.trace import Tensor, views
from fuseline.trace.views import COMPLEX64, COMPLEX128, PART_OF, Number

SCALAR_TYPES: dict[int, DType] = {
    0: types.UINT8,
    1: types.INT8,
    2: types.INT16,
    3: types.INT32,
    4: INT64,
    5: FLOAT16,
    6: FLOAT32,
    7: FLOAT64,
    9: COMPLEX64,
    10: COMPLEX128,
    11: BOOL,
    15: BFLOAT16,
    27: types.UINT16,
    28: types.UINT32,
    29: types.UINT64,
}
_DEFAULTS = (BOOL, INT64, FLOAT32, COMPLEX64)  # By category.


def from_scalar_type(code: int | DType) -> DType:
    if isinstance(code, np.dtype):
        return code
    if code not in SCALAR_TYPES:
        raise UnsupportedError(f"tensors of PyTorch's ScalarType {code} are not supported")
    return SCALAR_TYPES[code]


def to_scalar_type(dtype: DType) -> int:
    return next(code for code, other in SCALAR_TYPES.items() if other == dtype)


def category(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    return 0 if dtype == BOOL else 1 if dtype in INTEGERS else 2 if dtype in FLOATS else 3


def dtype_of(x: Any) -> DType:
    """A tensor's dtype, or the one that a tensor made from this number would have."""
    if isinstance(x, Tensor):
        return _DEFAULTS[category(x.dtype)] if isinstance(x, Number) else x.dtype
    return _DEFAULTS[0 if isinstance(x, bool) else 2 if isinstance(x, float) else 3 if isinstance(x, complex) else 1]


def promote_types(a: DType, b: DType) -> DType:
    low, high = sorted((a, b), key=category)
    if high in PART_OF and low == FLOAT64:
        return COMPLEX128
    if a == b or category(low) < category(high):
        return high
    if {a, b} == {FLOAT16, BFLOAT16}:
        return FLOAT32
    return np.promote_types(a, b) if a in INTEGERS else max(a, b, key=lambda dtype: dtype.itemsize)


def result_type(*operands: Any) -> DType:
    """Tensors with axes outrank those without, which outrank numbers. A lower rank counts only by its category."""
    ranks: list[list[DType]] = [[], [], []]
    for x in operands:
        ranks[0 if not isinstance(x, Tensor) or isinstance(x, Number) else 2 if x.rank else 1].append(dtype_of(x))
    result, *higher = (functools.reduce(promote_types, dtypes) for dtypes in ranks if dtypes)
    for dtype in higher:
        if category(dtype) >= category(result):
            result = dtype
        elif dtype in FLOATS:
            result = COMPLEX128 if dtype == FLOAT64 else COMPLEX64
    return result


def floating(dtype: DType) -> DType:
    return dtype if category(dtype) >= 2 else FLOAT32


def widened(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in (FLOAT16, BFLOAT16) else dtype


def convert(x: Any, dtype: DType) -> Tensor:
    """A tensor or number as a tensor of `dtype`. A complex one that becomes real keeps its real part."""
    if isinstance(x, complex):
        x = views.from_parts(t.constant(x.real, FLOAT64), t.constant(x.imag, FLOAT64))
    elif isinstance(x, (bool, int, float)):
        x = t.constant(np.asarray(x))
    return _cast(t.as_tensor(x, INT64), dtype)


def _cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype == dtype:
        return x
    if dtype in PART_OF:
        return views.from_parts(*(t.cast(part, PART_OF[dtype]) for part in views.parts(x)))
    if x.dtype in PART_OF:
        real, imaginary = views.parts(x)
        return t.cast(real, BOOL) | t.cast(imaginary, BOOL) if dtype == BOOL else t.cast(real, dtype)
    return t.cast(x, dtype)


def float_limits(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def require_float(*tensors: Tensor) -> None:
    for x in tensors:
        if x.dtype not in FLOATS:
            raise OperandError(f"expected a floating-point tensor, but got {x.dtype}")
