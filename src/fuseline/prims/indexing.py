"""Reading and writing at positions that come from data.

Index tensors broadcast together and stand for consecutive axes from `axis` on, as in NumPy's `x[:, i, j]`. A negative
index counts from the end, and one that is out of range is an error.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fuseline.errors import RunError
from fuseline.ir.graph import Value
from fuseline.ir.types import INT64, TensorType
from fuseline.prims.define import Array, common_dtype, common_shape, expect, primitive

COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
# Added to a negative index that must not wrap, to put it out of range. The error message subtracts it again.
OUT_OF_REACH = -(2**62)


def _gather_type(x: Value, *indices: Value, axis: int) -> TensorType:
    expect(common_dtype(*indices) == INT64, "indices must be int64")
    expect(axis + len(indices) <= len(x.shape), f"too many indices for shape {x.shape}")
    picked = common_shape(*(index.shape for index in indices))
    return TensorType(x.dtype, x.shape[:axis] + picked + x.shape[axis + len(indices) :])


def _key(x: Array, indices: tuple[Array, ...], axis: int) -> tuple[Any, ...]:
    for index, size in zip(np.broadcast_arrays(*indices), x.shape[axis:], strict=False):
        wrong = index[(index < -size) | (index >= size)]
        if wrong.size:
            culprit = wrong[0] - OUT_OF_REACH if wrong[0] < OUT_OF_REACH else wrong[0]
            raise RunError(f"index {culprit} is out of range for an axis of size {size}")
    return (*[slice(None)] * axis, *indices, ...)


@primitive("gather", _gather_type)
def gather(x: Array, *indices: Array, axis: int) -> Array:
    return np.asarray(x[_key(x, indices, axis)])


def _scatter_type(x: Value, updates: Value, *indices: Value, axis: int, combine: str) -> TensorType:
    expected = _gather_type(x, *indices, axis=axis).shape
    expect(updates.shape == expected, f"updates have shape {updates.shape}, but the indices pick {expected}")
    expect(combine == "replace" or combine in COMBINERS, f"cannot combine updates by '{combine}'")
    return TensorType(common_dtype(x, updates), x.shape)


@primitive("scatter", _scatter_type)
def scatter(x: Array, updates: Array, *indices: Array, axis: int, combine: str) -> Array:
    """Updates apply in row-major order, so with `replace` the last of several at one position wins."""
    result = x.copy()
    if combine == "replace":
        result[_key(x, indices, axis)] = updates
    else:
        COMBINERS[combine].at(result, _key(x, indices, axis), updates)
    return result
