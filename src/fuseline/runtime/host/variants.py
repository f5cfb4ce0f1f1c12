"""A partition's code for one form of its arguments, by which of their numbers are compiled in."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from fuseline.lower.replan import CannotLower, NodeByNode, Replan
from fuseline.prims.define import Array
from fuseline.runtime.function import Function, Version

_MOST_REFUSALS = 64


class Variant:
    """The versions for one form and one choice of constant numbers."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._refusals: dict[Hashable, Replan] = {}  # So that a fallback does not cost a lowering on each call.

    def call(self, arrays: Sequence[Array]) -> tuple[Version, Any]:
        if found := self._function.run(arrays):
            return found
        types = tuple([(x.dtype, x.shape or x.tobytes()) for x in arrays])
        if refusal := self._refusals.get(types):
            raise refusal.with_traceback(None)
        try:
            return self._function.call(arrays)
        except (CannotLower, NodeByNode) as signal:
            if len(self._refusals) >= _MOST_REFUSALS:
                self._refusals = {}
            self._refusals[types] = signal
            raise


class Family:
    """The variants for one form. Each is keyed by the numbers that it has compiled in, with None for those passed."""

    def __init__(self, count: int, most_values: int) -> None:
        self._most_values = most_values
        self.variants: dict[Hashable, Variant] = {}
        self._seen: list[set[Hashable]] = [set() for _ in range(count)]
        self._generations: list[tuple[int, ...]] = [()]  # The places that were passed, as more were seen to vary.

    @staticmethod
    def key(numbers: Sequence[float], passed: Sequence[int]) -> tuple[Hashable, ...]:
        # Text tells -0.0 from 0.0, and lets NaN equal itself.
        return tuple([None if place in passed else n if type(n) is int else repr(n) for place, n in enumerate(numbers)])

    def find(self, numbers: Sequence[float]) -> tuple[Variant | None, tuple[int, ...]]:
        """The variant for these numbers if there is one, and the places of those that it takes as inputs."""
        for passed in self._generations:
            if variant := self.variants.get(self.key(numbers, passed)):
                return variant, passed
        for seen, number in zip(self._seen, self.key(numbers, passed), strict=True):
            seen.add(number)
        varying = tuple(place for place, seen in enumerate(self._seen) if len(seen) > self._most_values)
        if varying != passed:
            self._generations.append(varying)
        return None, varying
