"""The weights of Winograd's method. `ops/composites/winograd.py` has the rest of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fuseline import system
from fuseline.weights.pairs import paired_weights

if TYPE_CHECKING:
    from fuseline.prims.define import Array

TILE, PATCH = 2, 4  # The side of a tile of outputs, and of the inputs that it reads.
POINTS = PATCH * PATCH
WEIGHT_MATRIX = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_FILTERS_AT_ONCE = 1536  # More would wake BLAS's threads, which then spin.


def transform(weight: Array, is_for_pairs: bool) -> tuple[Array, ...]:
    """A weight as its form takes it. Nothing, if it must be applied directly."""
    if not can_be_transformed(weight):
        return ()
    if is_for_pairs:
        return (paired_weights(weight),)
    return winograd_weights(plain := weight.transpose(3, 2, 0, 1)), plain


def can_be_transformed(weight: Array) -> bool:
    """For (*taps, in, out). Sums of taps, of up to 2.25 times the largest, must be finite.

    No tap may be all zeros, as in a masked convolution, since its input would cancel only up to rounding.
    """
    taps = (weight[tap] for tap in np.ndindex(weight.shape[:-2]))
    return all(tap[0].any() or tap.any() for tap in taps) and bool(np.maximum(weight.max(), -weight.min()) < 1e38)


@np.errstate(all="ignore")
def winograd_weights(weight: Array) -> Array:
    """(out, in, 3, 3) to (points, in, out). They are worked out in float64, a cacheful at a time, and then rounded."""
    matrix, filters = np.kron(WEIGHT_MATRIX, WEIGHT_MATRIX), weight.reshape(-1, 9)
    transformed = np.frombuffer(system.allocate_bytes(weight.nbytes // 9 * POINTS), weight.dtype).reshape(POINTS, -1)
    for first in range(0, len(filters), _FILTERS_AT_ONCE):
        some = slice(first, first + _FILTERS_AT_ONCE)
        transformed[:, some] = matrix @ filters[some].astype(np.float64).T
    return transformed.reshape(POINTS, *weight.shape[:2]).swapaxes(1, 2)
