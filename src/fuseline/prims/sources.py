"""Primitives that make a tensor from nothing but attributes."""

from __future__ import annotations

import numpy as np

from fuseline.ir.dims import Dim, Shape
from fuseline.ir.graph import Value
from fuseline.ir.sealed import Contents, opened
from fuseline.ir.types import INT64, UINT64, TensorType
from fuseline.prims.define import ORDERED, Array, primitive


@primitive("constant", lambda value: TensorType(value.dtype, value.shape))
def constant(value: Array) -> Array:
    return value


@primitive("dims", lambda values, shape: TensorType(INT64, shape))
def dims(values: Shape, shape: tuple[int, ...]) -> Array:
    """Dimension expressions, as the elements of a small tensor."""
    return np.array(values, INT64).reshape(shape)


@primitive("iota", lambda size: TensorType(INT64, (size,)))
def iota(size: Dim) -> Array:
    return np.arange(size, dtype=INT64)  # type: ignore[arg-type]


@primitive("entropy", lambda stream="": TensorType(UINT64, ()), ORDERED)
def entropy(stream: str = "") -> Array:
    """64 fresh random bits each time that it runs, from which random operators hash their values.

    `stream` names their source, as `random_streams.py` describes.
    """
    return np.asarray(np.random.default_rng().integers(2**64, dtype=np.uint64))


def constant_of(value: Value) -> Array | None:
    """The array that `value` holds, if it is a constant. A sealed weight is opened for it."""
    array: Array | None = opened(contents_of(value))
    return array


def contents_of(value: Value) -> Contents | None:
    """As `constant_of`, but a sealed weight stays so."""
    node = value.node
    return node.attrs["value"] if node is not None and node.kind == "fsl::constant" else None
