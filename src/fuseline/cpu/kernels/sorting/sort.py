"""The sorting kernel: a stable radix or merge sort of (key, position) entries.

Where only a row's first few are wanted, it keeps a short list of candidates, and passes over every vector that holds
nothing better than the worst of them.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

from fuseline.codegen import memory
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import POINTER, Register
from fuseline.cpu.kernels.sorting.entries import ENTRY_WORDS, KEY, POSITION, WIDEST_DIGIT, define_sorts, entry, move
from fuseline.cpu.kernels.sorting.keys import ascending_key
from fuseline.ir import dims
from fuseline.ir.dims import Dim, likely
from fuseline.ir.graph import Node
from fuseline.ir.types import BOOL, INT64
from fuseline.passes.backend import KernelSpec
from fuseline.target import Target

_CYCLES_PER_MERGED_ENTRY = 8
_CYCLES_PER_CANDIDATE = 60  # Mostly in branches that cannot be predicted.
_MOST_INSERTED = 32


class _Candidates(ABC):
    """The best entries of a row so far. Once `wanted` are certain, only a key below `cutoff` can join them."""

    def __init__(self, frame: Frame, length: Dim, wanted: Dim) -> None:
        self.frame, self.code, self.wanted = frame, frame.code, frame.sizes(wanted)
        self.room = dims.minimum(length, 2 * wanted)
        self.entries = self._reserve()
        self.held, self.cutoff, self.is_open = map(frame.code.variable, (0, 0, 1))

    def _reserve(self) -> Register:
        """Room for the list and two vectors more: one may be offered to a full list, and `keep_best` overreads one."""
        return self.frame.scratch((self.room + 2 * self.frame.target.lanes) * ENTRY_WORDS, INT64)

    def admits(self, keys: Register) -> Register:
        return (keys < self.code.convert(self.cutoff.get(), keys.dtype)) | self.is_open.get().ne(0)

    def _put(self, place: Register, key: Register, position: Register) -> None:
        memory.write_word(entry(self.entries, place), KEY, key)
        memory.write_word(entry(self.entries, place), POSITION, position)

    def _close(self, cutoff: Register) -> None:
        """The first entries are the `wanted` best."""
        self.held.set(self.wanted)
        self.cutoff.set(cutoff)
        self.is_open.set(0)

    @abstractmethod
    def offer(self, key: Register, position: Register) -> None:
        """Take an entry that was admitted before the other lanes of its vector were offered."""

    def make_room(self) -> None:
        """Make sure that the list can take another vector of entries."""
        return

    def ordered(self) -> Register:
        return self.entries


class _Inserted(_Candidates):
    """For a small top-k: the candidates are kept sorted, by insertion."""

    def offer(self, key: Register, position: Register) -> None:
        code = self.code
        with code.when(self.admits(key)):
            place = code.variable(self.held.get())
            with code.forever():
                code.leave_if(place.get().eq(0))
                previous = entry(self.entries, place.get() - 1)
                code.leave_if(memory.read_word(previous, KEY) <= key)
                move(entry(self.entries, place.get()), previous)
                place.set(place.get() - 1)
            self._put(place.get(), key, position)
            self.held.set(self.held.get() + 1)
            with code.when(self.held.get() >= self.wanted):
                self._close(memory.read_word(entry(self.entries, self.wanted - 1), KEY))


class _Merged(_Candidates):
    """Appended as they come, trimmed whenever they outgrow their room, and sorted at the end."""

    def __init__(self, frame: Frame, length: Dim, wanted: Dim) -> None:
        super().__init__(frame, length, wanted)
        self.spare, self.places = self._reserve(), frame.scratch(1 << WIDEST_DIGIT, INT64)
        define_sorts(self.code.module)

    def offer(self, key: Register, position: Register) -> None:
        self._put(self.held.get(), key, position)
        self.held.set(self.held.get() + 1)

    def _trim_beyond(self, most: Register) -> None:
        with self.code.when(self.held.get() > most):
            self._close(self.code.call("keep_best", INT64, self.entries, self.held.get(), self.wanted))

    def make_room(self) -> None:
        self._trim_beyond(self.frame.sizes(self.room))

    def ordered(self) -> Register:
        self._trim_beyond(self.wanted)
        return self.code.call("radix_sort", POINTER, self.entries, self.spare, self.wanted, self.places)


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    (x,) = node.inputs
    code, sizes, lanes = frame.code, frame.sizes, frame.target.lanes
    rows, length, wanted = dims.product(x.shape[:-1]), x.shape[-1], node.output.shape[-1]
    with frame.units([rows]) as (row,), frame.when(dims.less(0, wanted)):
        best = (_Inserted if dims.interval(wanted)[1] <= _MOST_INSERTED else _Merged)(frame, length, wanted)

        def key(position: Dim, site: VectorSite) -> Register:
            ascending = ascending_key(frame.read(frame.pointer(x), row * length + position, x.dtype, site))
            return ~ascending if node.attrs["descending"] else ascending

        def offer_vector(position: Dim, site: VectorSite) -> None:
            assert site.block is not None
            admitted = code.spread(best.admits(key(position, site)), BOOL, lanes)
            with code.each_lane(admitted if site.mask is None else admitted & site.mask) as lane:
                place = frame.symbol(sizes(site.block * lanes) + lane, length)
                best.offer(code.convert(key(place, VectorSite()), INT64), sizes(place))
            best.make_room()

        frame.vectors(length, lanes, offer_vector)
        ordered, order = best.ordered(), sizes.address(frame.argument("output"), row * wanted, INT64)
        with code.loop(0, sizes(wanted)) as place:
            memory.write_word(order, place, memory.read_word(entry(ordered, place), POSITION))
    merging = best.room * _CYCLES_PER_MERGED_ENTRY * math.ceil(math.log2(likely(length) + 1))
    return rows, rows * (length + merging)


def _cycles(node: Node, target: Target) -> float:
    length, wanted = dims.nominal(node.inputs[0].shape[-1]), dims.nominal(node.output.shape[-1])
    admitted = wanted * (1 + math.log(max(length, 1) / max(wanted, 1)))  # From a row in random order.
    return likely(dims.product(node.output.shape[:-1])) * (length / 2 + admitted * _CYCLES_PER_CANDIDATE)


KERNELS = [KernelSpec(["fsl::argsort"], _emit, cost=_cycles)]
