"""Winograd's minimal filtering for 3x3 convolutions (Lavin and Gray, 2016), over channels-last tensors.

A tile of `size` x `size` outputs is a transform of the inputs, one product for each pair of points in place of nine
for each output, and a transform back. The matrices come from interpolating a polynomial at `POINTS` and at infinity.
"""

from __future__ import annotations

import numpy as np
from numpy.polynomial import polynomial

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Shape
from fuseline.prims.define import Array
from fuseline.trace import Tensor, composite

# By tile size. Points near 1 in magnitude keep the matrices' entries small, and so the rounding error.
POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}


def _others(size: int, point: float) -> list[float]:
    return [other for other in POINTS[size] if other != point]


def input_matrix(size: int) -> Array:
    rows = [[*polynomial.polyfromroots(_others(size, point)), 0] for point in POINTS[size]]
    return np.array([*rows, polynomial.polyfromroots(POINTS[size])])


def weight_matrix(size: int) -> Array:
    scales = [np.prod([point - other for other in _others(size, point)]) for point in POINTS[size]]
    return np.vstack([np.vander(POINTS[size], 3, increasing=True) / np.array(scales)[:, None], [0, 0, 1]])


def output_matrix(size: int) -> Array:
    return np.vstack([np.vander(POINTS[size], size, increasing=True), np.eye(size)[-1]]).T


def _both_axes(matrix: Array, x: Tensor) -> Tensor:
    return t.constant(np.kron(matrix, matrix), x.dtype) @ x


@np.errstate(all="ignore")
def winograd_weights(weight: Array, size: int) -> Array:
    """(3, 3, in, out) to (points, in, out). Each input channel's are worked out in float64 and then rounded."""
    matrix, (*_, inputs, outputs) = np.kron(weight_matrix(size), weight_matrix(size)), weight.shape
    transformed = np.empty((len(matrix), inputs, outputs), weight.dtype)
    for channel in range(inputs):  # All at once, float64 would take three times the result's memory.
        transformed[:, channel] = matrix @ weight[:, :, channel].reshape(9, outputs)
    return transformed


@composite
def winograd_input(x: Tensor, *, size: int, before: Shape, tiles: Shape) -> Tensor:
    """(batch, height, width, channels) to (points, batch, *tiles, channels)."""
    after = [count * size + 2 - low - extent for count, low, extent in zip(tiles, before, x.shape[1:3], strict=True)]
    padded = t.pad(x, (0, *before, 0), (0, *after, 0))
    shape = (x.shape[0], *tiles, x.shape[3])
    patches = t.transpose(t.windows(padded, (1, 2), (size + 2,) * 2, (size,) * 2, (1, 1)), (4, 5, 0, 1, 2, 3))
    transformed = _both_axes(input_matrix(size), t.reshape(patches, [(size + 2) ** 2, dims.product(shape)]))
    return t.reshape(transformed, [(size + 2) ** 2, *shape])


@composite
def winograd_output(products: Tensor, *, size: int, extent: Shape) -> Tensor:
    """(points, batch, *tiles, channels) to (batch, *extent, channels)."""
    points, batch, down, across, channels = products.shape
    pixels = _both_axes(output_matrix(size), t.reshape(products, [points, dims.product(products.shape[1:])]))
    tiled = t.transpose(t.reshape(pixels, [size, size, *products.shape[1:]]), (2, 3, 0, 4, 1, 5))
    whole = t.reshape(tiled, [batch, down * size, across * size, channels])
    return t.strided_slice(whole, {1: (0, 1, extent[0]), 2: (0, 1, extent[1])})


def winograd_products(spread: Tensor, weights: Tensor) -> Tensor:
    """(points, batch, *tiles, in) and (points, in, out) to (points, batch, *tiles, out)."""
    rows = t.emit("reshape", spread, shape=(spread.shape[0], dims.product(spread.shape[1:-1]), spread.shape[-1]))
    return t.emit("reshape", rows @ weights, shape=(*spread.shape[:-1], weights.shape[-1]))


@composite
def winograd_conv(x: Tensor, weights: Tensor, *, size: int, before: Shape, extent: Shape) -> Tensor:
    """All three steps."""
    spread = winograd_input(x, size=size, before=before, tiles=tuple(dims.ceil_divide(n, size) for n in extent))
    return winograd_output(winograd_products(spread, weights), size=size, extent=extent)
