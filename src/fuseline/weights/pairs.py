"""The weights of a convolution by pairs of outputs. `ops/composites/pairs.py` has the method."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fuseline.ir import dims
from fuseline.ir.dims import Dim

if TYPE_CHECKING:
    from fuseline.prims.define import Array

PIECE = 3  # Taps.


class Term(NamedTuple):
    """One product: a signed sum of a piece's inputs, times a sum of its taps."""

    inputs: tuple[int, ...]
    taps: tuple[float, ...]


# For a piece of so many taps, what it adds to each point.
TERMS: dict[int, dict[int, Term]] = {
    0: {},
    1: {0: Term((1, 0), (1,)), 3: Term((0, 1), (1,))},
    2: {0: Term((1, -1, 0), (1, 0)), 1: Term((0, 1, 0), (1, 1)), 3: Term((0, -1, 1), (0, 1))},
    3: {
        0: Term((1, 0, -1, 0), (1, 0, 0)),
        1: Term((0, 1, 1, 0), (0.5, 0.5, 0.5)),
        2: Term((0, -1, 1, 0), (0.5, -0.5, 0.5)),
        3: Term((0, -1, 0, 1), (0, 0, 1)),
    },
}


class Slots:
    """The order of the products for `taps` taps: by point, and then by piece. `starts` ends with their number."""

    def __init__(self, taps: int) -> None:
        self.whole, self.rest = divmod(taps, PIECE)
        self.starts = [0]
        for point in TERMS[PIECE]:
            self.starts.append(self.starts[-1] + self.whole + (point in TERMS[self.rest]))

    def of_tap(self, tap: Dim) -> Dim:
        """Where `paired_weights` has a tap as it was. The middle ones follow the products' weights, last first."""
        piece, place = tap // PIECE, tap % PIECE
        later = dims.choose(dims.less(place, 2), self.starts[-1] + self.whole - 1 - piece, self.starts[-2] + piece)
        return dims.choose(dims.less(place, 1), piece, later)


def paired_weights(weight: Array) -> Array:
    """(*others, taps, in, out) to (slots, *others, in, out)."""
    taps = np.moveaxis(weight, -3, 0).copy()
    slots = Slots(len(taps))
    paired = np.empty((slots.starts[-1] + slots.whole, *taps.shape[1:]), weight.dtype)
    for piece, first in enumerate(range(0, len(taps), PIECE)):
        some = taps[first : first + PIECE]
        for point, term in TERMS[len(some)].items():
            parts = [
                tap if factor == 1 else tap * factor for tap, factor in zip(some, term.taps, strict=True) if factor
            ]
            paired[slots.starts[point] + piece] = sum(parts[1:], parts[0])
    paired[slots.starts[-1] :] = taps[1::PIECE][: slots.whole][::-1]
    return paired
