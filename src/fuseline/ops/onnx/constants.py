"""Operators that make a tensor from attributes, shapes and scalars."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.onnx_dtypes import dtype_of
from fuseline.ir.types import FLOAT32, FLOAT64, FLOATS, INT64
from fuseline.ops.composites.ranges import range_length
from fuseline.ops.onnx.casts import Narrow, from_array
from fuseline.ops.onnx.define import Ints, onnx, scalar, size_of
from fuseline.prims.define import Array
from fuseline.trace import Tensor


@onnx("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Tensor | Narrow:
    if value_string is not None or value_strings is not None:
        raise UnsupportedError("tensors of strings are not supported")
    forms = (value, None), (sparse_value, None), (value_float, FLOAT32), (value_floats, FLOAT32)
    for given, dtype in (*forms, (value_int, INT64), (value_ints, INT64)):
        if given is not None:
            return from_array(np.asarray(given, dtype))
    raise OperandError("the constant has no value")


@onnx("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    return t.broadcast_to(t.constant(0.0) if value is None else scalar(t.constant(value)), t.to_dims(shape))


@onnx("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return t.from_dims(x.shape[start:end])


@onnx("Size")
def size(x: Tensor) -> Tensor:
    return t.from_dims(x.size)


@onnx("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    diagonal = t.equal(t.positions(x.shape, 0) + k, t.positions(x.shape, 1))
    return t.cast(diagonal, x.dtype if dtype is None else dtype_of(dtype))


@onnx("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype = start.dtype
    if dtype in FLOATS:
        start, limit, delta = (t.widen(scalar(x)) for x in (start, limit, delta))
        steps = t.ceil(t.cast(limit - start, FLOAT64) / t.cast(delta, FLOAT64))
        t.require_all(steps < dims.LARGEST_SIZE, "the range is too large, or its step is zero")
        count = t.bind_size(t.cast(t.maximum(steps, 0), INT64), "count")
        return t.cast(t.iota(count, start.dtype) * delta + start, dtype)
    step = size_of(delta)
    ramp = t.iota(range_length(size_of(start), size_of(limit), step), dtype)
    ramp = ramp if step == 1 else ramp * scalar(delta)
    return ramp if size_of(start) == 0 else ramp + scalar(start)
