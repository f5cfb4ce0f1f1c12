"""The calls that a saved model must take besides those that were captured.

torch.export fixes a size of 1, and assumes that a dynamic size is at least 2. A live model captures again when a call
crosses that line. A saved one cannot, so both sides of it are captured before it is saved. A size of 2 can be
apart too, since `x[1:]` makes a 1 of it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_MOST_COMBINED = 3  # Each combination may cost a capture. Of more sizes, each changes alone and then all together.


def neighbouring_calls(
    traced: Sequence[Any], leaves: Sequence[Any], may_vary: Sequence[Collection[int]], bounds: Mapping[int, int]
) -> Iterator[list[Any]]:
    """A call's `leaves` with each size that is dynamic, or is 1 or 2 on an axis that `may_vary`, made large, 1 or 2.

    `traced` are the inputs as the capture saw them. Sizes change together if they are one symbol, or are equal and on
    the same axis. `bounds` has the most for some axes.
    """
    shapes = [x.shape for x in leaves if isinstance(x, np.ndarray)]
    groups: dict[Hashable, set[tuple[int, int]]] = {}
    for place, (x, shape, axes) in enumerate(zip(traced, shapes, may_vary, strict=True)):
        for axis in axes:
            symbol = None if isinstance(x.shape[axis], int) else x.shape[axis].node.expr
            if is_dynamic := symbol is not None and not symbol.is_number:
                groups.setdefault(symbol, set()).add((place, axis))
            if is_dynamic or shape[axis] in (1, 2):
                groups.setdefault((axis, shape[axis], is_dynamic), set()).add((place, axis))
    sizes = _merged(groups.values())
    own = [shapes[place][axis] for place, axis in map(min, sizes)]
    limits = [min(bounds.get(axis, math.inf) for _, axis in group) for group in sizes]
    for chosen in _combinations(own):
        if all(size == first or size <= limit for size, first, limit in zip(chosen, own, limits, strict=True)):
            changed = [list(shape) for shape in shapes]
            for group, size in zip(sizes, chosen, strict=True):
                for place, axis in group:
                    changed[place][axis] = size
            yield [np.empty_like(x, shape=changed.pop(0)) if isinstance(x, np.ndarray) else x for x in leaves]


def _combinations(own: Sequence[int]) -> Iterator[Sequence[int]]:
    """The large sizes come first, since their capture usually takes a size of 2 as well."""
    choices = [(max(size, 3), 1, 2) for size in own]
    if len(own) <= _MOST_COMBINED:
        yield from itertools.product(*choices)
        return
    for together in zip(*choices, strict=True):
        yield from ((*own[:place], size, *own[place + 1 :]) for place, size in enumerate(together))
        yield together


def _merged(groups: Collection[set[tuple[int, int]]]) -> list[set[tuple[int, int]]]:
    merged: list[set[tuple[int, int]]] = []
    for group in groups:
        joined = group.union(*(other for other in merged if other & group))
        merged = [*(other for other in merged if not other & group), joined]
    return merged
