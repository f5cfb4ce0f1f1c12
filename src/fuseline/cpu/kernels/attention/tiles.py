"""Attention for many queries. Keys and values are packed into panels, once for all the heads that share them.

A unit of work is a block of tiles of queries. All its tiles use a chunk of the keys while that is in the second cache,
and each goes from scores to sums in the first.
"""

from __future__ import annotations

from dataclasses import replace
from math import inf

from fuseline.codegen import arithmetic, memory
from fuseline.codegen.frame import VectorSite
from fuseline.codegen.registers import Register
from fuseline.codegen.sums import is_long
from fuseline.cpu.kernels import epilogue
from fuseline.cpu.kernels.attention.operands import Attention, higher, weight
from fuseline.cpu.kernels.contraction import pack_panel
from fuseline.cpu.kernels.products import row_or_zeros
from fuseline.cpu.kernels.tile import Operands, RowSplit, Tile, add_to_totals, choose_tile, multiply
from fuseline.ir import dims
from fuseline.ir.dims import Dim, likely
from fuseline.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from fuseline.prims import indices
from fuseline.prims.indices import Index

_BLOCK_TILES = 16
_CHUNK_SHARE_OF_L2 = 0.5
_LONG_SUM_STEP = 1024  # The most terms of a long sum that a tile adds in float32.


class ManyQueries:
    """`is_chosen` is the condition under which it runs, and so needs memory."""

    def __init__(self, attention: Attention, is_chosen: Dim) -> None:
        frame, keys, depth, features = attention.frame, attention.keys, attention.depth, attention.features
        self.attention, self.frame = attention, frame
        mixing, scoring = (choose_tile(frame.target, columns, FLOAT32) for columns in (features, keys))
        self.rows = rows = min(mixing.rows, scoring.rows)
        self.mixing, self.scoring = replace(mixing, rows=rows), replace(scoring, rows=rows)
        self.split = RowSplit(attention.queries, self.scoring, only_tall=True)
        self.grid = (*attention.batch, dims.ceil_divide(self.split.tiles, _BLOCK_TILES))
        self.key_panels = dims.ceil_divide(keys, scoring.width)
        self.value_panels = dims.ceil_divide(features, mixing.width)
        fitting = int(frame.target.l2_bytes * _CHUNK_SHARE_OF_L2) // (FLOAT32.itemsize * likely(depth + features))
        panels = max(min(fitting, _LONG_SUM_STEP) // scoring.width, 4)
        self.chunk = int(min(panels, dims.interval(self.key_panels)[1])) * scoring.width
        self.chunks = dims.maximum(dims.ceil_divide(keys, self.chunk), 1)
        self.kept_tiles = 1 if self.chunks == 1 else _BLOCK_TILES  # Those whose sums are under way at one time.
        self.kept_dtype = FLOAT32 if self.chunks == 1 else FLOAT64  # Of their sums and total weights.

        self.packed_head = frame.thread_word()
        self.scores, self.weights = (frame.scratch(rows * self.chunk, FLOAT32) for _ in range(2))
        self.added = frame.scratch(rows * mixing.width, FLOAT32)
        self.sums = frame.scratch(self.kept_tiles * self.value_panels * rows * mixing.width, self.kept_dtype)
        self.peaks, self.totals = (frame.scratch(self.kept_tiles * rows, x) for x in (FLOAT32, self.kept_dtype))
        self.factors = frame.scratch(rows, FLOAT32)  # By which a row's sums shrink, and at last are normalised.
        self.query_table, self.weight_table = frame.scratch(rows, INT64), frame.scratch(rows, INT64)
        self.packed_keys = frame.scratch(is_chosen * self.key_panels * scoring.width * depth, FLOAT32)
        self.packed_values = frame.scratch(is_chosen * self.value_panels * mixing.width * keys, FLOAT32)

    def emit(self) -> None:
        frame, attention = self.frame, self.attention
        with frame.units(self.grid) as (*batch, block):
            self.batch = tuple(batch)
            heads = [indices.broadcast_index(self.batch, x.shape[:-2]) for x in (attention.key, attention.value)]
            shapes = attention.key.shape[:-2] + attention.value.shape[:-2]
            with frame.on_change(indices.linearize(heads[0] + heads[1], shapes), self.packed_head):
                self._pack()
            tiles = frame.named(dims.minimum(self.split.tiles - block * _BLOCK_TILES, _BLOCK_TILES))
            with frame.nest((self.chunks, tiles)) as (chunk, number):
                self.start, self.height = self.split.rows(frame, block * _BLOCK_TILES + number)
                self.kept = number if self.kept_tiles > 1 else 0
                self._attend(chunk)

    def _row(self, row: Dim) -> Index:
        return *self.batch, self.frame.named(self.start + row, self.split.total)

    def _slot(self, table: Register, place: Dim) -> Register:
        return self.frame.sizes.address(table, place, FLOAT32)

    def _key_panel(self, panel: Dim) -> Register:
        return self._slot(self.packed_keys, panel * self.scoring.width * self.attention.depth)

    def _value_panel(self, panel: Dim, key: Dim = 0) -> Register:
        return self._slot(self.packed_values, (panel * self.attention.keys + key) * self.mixing.width)

    def _pack(self) -> None:
        frame, attention, key, value = self.frame, self.attention, self.attention.key, self.attention.value

        def of_key(k: Dim, n: Dim) -> Index:
            return indices.broadcast_index((*self.batch, n, k), key.shape)

        def of_value(k: Dim, n: Dim) -> Index:
            return indices.broadcast_index((*self.batch, k, n), value.shape)

        with frame.loop(self.key_panels) as panel:
            sizes, transposed = (panel, attention.depth, attention.keys), indices.stride_of(key, -2) != 1
            pack_panel(frame, self.scoring, self._key_panel(panel), *sizes, key, of_key, transposed)
        with frame.loop(self.value_panels) as panel:
            sizes, transposed = (panel, attention.keys, attention.features), indices.stride_of(value, -2) == 1
            pack_panel(frame, self.mixing, self._value_panel(panel), *sizes, value, of_value, transposed)

    def _reach(self) -> tuple[Dim, Dim]:
        """The first panel of keys that any of the tile's queries sees, and the key after the last."""
        frame, code, keys = self.frame, self.frame.code, self.attention.keys
        if not self.attention.span:
            return 0, keys
        lowest, highest = code.variable(frame.sizes(dims.maximum(keys - 1, 0))), code.variable(0)
        with frame.loop(self.height) as row:
            first, end = self.attention.visible(self._row(row))
            lowest.set(code.intrinsic("smin", lowest.get(), first))
            highest.set(code.intrinsic("smax", highest.get(), end))
        return 0 if first.literal == 0 else frame.symbol(lowest.get()) // self.scoring.width, frame.symbol(
            highest.get()
        )

    def _attend(self, chunk: Dim) -> None:
        """One tile, and the keys that it sees of one chunk. A tile that sees none at all still has a chunk."""
        frame, width, (first_panel, end) = self.frame, self.scoring.width, self._reach()
        first_chunk, last_chunk = (
            first_panel * width // self.chunk,
            dims.maximum(end - 1, first_panel * width) // self.chunk,
        )
        if self.chunks == 1:
            first_chunk = last_chunk = 0
        with frame.when(
            dims.at_most(first_chunk, chunk) * dims.at_most(chunk, last_chunk) if self.attention.span else 1
        ):
            panel = frame.named(dims.maximum(first_panel, chunk * (self.chunk // width)))
            count = frame.named(dims.minimum(end, (chunk + 1) * self.chunk) - panel * width, self.chunk + 1)
            is_later = dims.less(first_chunk, chunk)
            self._score(panel, count)
            self._weigh(panel * width, count, is_later)
            self._mix(panel * width, count, is_later)
            with frame.when(dims.equal(chunk, last_chunk)):
                self._finish()

    def _multiply(self, tile: Tile, table: Register, skip: Dim, depth: Dim, panel: Register, sums: Register) -> None:
        sizes, fresh = self.frame.sizes, self.frame.code.constant(0, BOOL)
        operands = Operands(table, sizes(1), sizes(skip), sizes(depth), panel, sums, fresh, panel, sizes(0))
        multiply(replace(self.split, tile=tile), sizes(self.height), operands, sharing=None)

    def _score(self, first_panel: Dim, count: Dim) -> None:
        frame, tile, query, depth = self.frame, self.scoring, self.attention.query, self.attention.depth
        with self.split.places(frame, self.height) as (place, row):
            index = indices.broadcast_index((*self._row(row), 0), query.shape)
            memory.write_word(self.query_table, frame.sizes(place), row_or_zeros(frame, query, index, (), depth))
            memory.write_word(self.weight_table, frame.sizes(place), self._slot(self.weights, row * self.chunk))
        is_split = is_long(depth, FLOAT32)
        steps = dims.choose(is_split, dims.ceil_divide(depth, _LONG_SUM_STEP), 1)
        with frame.loop(dims.ceil_divide(count, tile.width)) as panel, frame.loop(steps, trips=1) as step:
            sums, skip = self._slot(self.scores, panel * tile.rows * tile.width), step * _LONG_SUM_STEP
            terms = dims.choose(is_split, dims.minimum(depth - skip, _LONG_SUM_STEP), depth)
            keys = self._slot(self._key_panel(first_panel + panel), skip * tile.width)
            self._multiply(tile, self.query_table, skip, terms, keys, sums)
            if is_split != 0:
                totals = frame.scratch(tile.rows * tile.width, FLOAT64)
                with frame.when(is_split, likelihood=0):
                    add_to_totals(tile, sums, totals, frame.sizes(self.height), frame.sizes(step) > 0)

    def _weigh(self, first_key: Dim, count: Dim, is_later: Dim) -> None:
        """Softmax without its division. Each pass covers all rows, so that one row's latency hides behind the next."""
        frame, code, attention, tile = self.frame, self.frame.code, self.attention, self.scoring

        def weights_at(row: Dim, site: VectorSite) -> Register:
            assert site.block is not None
            return self._slot(self.weights, row * self.chunk + site.block * tile.lanes)

        def earlier(kept: Register, dtype: DType, at_first: float) -> Register:
            if is_later == 0:
                return code.constant(at_first, dtype)
            return code.select(frame.sizes.condition(is_later), memory.load(kept, dtype), at_first)

        with frame.loop(self.height) as row:
            index, before = self._row(row), earlier(self._peak(row), FLOAT32, -inf)
            peak, (first, end) = code.variable(code.spread(before, FLOAT32, tile.lanes)), attention.visible(index)

            def within_chunk(key: Register) -> Register:
                place = code.intrinsic("smax", key - frame.sizes(first_key), 0)
                return code.convert(code.intrinsic("smin", place, self.chunk), INT32)

            def bias(column: Dim, site: VectorSite) -> None:
                place = (column // tile.width * tile.rows + row) * tile.width + column % tile.width
                product = frame.read(self.scores, place, FLOAT32, replace(site, mask=None), constant=False)
                score = attention.score(product, index, first_key + column, site)
                if attention.span:
                    columns = code.convert(frame.sizes.compact(site.expand(column)), INT32)
                    score = code.select(columns < within_chunk(end), score, -inf)
                    score = score if first.literal == 0 else code.select(columns < within_chunk(first), -inf, score)
                memory.store(weights_at(row, site), score)
                peak.set(higher(score, peak.get()))

            frame.vectors(count, tile.lanes, bias)
            highest = arithmetic.fold_lanes("max", peak.get())
            memory.store(self._peak(row), highest)
            if is_later != 0:
                memory.store(self._slot(self.factors, row), weight(before, highest))
        with frame.loop(self.height) as row:
            highest = memory.load(self._peak(row), FLOAT32)
            total = code.variable(0, FLOAT32, tile.lanes)

            def exponentiate(column: Dim, site: VectorSite) -> None:
                weights = weight(memory.load(weights_at(row, site), FLOAT32, tile.lanes), highest)
                memory.store(weights_at(row, site), weights)
                total.set(total.get() + weights)

            frame.vectors(dims.ceil_divide(count, tile.lanes) * tile.lanes, tile.lanes, exponentiate)
            summed = code.convert(arithmetic.fold_lanes("add", total.get()), self.kept_dtype)
            if is_later != 0:
                summed += earlier(self._total(row), self.kept_dtype, 0) * self._factor(row)
            memory.store(self._total(row), summed)

    def _peak(self, row: Dim) -> Register:
        return self._slot(self.peaks, self.kept * self.rows + row)

    def _total(self, row: Dim) -> Register:
        return self.frame.sizes.address(self.totals, self.kept * self.rows + row, self.kept_dtype)

    def _factor(self, row: Dim) -> Register:
        return self.frame.code.convert(memory.load(self._slot(self.factors, row), FLOAT32), self.kept_dtype)

    def _sums(self, panel: Dim, place: Dim = 0) -> Register:
        start = (self.kept * self.value_panels + panel) * self.rows * self.mixing.width
        return self.frame.sizes.address(self.sums, start + place, self.kept_dtype)

    def _mix(self, first_key: Dim, count: Dim, is_later: Dim) -> None:
        frame, code, tile = self.frame, self.frame.code, self.mixing
        with frame.loop(self.value_panels) as panel:
            into = self._sums(panel) if self.chunks == 1 else self.added
            self._multiply(tile, self.weight_table, 0, count, self._value_panel(panel, first_key), into)
            for condition in () if self.chunks == 1 else (1 - is_later, is_later):
                with frame.when(condition), frame.loop(self.height) as row:
                    kept, added = self._sums(panel, row * tile.width), self._slot(self.added, row * tile.width)
                    sums = code.convert(memory.load(added, FLOAT32, tile.width), FLOAT64)
                    if condition is is_later:
                        sums = code.fma(memory.load(kept, FLOAT64, tile.width), self._factor(row), sums)
                    memory.store(kept, sums)

    def _finish(self) -> None:
        frame, attention, tile = self.frame, self.attention, self.mixing
        with frame.loop(self.height) as row:
            total = frame.code.convert(memory.load(self._total(row), self.kept_dtype), FLOAT32)
            memory.store(self._slot(self.factors, row), attention.reciprocal(total))
        with frame.loop(self.value_panels) as panel:

            def finish(row: Dim, place: Dim, column: Dim, site: VectorSite) -> None:
                sums = memory.load(self._sums(panel, row * tile.width + place), self.kept_dtype, tile.lanes)
                result = frame.code.convert(sums, FLOAT32) * memory.load(self._slot(self.factors, row), FLOAT32)
                attention.finish(self._row(row), column, site, result)

            epilogue.over_panel(frame, tile, panel, attention.features, self.height, finish)
