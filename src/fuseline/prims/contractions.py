"""Matrix products and convolutions."""

from __future__ import annotations

import numpy as np

from fuseline.ir.dims import Dim, Shape
from fuseline.ir.graph import Value
from fuseline.ir.types import BOOL, TensorType
from fuseline.prims import movement
from fuseline.prims.define import Array, common_dtype, common_shape, expect, primitive
from fuseline.prims.elementwise import widen
from fuseline.prims.movement import Sizes


def _matmul_type(a: Value, b: Value) -> TensorType:
    fits = min(len(a.shape), len(b.shape)) >= 2 and a.shape[-1] == b.shape[-2] and a.dtype != BOOL
    expect(fits, f"cannot multiply {a.dtype} matrices of shapes {a.shape} and {b.shape}")
    return TensorType(common_dtype(a, b), (*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


@primitive("matmul", _matmul_type)
def matmul(a: Array, b: Array) -> Array:
    """Leading axes broadcast."""
    return np.asarray(np.matmul(widen(a), widen(b)), a.dtype)


def window_count(size: Dim, kernel: Dim, stride: int, dilation: int, padding: Dim) -> Dim:
    return (size + padding - dilation * (kernel - 1) - 1) // stride + 1


def conv_shape(
    x: Shape, weight: Shape, strides: Sizes, dilations: Sizes, before: Shape, after: Shape, groups: int
) -> Shape:
    fits = len(x) == len(weight) == len(strides) + 2 and x[-1] == weight[-2] * groups
    expect(fits and weight[-1] % groups == 0, f"cannot convolve {x} with {weight} in {groups} groups")
    paddings = [low + high for low, high in zip(before, after, strict=True)]
    return x[0], *map(window_count, x[1:-1], weight, strides, dilations, paddings), weight[-1]


@primitive(
    "conv", lambda x, weight, **attrs: TensorType(common_dtype(x, weight), conv_shape(x.shape, weight.shape, **attrs))
)
def conv(x: Array, weight: Array, strides: Sizes, dilations: Sizes, before: Sizes, after: Sizes, groups: int) -> Array:
    """Channels last: `x` is (batch, *spatial, in) and `weight` is (*kernel, in / groups, out). Padding is zeros."""
    *kernel, depth, channels = weight.shape
    padded = movement.pad(widen(x), np.zeros(()), (0, *before, 0), (0, *after, 0))
    counts = tuple(map(window_count, padded.shape[1:-1], kernel, strides, dilations, [0] * len(kernel)))
    windows = movement.window(padded, tuple(range(1, x.ndim - 1)), counts, tuple(kernel), strides, dilations)  # type: ignore[arg-type]
    pixels, span = int(np.prod(windows.shape[: x.ndim - 1])), depth * int(np.prod(kernel))
    rows = windows.reshape(pixels, groups, span).transpose(1, 0, 2)
    columns = np.moveaxis(widen(weight), -2, 0).reshape(span, groups, channels // groups).transpose(1, 0, 2)
    return np.asarray((rows @ columns).transpose(1, 0, 2).reshape(*windows.shape[: x.ndim - 1], channels), x.dtype)
