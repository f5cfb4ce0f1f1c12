"""Choosing between forms whose costs depend on an image's symbolic sizes.

Calls fall into three classes, by the pixels that they bring. Each class is tuned for fixed sizes, whichever of its
calls comes first. A guard separates two classes only if no form serves both, so a model has at most three versions.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import TypeVar

from fuseline import trace as t
from fuseline.cpu.cost import Measure
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Symbol
from fuseline.ir.graph import Graph

Form = TypeVar("Form", bound=Hashable)

_SIDES, _SIDE_LIMITS = (64, 224, 640), (120, 380)  # What each class is tuned for, and where the next one starts.
_BATCHES, _BATCH_LIMITS = (1, 4, 32), (3, 12)  # The same, where only the batch varies.
# A form that loses less than this share of the cycles, and this many more, is not worth another compilation.
_TOLERANCE, _SLACK = 0.05, 100_000


class SizeClasses:
    def __init__(self, graph: Graph) -> None:
        images = (value.shape for value in graph.inputs if len(value.shape) >= 4)
        shape = next((shape for shape in images if any(map(_is_unbounded, shape))), ())
        symbols = [size for size in shape if isinstance(size, Symbol) and _is_unbounded(size)]
        sides = [symbol for symbol in symbols if not symbol.is_batch]
        self._measures: list[Measure] = [without_class]
        self._is_beyond: list[Dim] = []  # For each class but the last, whether a call is in a later one.
        if sides:
            pixels = dims.product(symbols)
            self._measures = [partial(_measure, dict.fromkeys(sides, side)) for side in _SIDES]
            self._is_beyond = [dims.at_most(limit ** len(sides), pixels) for limit in _SIDE_LIMITS]
            # A large batch of small images has rows too short for the largest class's forms.
            self._is_beyond[1] *= dims.at_most(_SIDE_LIMITS[0] ** len(sides), dims.product(sides))
        elif symbols:
            self._measures = [partial(_measure, {symbols[0]: batch}) for batch in _BATCHES]
            self._is_beyond = [dims.at_most(limit, symbols[0]) for limit in _BATCH_LIMITS]

    @property
    def guards(self) -> set[Dim]:
        """Every condition that `choose` may guard. Code that ignores one is slower, but still right."""
        return {*self._is_beyond, *(1 - is_beyond for is_beyond in self._is_beyond)}

    def choose(self, cycles: Callable[[Measure], Mapping[Form, float]]) -> Form:
        """The cheapest form, of those that `cycles` gives for any sizes. It may add guards to the current trace."""
        tables = [cycles(measure) for measure in self._measures]
        best = [min(table, key=table.__getitem__) for table in tables]

        def loss(form: Form) -> float:
            """In the class where `form` does worst, as a multiple of what is tolerated."""
            pairs = ((table[form], table[winner]) for table, winner in zip(tables, best, strict=True))
            return max((own - least) / (_TOLERANCE * least + _SLACK) for own, least in pairs)

        if loss(compromise := min(tables[0], key=loss)) <= 1:
            return compromise
        chosen = best[0]
        for is_beyond, form, following in zip(self._is_beyond, best, best[1:], strict=False):
            if form != following and t.decide(is_beyond):
                chosen = following
        return chosen


def _is_unbounded(size: Dim) -> bool:
    return isinstance(size, Symbol) and size.hint is not None and size.interval[1] == dims.LARGEST_SIZE


def _measure(values: Mapping[Symbol, int], size: Dim) -> int:
    return dims.nominal(size, {symbol: 1 for symbol in dims.symbols_of(size) if symbol.is_batch} | dict(values))


def without_class(size: Dim) -> int:
    """Where the input is no image, as for a sound's spectrogram, its nominal size says little of the image's."""
    if isinstance(size, int):
        return size
    is_guessed = any(_is_unbounded(symbol) and not symbol.is_batch for symbol in dims.symbols_of(size))
    return max(dims.for_one_sample(size), _SIDES[0] * is_guessed)
