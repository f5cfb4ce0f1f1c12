"""Attention for a few queries, whose time goes to reading the keys and values. Those are read once, where they lie.

A unit of work is one segment of one head's keys, for all the queries of all the heads that share it. It leaves each
query's peak, total weight and sums in shared memory. Whichever thread finishes a head's last segment joins them.
"""

from __future__ import annotations

from math import ceil, inf

from fuseline.codegen import arithmetic, memory
from fuseline.codegen.elements import vector_width
from fuseline.codegen.frame import VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.attention.operands import Attention, higher, weight
from fuseline.cpu.kernels.few_rows import dot_each
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Value
from fuseline.ir.types import FLOAT32, INT64
from fuseline.prims import indices
from fuseline.prims.indices import Index
from fuseline.target import LINE

_CHUNK = 64  # Keys that stay in the first cache while each query passes them.
_LEAST_SEGMENT, _MOST_SEGMENTS = 2 * _CHUNK, 16  # They do not depend on the threads, so neither does the result.
_MOST_SHARING = 64
_FLOATS_IN_LINE = LINE // FLOAT32.itemsize
_PEAK, _TOTAL, _FACTOR = range(3)  # What a query's record holds after its sums.


class FewQueries:
    """`is_chosen` is the condition under which it runs, and so needs memory."""

    def __init__(self, attention: Attention, is_chosen: Dim) -> None:
        self.attention, self.frame = attention, (frame := attention.frame)
        batch, stored = attention.batch, (attention.key, attention.value)
        is_shared = batch and all(x.shape[-3:-2] in ((), (1,)) for x in stored)
        split = len(batch) - bool(is_shared and isinstance(batch[-1], int) and batch[-1] <= _MOST_SHARING)
        self.sharing, self.row_shape = dims.nominal(dims.product(batch[split:])), (*batch[split:], attention.queries)
        self.rows = dims.product(self.row_shape)
        self.segment = dims.maximum(dims.ceil_divide(attention.keys, _MOST_SEGMENTS * _CHUNK) * _CHUNK, _LEAST_SEGMENT)
        self.segments = dims.maximum(dims.ceil_divide(attention.keys, self.segment), 1)
        self.grid = (*batch[:split], self.segments)
        self.record = dims.ceil_divide(attention.features + 3, _FLOATS_IN_LINE) * _FLOATS_IN_LINE
        self.finished = frame.counters(is_chosen * dims.product(batch[:split]))
        self.records = frame.shared(is_chosen * dims.product(self.grid) * self.rows * self.record, FLOAT32)
        self.weights = frame.scratch(is_chosen * self.rows * _CHUNK, FLOAT32)

    def emit(self) -> None:
        frame, code, sizes = self.frame, self.frame.code, self.frame.sizes
        with frame.units(self.grid) as (*head, segment):
            self.head = tuple(head)
            with frame.loop(self.rows) as row:
                self._start(segment, row)
            first, end = self._reach(sizes(segment * self.segment), sizes((segment + 1) * self.segment))
            with code.loop(first, end, _CHUNK) as chunk:
                with frame.loop(self.rows) as row:
                    self._weigh(segment, row, chunk, end)
                with frame.loop(self.rows) as row:
                    self._mix(segment, row, chunk, end)
            counter = sizes.address(self.finished, indices.linearize(head, self.grid[:-1]), INT64)
            is_last = (memory.atomic_update("add", counter, 1) + 1).eq(sizes(self.segments))
            with code.when(is_last), frame.loop(self.rows) as row:
                self._join(row)

    def _row(self, row: Dim) -> Index:
        return *self.head, *map(self.frame.named, indices.delinearize(row, self.row_shape), self.row_shape)

    def _stored(self, key: Dim, column: Dim) -> Index:
        """An index into the keys or values."""
        return *self.head, *[0] * (len(self.row_shape) - 1), key, column

    def _sums(self, segment: Dim, row: Dim) -> Register:
        place = indices.linearize((*self.head, segment, row), (*self.grid, self.rows)) * self.record
        return self.frame.sizes.address(self.records, place, FLOAT32)

    def _field(self, segment: Dim, row: Dim, field: int) -> Register:
        return self.frame.sizes.address(self._sums(segment, row), self.attention.features + field, FLOAT32)

    def _start(self, segment: Dim, row: Dim) -> None:
        code, sums = self.frame.code, self._sums(segment, row)
        with code.loop(0, self.frame.sizes(self.record), _FLOATS_IN_LINE) as place:
            memory.store(memory.offset(sums, place, FLOAT32), code.constant(0, FLOAT32, _FLOATS_IN_LINE))
        memory.store(self._field(segment, row, _PEAK), code.constant(-inf, FLOAT32))

    def _reach(self, first: Register, end: Register) -> tuple[Register, Register]:
        """The part of these keys that any query sees."""
        code = self.frame.code
        lowest, highest = code.variable(end), code.variable(0)
        with self.frame.loop(self.rows) as row:
            own_first, own_end = self.attention.visible(self._row(row))
            lowest.set(code.intrinsic("smin", lowest.get(), own_first))
            highest.set(code.intrinsic("smax", highest.get(), own_end))
        return code.intrinsic("smax", lowest.get(), first), code.intrinsic("smin", highest.get(), end)

    def _seen(self, row: Dim, chunk: Register, end: Register) -> tuple[Dim, Dim]:
        """The first key of a chunk that one query sees, and how many."""
        frame, code, (first, own_end) = self.frame, self.frame.code, self.attention.visible(self._row(row))
        first = code.intrinsic("smax", first, chunk)
        end = code.intrinsic("smin", own_end, code.intrinsic("smin", chunk + _CHUNK, end))
        return frame.symbol(first), frame.symbol(code.intrinsic("smax", end - first, 0), _CHUNK + 1)

    def _prefetch(self, operand: Value, first_key: Dim, progress: Dim, keys: int) -> None:
        """Ask for the rows from `first_key` on, at such a pace that the sharing heads cover a chunk between them.

        `progress` counts the keys that they have passed, and this call stands for `keys` of those.
        """
        index, width = indices.broadcast_index(self._stored(first_key, 0), operand.shape), operand.shape[-1]
        if not isinstance(width, int) or indices.stride_of(operand, -2) != width:
            return
        source, offset = indices.locate(operand, index)
        if source.node is not None and source.node.kind == "fsl::cast":
            source, offset = indices.locate(source.node.inputs[0], indices.delinearize(offset, source.shape))
        if source.node is None:
            pace = ceil(width * source.dtype.itemsize / self.sharing)
            start = self.frame.sizes.address(self.frame.pointer(source), offset, source.dtype)
            for line in range(0, keys * pace, LINE):
                memory.prefetch(memory.offset(memory.offset(start, self.frame.sizes(progress * pace)), line), level=2)

    def _products(self, row: Dim, keys: list[Dim]) -> Register:
        """Of one query with each of `keys`, a lane for each."""
        attention = self.attention
        return dot_each(
            self.frame,
            attention.depth,
            lambda k, site: attention.element(attention.query, (*self._row(row), k), site),
            lambda lane, k, site: attention.element(attention.key, self._stored(keys[lane], k), site),
        )

    def _weigh(self, segment: Dim, row: Dim, chunk: Register, end: Register) -> None:
        frame, code, attention, lanes = self.frame, self.frame.code, self.attention, self.attention.lanes
        (first, count), weights = self._seen(row, chunk, end), frame.sizes.address(self.weights, row * _CHUNK, FLOAT32)
        peak_at, total_at, factor_at = (self._field(segment, row, field) for field in (_PEAK, _TOTAL, _FACTOR))
        before, vectors = memory.load(peak_at, FLOAT32), dims.ceil_divide(count, lanes)
        peak, total = code.variable(code.spread(before, FLOAT32, lanes)), code.variable(0, FLOAT32, lanes)
        with frame.loop(vectors) as vector:
            self._prefetch(attention.value, first, row * _CHUNK + vector * lanes, lanes)
            column, site = frame.site(frame.sizes(vector), lanes, count, partial=True)
            # Lanes past the end repeat the last key.
            keys = [frame.named(first + dims.minimum(vector * lanes + lane, count - 1)) for lane in range(lanes)]
            score = attention.score(self._products(row, keys), self._row(row), first + column, site)
            memory.store(frame.sizes.address(weights, vector * lanes, FLOAT32), score)
            peak.set(higher(score, peak.get()))
        highest = arithmetic.fold_lanes("max", peak.get())
        with frame.loop(vectors) as vector:
            place = frame.sizes.address(weights, vector * lanes, FLOAT32)
            memory.store(place, exponentials := weight(memory.load(place, FLOAT32, lanes), highest))
            total.set(total.get() + exponentials)
        memory.store(peak_at, highest)
        memory.store(factor_at, factor := weight(before, highest))
        memory.store(
            total_at, code.fma(memory.load(total_at, FLOAT32), factor, arithmetic.fold_lanes("add", total.get()))
        )

    def _mix(self, segment: Dim, row: Dim, chunk: Register, end: Register) -> None:
        frame, code, attention, sums = self.frame, self.frame.code, self.attention, self._sums(segment, row)
        (first, count), factor = self._seen(row, chunk, end), memory.load(self._field(segment, row, _FACTOR), FLOAT32)

        def mix(column: Dim, site: VectorSite) -> None:
            total = code.variable(0, FLOAT32, site.lanes)
            with frame.loop(count) as key:
                self._prefetch(attention.key, first + _CHUNK, row * _CHUNK + key, 1)
                share = memory.load(frame.sizes.address(self.weights, row * _CHUNK + key, FLOAT32), FLOAT32)
                value = attention.element(attention.value, self._stored(first + key, column), site)
                total.set(code.fma(share, value, total.get()))
            earlier = frame.read(sums, column, FLOAT32, site, constant=False)
            frame.write(sums, column, code.fma(earlier, factor, total.get()), FLOAT32, site)

        frame.vectors(attention.features, vector_width(attention.features, attention.lanes, 8), mix)

    def _join(self, row: Dim) -> None:
        frame, code, attention = self.frame, self.frame.code, self.attention
        peak, total = code.variable(-inf, FLOAT32), code.variable(0, FLOAT32)
        with frame.loop(self.segments) as segment:
            peak.set(higher(memory.load(self._field(segment, row, _PEAK), FLOAT32), peak.get()))
        with frame.loop(self.segments) as segment:
            factor = weight(memory.load(self._field(segment, row, _PEAK), FLOAT32), peak.get())
            memory.store(self._field(segment, row, _FACTOR), factor)
            total.set(code.fma(memory.load(self._field(segment, row, _TOTAL), FLOAT32), factor, total.get()))
        reciprocal = attention.reciprocal(total.get())

        def finish(column: Dim, site: VectorSite) -> None:
            joined = code.variable(0, FLOAT32, site.lanes)
            with frame.loop(self.segments) as segment:
                sums = frame.read(self._sums(segment, row), column, FLOAT32, site, constant=False)
                joined.set(code.fma(sums, memory.load(self._field(segment, row, _FACTOR), FLOAT32), joined.get()))
            attention.finish(self._row(row), column, site, joined.get() * reciprocal)

        frame.vectors(attention.features, attention.lanes, finish)
