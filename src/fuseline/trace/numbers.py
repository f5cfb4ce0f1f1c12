"""Ints, floats and bools of a script, to and from tensors."""

from __future__ import annotations

from fuseline.ir.objects import Item
from fuseline.ir.types import BOOL, FLOAT64, INT64, DType
from fuseline.trace.sizes import to_dims
from fuseline.trace.tensor import Tensor, as_tensor, cast
from fuseline.trace.views import Number


def dtype_of(x: Item) -> DType:
    if isinstance(x, Number):
        return x.dtype
    return BOOL if isinstance(x, bool) else FLOAT64 if isinstance(x, float) else INT64


def to_tensor(x: Item, dtype: DType) -> Tensor:
    return cast(as_tensor(x, dtype_of(x)), dtype)


def from_tensor(x: Tensor) -> Item:
    """The number that a tensor of rank 0 holds."""
    return to_dims(x)[0] if x.dtype == INT64 else Number(x.value)
