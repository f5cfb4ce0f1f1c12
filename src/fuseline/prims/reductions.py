"""Primitives that work along axes: reduce, scan and sort."""

from __future__ import annotations

import numpy as np

from fuseline.ir.dims import Dim
from fuseline.ir.graph import Value
from fuseline.ir.types import BOOL, FLOAT64, FLOATS, INT64, DType, TensorType
from fuseline.prims.define import Array, Axes, expect, primitive, replace_axes
from fuseline.prims.elementwise import widen
from fuseline.prims.indexing import COMBINERS


def identity_of(combine: str, dtype: DType) -> float:
    """The identity element of `combine`, which is also the result of reducing an empty axis."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    if dtype in FLOATS:
        return -np.inf if combine == "max" else np.inf
    if dtype == BOOL:
        return combine == "min"
    return int(np.iinfo(dtype).min if combine == "max" else np.iinfo(dtype).max)


def _check(x: Value, combine: str) -> None:
    expect(combine in COMBINERS and (x.dtype != BOOL or combine in ("max", "min")), f"cannot {combine} {x.dtype}")


def _reduce_type(x: Value, combine: str, axes: Axes) -> TensorType:
    _check(x, combine)
    return TensorType(x.dtype, replace_axes(x.shape, dict.fromkeys(axes, 1)))


@primitive("reduce", _reduce_type)
def reduce(x: Array, combine: str, axes: Axes) -> Array:
    """The reduced axes stay, with size 1."""
    wide = x.astype(FLOAT64) if x.dtype in FLOATS else x
    total = COMBINERS[combine].reduce(wide, axes, wide.dtype, keepdims=True, initial=identity_of(combine, x.dtype))
    return np.asarray(total, x.dtype)


def _scan_type(x: Value, combine: str, axis: int) -> TensorType:
    _check(x, combine)
    return TensorType(x.dtype, x.shape)


@primitive("scan", _scan_type)
def scan(x: Array, combine: str, axis: int) -> Array:
    """Running totals, each including its own element."""
    wide = x.astype(FLOAT64) if x.dtype in FLOATS else x
    return np.asarray(COMBINERS[combine].accumulate(wide, axis, wide.dtype), x.dtype)


def _argsort_type(x: Value, descending: bool, count: Dim | None = None) -> TensorType:
    return TensorType(INT64, x.shape if count is None else replace_axes(x.shape, {len(x.shape) - 1: count}))


@primitive("argsort", _argsort_type)
def argsort(x: Array, descending: bool, count: int | None = None) -> Array:
    """The stable order along the last axis, or its first `count` positions. NaN is the largest value."""
    if descending:
        order = x.shape[-1] - 1 - np.argsort(widen(x)[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(widen(x), kind="stable")
    return np.asarray(order[..., :count], INT64)
