"""The calls that a saved model must take besides those that were captured.

torch.export fixes a size of 1, and assumes that a dynamic size is at least 2. A live model captures again when a call
crosses that line. A saved one cannot, so both sides of it are captured before it is saved.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

_MOST_COMBINED = 3  # Each combination costs a capture. Of more sizes, each changes alone and then all together.


def neighbouring_calls(
    traced: Sequence[Any], leaves: Sequence[Any], may_vary: Sequence[Collection[int]]
) -> Iterator[list[Any]]:
    """A call's `leaves` with some dynamic sizes made 1, and some sizes of 1 on axes that `may_vary` made 2.

    `traced` are the inputs as the capture saw them. Sizes change together if they are one symbol, or are equal and on
    the same axis.
    """
    shapes = [x.shape for x in leaves if isinstance(x, np.ndarray)]
    groups: dict[Hashable, set[tuple[int, int]]] = {}
    for place, (x, shape, axes) in enumerate(zip(traced, shapes, may_vary, strict=True)):
        for axis in axes:
            symbol = None if isinstance(x.shape[axis], int) else x.shape[axis].node.expr
            if is_dynamic := symbol is not None and not symbol.is_number:
                groups.setdefault(symbol, set()).add((place, axis))
            if is_dynamic or shape[axis] == 1:
                groups.setdefault((axis, shape[axis]), set()).add((place, axis))
    sizes = _merged(groups.values())
    counts = range(1, len(sizes) + 1) if len(sizes) <= _MOST_COMBINED else (1, len(sizes))
    for chosen in (chosen for count in counts for chosen in itertools.combinations(sizes, count)):
        changed = [list(shape) for shape in shapes]
        for place, axis in itertools.chain(*chosen):
            changed[place][axis] = 2 if shapes[place][axis] == 1 else 1
        yield [np.empty_like(x, shape=changed.pop(0)) if isinstance(x, np.ndarray) else x for x in leaves]


def _merged(groups: Collection[set[tuple[int, int]]]) -> list[set[tuple[int, int]]]:
    merged: list[set[tuple[int, int]]] = []
    for group in groups:
        joined = group.union(*(other for other in merged if other & group))
        merged = [*(other for other in merged if not other & group), joined]
    return merged
