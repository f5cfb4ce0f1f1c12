"""Winograd's minimal filtering F(2x2, 3x3) (Lavin and Gray, 2016), over channels-last tensors.

A 2x2 tile of outputs takes 16 products for each pair of channels, where a direct convolution takes 36. Larger tiles
would take fewer still, but their outputs depend on pixels outside their own windows, which cancel only up to rounding.
"""

from __future__ import annotations

import math

import numpy as np

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Shape
from fuseline.prims.define import Array
from fuseline.trace import Tensor, composite
from fuseline.weights.winograd import PATCH, POINTS, TILE

INPUT_MATRIX = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
OUTPUT_MATRIX = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])


def tile_counts(extent: Shape) -> Shape:
    return tuple(dims.ceil_divide(length, TILE) for length in extent)


def _both_axes(matrix: Array, x: Tensor) -> Tensor:
    return t.constant(np.kron(matrix, matrix), x.dtype) @ x


def _padding_after(x: Tensor, before: Shape, extent: Shape) -> Shape:
    return tuple(length + 2 - low - size for length, low, size in zip(extent, before, x.shape[1:3], strict=True))


@composite
def winograd_input(x: Tensor, *, before: Shape, extent: Shape) -> Tensor:
    """(batch, height, width, channels) to (points, batch, *tiles, channels), for a result of `extent` pixels."""
    tiles = tile_counts(extent)
    padded = t.pad(x, (0, *before, 0), (0, *_padding_after(x, before, tuple(TILE * count for count in tiles)), 0))
    shape = (x.shape[0], *tiles, x.shape[3])
    patches = t.transpose(t.windows(padded, (1, 2), (PATCH, PATCH), (TILE, TILE), (1, 1)), (4, 5, 0, 1, 2, 3))
    return t.reshape(_both_axes(INPUT_MATRIX, t.reshape(patches, [POINTS, dims.product(shape)])), [POINTS, *shape])


def winograd_products(patches: Tensor, transformed: Tensor) -> Tensor:
    """(points, batch, *tiles, in) and (points, in, out) to (points, batch, *tiles, out)."""
    rows = t.emit("reshape", patches, shape=(POINTS, dims.product(patches.shape[1:-1]), patches.shape[-1]))
    return t.emit("reshape", rows @ transformed, shape=(*patches.shape[:-1], transformed.shape[-1]))


@composite
def winograd_output(products: Tensor, x: Tensor, weight: Tensor, *, before: Shape, extent: Shape) -> Tensor:
    """(points, batch, *tiles, channels) to (batch, *extent, channels).

    The transforms can subtract an infinity from itself, so a result that is not finite is computed again directly.
    `weight` is only for that. It is (out, in, 3, 3), as in the model's file, so that it needs no copy.
    """
    _, batch, down, across, channels = products.shape
    pixels = _both_axes(OUTPUT_MATRIX, t.reshape(products, [POINTS, dims.product(products.shape[1:])]))
    tiled = t.transpose(t.reshape(pixels, [TILE, TILE, *products.shape[1:]]), (2, 3, 0, 4, 1, 5))
    whole = t.reshape(tiled, [batch, down * TILE, across * TILE, channels])
    y = t.strided_slice(whole, {1: (0, 1, extent[0]), 2: (0, 1, extent[1])})
    after = _padding_after(x, before, extent)
    direct = t.emit(
        "conv",
        x,
        t.transpose(weight, (2, 3, 1, 0)),
        strides=(1, 1),
        dilations=(1, 1),
        before=before,
        after=after,
        groups=1,
    )
    return t.where(abs(y) < math.inf, y, direct)


@composite
def winograd_conv(x: Tensor, transformed: Tensor, weight: Tensor, *, before: Shape, extent: Shape) -> Tensor:
    """All three steps."""
    products = winograd_products(winograd_input(x, before=before, extent=extent), transformed)
    return winograd_output(products, x, weight, before=before, extent=extent)
