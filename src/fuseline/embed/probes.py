"""Calls near a traced one that fail its guards, found by changing one size, or several that are equal."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import LARGEST_SIZE, Dim, Symbol
from fuseline.ir.graph import Graph
from fuseline.prims.control import BIND
from fuseline.trace.context import is_prologue
from fuseline.trace.folding import SMALL

_SMALL_SIZES = range(1, 34)
_LARGEST_PROBE = 2**20


class Need(IntEnum):
    """How much a library needs code for a kind of call."""

    REQUIRED = 0
    EMPTY = 1  # An input has no elements.
    UNUSUAL = 2  # An input's elements change, or one of several equal sizes does, as where it is broadcast.


class Probe(NamedTuple):
    moved: frozenset[Symbol]
    values: dict[Symbol, int]
    failed: frozenset[Dim]
    need: Need


class Symbols:
    """Where a traced graph's symbols come from. Its first `inputs` are the caller's, and the rest are state.

    No probe changes those that are `fixed`.
    """

    def __init__(self, graph: Graph, inputs: int, fixed: Collection[Symbol] = ()) -> None:
        self._inputs, self._fixed = inputs, frozenset(fixed)
        self.axes: dict[Symbol, list[tuple[int, int]]] = {}
        self.elements: dict[Symbol, tuple[int, int]] = {}
        for place, value in enumerate(graph.inputs):
            for axis, size in enumerate(value.shape):
                if isinstance(size, Symbol):
                    self.axes.setdefault(size, []).append((place, axis))
        for node in graph.nodes:
            if node.kind == BIND and is_prologue(node):
                place = graph.inputs.index(node.inputs[0])
                self.elements |= {symbol: (place, number) for number, symbol in enumerate(node.attrs["symbols"])}
        self.hints = {symbol: symbol.hint or 0 for symbol in (*self.axes, *self.elements)}

    def owner(self, symbol: Symbol) -> int:
        return (self.elements.get(symbol) or self.axes[symbol][0])[0]

    def probes(self, conditions: Sequence[Dim]) -> list[Probe]:
        """Those that fail the fewest conditions come first."""
        found = []
        for moved, need in self._moves({symbol for x in conditions for symbol in dims.symbols_of(x)}):
            touched = [x for x in conditions if dims.symbols_of(x) & moved]
            low, high = max(x.interval[0] for x in moved), min(x.interval[1] for x in moved)
            for value in _candidates(max(map(self.hints.__getitem__, moved)), high, touched):
                values = self.hints | dict.fromkeys(moved, value)
                if low <= value <= high and (failed := frozenset(x for x in touched if not dims.evaluate(x, values))):
                    is_empty = value == 0 and not moved.isdisjoint(self.axes)
                    found.append(Probe(moved, values, failed, max(need, Need.EMPTY) if is_empty else need))
        return sorted(found, key=lambda probe: (probe.need, len(probe.failed)))

    def _moves(self, involved: set[Symbol]) -> Iterator[tuple[frozenset[Symbol], Need]]:
        """Sizes that are equal in the example may well have to be, all of them or those that are alike."""
        moves: dict[frozenset[Symbol], Need] = {}
        for symbol in sorted(involved, key=str):
            is_state = self.owner(symbol) >= self._inputs
            if symbol in self.axes:
                equal = [x for x in self.axes if self.hints[x] == self.hints[symbol]]
                alike = [x for x in equal if (self.owner(x) >= self._inputs) == is_state]
                aligned = [x for x in alike if self.axes[x][0][1] == self.axes[symbol][0][1]]
                moves |= dict.fromkeys(map(frozenset, (aligned, alike, equal)), Need.REQUIRED)
                # A size of 1 broadcasts, which hides what it must otherwise be equal to.
                for other in sorted(set(self.hints.values())) if self.hints[symbol] == 1 else ():
                    moves[frozenset(x for x in self.axes if self.hints[x] in (1, other))] = Need.REQUIRED
            is_required = is_state and symbol in self.elements
            moves.setdefault(frozenset((symbol,)), Need.REQUIRED if is_required else Need.UNUSUAL)
        return ((moved - self._fixed, need) for moved, need in moves.items() if moved - self._fixed)

    def examples(self, traced: Sequence[t.Example], values: Mapping[Symbol, int]) -> list[t.Example]:
        """`traced` at other sizes. Only a small array's elements are ever looked at."""
        shapes = [list(example.array.shape) for example in traced]
        for symbol, axes in self.axes.items():
            for place, axis in axes:
                shapes[place][axis] = values[symbol]
        arrays = [
            np.resize(x.array, shape)
            if math.prod(shape) <= SMALL
            else np.broadcast_to(np.zeros((), x.array.dtype), shape)
            for x, shape in zip(traced, shapes, strict=True)
        ]
        for symbol, (place, number) in self.elements.items():
            arrays[place].flat[number : number + 1] = np.int64(values[symbol])
        return [replace(example, array=array) for example, array in zip(traced, arrays, strict=True)]


def _candidates(value: int, bound: float, conditions: Sequence[Dim]) -> list[int]:
    """A condition's answer changes beside one of its own numbers, as a rule."""
    stated = sorted({int(word) for condition in conditions for word in re.findall(r"\b\d+", str(condition))})
    near = [number + step for number in (value, *stated) for step in (1, -1, 0)]
    sizes = [2 * value, 1, *near, *_SMALL_SIZES, value // 2, *(2**power for power in range(6, 21))]
    chosen = [size for size in sizes if 0 < size <= _LARGEST_PROBE or size in near]
    return list(dict.fromkeys([*chosen, *([int(bound)] if bound < LARGEST_SIZE else []), 0]))
