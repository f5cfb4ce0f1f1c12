"""Watching a model's first compilation with its weights sealed, and making a recipe of what it did with them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from fuseline import log
from fuseline.ir.constants import ONNX_CONSTANT
from fuseline.ir.sealed import Recording, Sealed, Step
from fuseline.ir.types import NATIVE_DTYPES
from fuseline.runtime.store import pickles
from fuseline.runtime.store.recipes import Job, Recipe, digest_of

if TYPE_CHECKING:
    from fuseline.formats import Source
    from fuseline.prims.define import Array
    from fuseline.runtime.code_cache import VersionData
    from fuseline.runtime.store.folder import Store

# Of the weights that a recipe holds itself. One with more would be large, and would seldom fit.
_MOST_SHARE, _ANY_BYTES = 0.25, 8 << 20


class Recorder:
    """`arrays` are the tensors that the source is read with, and `key` is where the recipe goes."""

    def __init__(self, source: Callable[[], Source], arrays: Sequence[Array], key: str) -> None:
        self._source, self._arrays, self._key = source, arrays, key
        self._recording = Recording()
        self.version: VersionData | None = None

    def seal(self) -> dict[int, Sealed]:
        """Start again for a new trace, unless one has been compiled. What this gives is for `Trace.sealed`."""
        if self.version:
            return {}
        self._recording = Recording()
        sealed = {id(array): Sealed(array, self._recording) for array in self._arrays}
        return {identity: x for identity, x in sealed.items() if x.dtype in NATIVE_DTYPES}

    def finish(self, version: VersionData) -> None:
        self.version = self.version or version

    def write(self, store: Store) -> None:
        assert self.version is not None
        steps, placed, weights = self._recording.steps, self._recording.placed, self.version.weights
        ready = {link: array for link, array in weights.items() if link not in placed}
        size, total = (sum(array.nbytes for array in some.values()) for some in (ready, weights))
        if size > max(total * _MOST_SHARE, _ANY_BYTES):
            log.write("cache", f"the code was not stored for other weights, since {size >> 20} MB of its own are in it")
            return
        names = self._only_constants()
        varying = names.keys() - _with_ancestors(self._recording.pinned, steps)
        pinned = {number: digest_of(array) for number, array in enumerate(self._arrays) if number not in varying}
        jobs = []
        for some in _independent(_needed(steps, varying, placed.values()), placed.values()):
            read = [number for step, _ in some for number in step.inputs if number < len(self._arrays)]
            jobs.append(Job(some, sum(self._arrays[number].nbytes for number in read), names.get(read[0], "")))
        ports = self._source().inputs, self._source().outputs
        pickles.write(store, self._key, Recipe(*ports, pinned, jobs, placed, replace(self.version, weights=ready)))

    def _only_constants(self) -> dict[int, str]:
        """The names of the arrays that lowering met only sealed. An operator reads its attributes as they are."""
        names, others = dict[int, str](), set[int]()
        for node in self._source().graph.walk():
            for name, value in node.attrs.items():
                if (node.kind, name) == (ONNX_CONSTANT, "value") and value.dtype in NATIVE_DTYPES:
                    names[id(value)] = node.output.name
                else:
                    others.update(map(id, value if type(value) is tuple else (value,)))
        return {n: names[id(x)] for n, x in enumerate(self._arrays) if id(x) in names and id(x) not in others}


def _with_ancestors(numbers: Collection[int], steps: Sequence[Step]) -> set[int]:
    found = set(numbers)
    for step in reversed(steps):
        if not found.isdisjoint(step.results or ()):
            found.update(step.inputs)
    return found


def _needed(steps: Sequence[Step], varying: Collection[int], placed: Collection[int]) -> list[Step]:
    """Those that make a placed weight, or that could turn out otherwise, and those that these need."""
    changing, wanted = set(varying), set(placed)
    may_differ = []
    for step in steps:
        may_differ.append(not changing.isdisjoint(step.inputs))
        changing.update((step.results or ()) if may_differ[-1] else ())
    kept = []
    for step, is_check in zip(reversed(steps), reversed(may_differ), strict=True):
        if is_check or not wanted.isdisjoint(step.results or ()):
            kept.append(step)
            wanted.update(step.inputs)
    return kept[::-1]


def _independent(steps: Sequence[Step], placed: Collection[int]) -> list[list[tuple[Step, list[int]]]]:
    """The steps of each `Job`."""
    leaders = list(range(len(steps)))
    makers = {number: place for place, step in enumerate(steps) for number in step.results or ()}

    def leader(place: int) -> int:
        while leaders[place] != place:
            leaders[place] = place = leaders[leaders[place]]
        return place

    last_uses = dict(makers)
    for place, step in enumerate(steps):
        for number in filter(makers.__contains__, step.inputs):
            leaders[leader(makers[number])], last_uses[number] = leader(place), place
    finished = defaultdict(list)
    for number in last_uses.keys() - set(placed):
        finished[last_uses[number]].append(number)
    groups = itertools.groupby(sorted(range(len(steps)), key=leader), leader)
    return [[(steps[place], finished[place]) for place in group] for _, group in groups]
