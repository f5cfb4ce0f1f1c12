"""What the compiler asks of a constant's values."""

from __future__ import annotations

from collections.abc import Container, Hashable
from typing import TYPE_CHECKING

import numpy as np

from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, DType
from fuseline.prims.elementwise import widen

if TYPE_CHECKING:
    from fuseline.prims.define import Array

_COMPARED_BYTES = 1 << 16  # Larger constants are equal only if they are the same memory, so weights are never read.


def identity(array: Array) -> Hashable:
    contents = array.tobytes() if array.nbytes <= _COMPARED_BYTES else (array.ctypes.data, array.strides)
    return array.dtype, array.shape, contents


def have_one_identity(first: Array, second: Array) -> bool:
    return identity(first) == identity(second)


def common_value(array: Array, among: Container[float] | None = None) -> float | None:
    """The value of every element, if they all have the same bits, and it is `among` those that matter."""
    if array.size == 0:
        return None
    if array.size > 1:
        bits = array.view(f"u{array.itemsize}")
        if bits.flat[0] != bits.flat[-1] or not np.all(bits == bits.flat[0]):
            return None
    value: float = array.item(0)
    return value if among is None or value in among else None


def is_one_unsigned_value(array: Array) -> bool:
    return (value := common_value(array)) is not None and value >= 0


def is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


def is_positive(array: Array) -> bool:
    """And finite."""
    return bool(np.all((array > 0) & np.isfinite(array)))


def is_below_infinity(array: Array) -> bool:
    return bool(np.all(widen(array) < np.inf))


def is_within(array: Array, limit: float) -> bool:
    return bool(np.all(abs(array) < limit))


def is_as_finite(array: Array, other: Array) -> bool:
    return bool(np.all(np.isfinite(array) >= np.isfinite(other)))


def narrowest_float(weight: Array) -> DType:
    """The smallest type that holds every element of a float32 weight exactly."""
    return next((dtype for dtype in (BFLOAT16, FLOAT16) if _is_exact(weight, dtype)), FLOAT32)


def _is_exact(weight: Array, dtype: DType) -> bool:
    # In pieces, so that an ordinary weight is turned down at once and a large one is never copied whole.
    with np.errstate(all="ignore"):
        pieces = np.nditer(weight, ["external_loop", "buffered"], buffersize=1 << 16)
        return all(np.array_equal(np.asarray(piece).astype(dtype).astype(FLOAT32), piece) for piece in pieces)
