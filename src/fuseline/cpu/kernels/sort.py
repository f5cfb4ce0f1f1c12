"""The sorting kernel: a stable merge sort of (key, position) entries.

Where only a row's first few are wanted, it keeps a short list of candidates, and passes over every vector that holds
nothing better than the worst of them.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

from fuseline.codegen import arithmetic, memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import POINTER, Register
from fuseline.ir import dims
from fuseline.ir.dims import Dim, likely
from fuseline.ir.graph import Node
from fuseline.ir.types import BOOL, FLOAT32, FLOATS, INT32, INT64, UINT64
from fuseline.passes.backend import KernelSpec

_KEY, _POSITION = range(2)
_ENTRY_WORDS = 2
_CYCLES_PER_MERGED_ENTRY = 8
_MOST_INSERTED = 32


def _entry(entries: Register, number: Register) -> Register:
    return memory.offset(entries, number * _ENTRY_WORDS, INT64)


def _move(target: Register, source: Register) -> None:
    memory.store(target, memory.load(source, INT64, _ENTRY_WORDS))


def _ascending_key(x: Register) -> Register:
    """Signed integers in the order of `x`, with every NaN equal and largest, and the two zeros equal."""
    code = x.code
    if x.dtype == UINT64:
        return code.bitcast(x, INT64) ^ -(2**63)
    if x.dtype not in FLOATS:
        return code.convert(x, INT64)
    dtype = INT32 if x.dtype == FLOAT32 else INT64
    bits, largest = code.bitcast(x, dtype), 2 ** (8 * dtype.itemsize - 1) - 1
    return code.select(x.ne(x), largest, code.select(bits < 0, -(bits & largest), bits))


def _define_sort(module: Module) -> None:
    """`sort(entries, spare, count)` gives whichever of the two holds the entries in order."""
    code = Code(module, [POINTER, POINTER, INT64], POINTER)
    entries, spare, count = code.parameters
    current, other, run = code.variable(entries), code.variable(spare), code.variable(1)
    with code.forever():
        source, target, width = current.get(), other.get(), run.get()
        code.leave_if(width >= count)
        with code.loop(0, count, width * 2) as start:
            middle, end = (code.intrinsic("smin", start + width * runs, count) for runs in (1, 2))
            left, right = code.variable(start), code.variable(middle)
            with code.loop(start, end) as place:
                i, j = left.get(), right.get()
                # Arithmetic, since a branch here is mispredicted every other time. It may read one entry too far.
                first, second = (memory.read_word(_entry(source, at), _KEY) for at in (i, j))
                from_right = code.convert((i >= middle) | ((j < end) & (second < first)), INT64)
                _move(_entry(target, place), _entry(source, i + ((j - i) & -from_right)))
                left.set(i + 1 - from_right)
                right.set(j + from_right)
        current.set(target)
        other.set(source)
        run.set(width * 2)
    code.finish(current.get())
    code.define("sort")


def _define_keep_best(module: Module) -> None:
    """`keep_best(entries, count, wanted)` moves the `wanted` best to the front, in the order that they had.

    It gives a key that none of them exceeds, found by bisection: counting has no branch to mispredict.
    """
    code = Code(module, [POINTER, INT64, INT64], INT64)
    entries, count, wanted = code.parameters

    def key(place: Register) -> Register:
        return memory.read_word(_entry(entries, place), _KEY)

    low, high = code.variable(key(count - 1)), code.variable(key(count - 1))
    with code.loop(0, count) as place:
        low.set(code.intrinsic("smin", low.get(), key(place)))
        high.set(code.intrinsic("smax", high.get(), key(place)))
    spare = code.variable(wanted)  # Places that the keys below `low` leave. Those from `low` to `high` can fill them.
    with code.forever():
        code.leave_if(low.get().eq(high.get()))
        middle = low.get() + code.bitcast(code.bitcast(high.get() - low.get(), UINT64) >> 1, INT64)
        reached = _count_up_to(middle, entries, count)
        enough = reached >= wanted
        low.set(code.select(enough, low.get(), middle + 1))
        high.set(code.select(enough, middle, high.get()))
        spare.set(code.select(enough, spare.get(), wanted - reached))
        code.leave_if(reached.eq(wanted))
    kept = code.variable(0)
    with code.loop(0, count) as place:
        is_sure = key(place) < low.get()
        is_close = ~is_sure & (key(place) <= high.get()) & (spare.get() > 0)
        _move(_entry(entries, kept.get()), _entry(entries, place))
        kept.set(kept.get() + code.convert(is_sure | is_close, INT64))
        spare.set(spare.get() - code.convert(is_close, INT64))
    code.finish(high.get())
    code.define("keep_best")


def _count_up_to(limit: Register, entries: Register, count: Register) -> Register:
    """How many keys are at most `limit`. It reads up to a vector past the last entry."""
    code, lanes = limit.code, limit.code.target.lanes // 2
    totals = code.variable(0, INT64, lanes)
    with code.loop(0, count, lanes) as first:
        words = memory.load(_entry(entries, first), INT64, lanes * _ENTRY_WORDS)
        keys = code.shuffle(words, words, range(_KEY, words.lanes, _ENTRY_WORDS))
        is_counted = (keys <= limit) & (code.vector(range(lanes), INT64) < count - first)
        totals.set(totals.get() + code.convert(is_counted, INT64))
    return arithmetic.fold_lanes("add", totals.get())


class _Candidates(ABC):
    """The best entries of a row so far. Once `wanted` are certain, only a key below `cutoff` can join them."""

    def __init__(self, frame: Frame, length: Dim, wanted: Dim) -> None:
        self.frame, self.code, self.wanted = frame, frame.code, frame.sizes(wanted)
        self.room = dims.minimum(length, 2 * wanted)
        self.entries = self._reserve()
        self.held, self.cutoff, self.is_open = map(frame.code.variable, (0, 0, 1))

    def _reserve(self) -> Register:
        """Room for the list and two vectors more: one may be offered to a full list, and `keep_best` overreads one."""
        return self.frame.scratch((self.room + 2 * self.frame.target.lanes) * _ENTRY_WORDS, INT64)

    def admits(self, keys: Register) -> Register:
        return (keys < self.code.convert(self.cutoff.get(), keys.dtype)) | self.is_open.get().ne(0)

    def _put(self, place: Register, key: Register, position: Register) -> None:
        memory.write_word(_entry(self.entries, place), _KEY, key)
        memory.write_word(_entry(self.entries, place), _POSITION, position)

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
                previous = _entry(self.entries, place.get() - 1)
                code.leave_if(memory.read_word(previous, _KEY) <= key)
                _move(_entry(self.entries, place.get()), previous)
                place.set(place.get() - 1)
            self._put(place.get(), key, position)
            self.held.set(self.held.get() + 1)
            with code.when(self.held.get() >= self.wanted):
                self._close(memory.read_word(_entry(self.entries, self.wanted - 1), _KEY))


class _Merged(_Candidates):
    """Appended as they come, trimmed whenever they outgrow their room, and sorted at the end."""

    def __init__(self, frame: Frame, length: Dim, wanted: Dim) -> None:
        super().__init__(frame, length, wanted)
        self.spare = self._reserve()
        if "sort" not in self.code.module.functions:
            _define_sort(self.code.module)
        if "keep_best" not in self.code.module.functions:
            _define_keep_best(self.code.module)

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
        return self.code.call("sort", POINTER, self.entries, self.spare, self.wanted)


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    (x,) = node.inputs
    code, sizes, lanes = frame.code, frame.sizes, frame.target.lanes
    rows, length, wanted = dims.product(x.shape[:-1]), x.shape[-1], node.output.shape[-1]
    with frame.units([rows]) as (row,), frame.when(dims.less(0, wanted)):
        best = (_Inserted if dims.interval(wanted)[1] <= _MOST_INSERTED else _Merged)(frame, length, wanted)

        def key(position: Dim, site: VectorSite) -> Register:
            ascending = _ascending_key(frame.read(frame.pointer(x), row * length + position, x.dtype, site))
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
            memory.write_word(order, place, memory.read_word(_entry(ordered, place), _POSITION))
    merging = best.room * _CYCLES_PER_MERGED_ENTRY * math.ceil(math.log2(likely(length) + 1))
    return rows, rows * (length + merging)


KERNELS = [KernelSpec(["fsl::argsort"], _emit)]
