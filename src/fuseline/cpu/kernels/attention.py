"""Attention in one kernel: a tile of queries at a time goes from scores to result without leaving the first cache."""

from __future__ import annotations

import math as scalar_math
from collections.abc import Callable
from dataclasses import replace

from fuseline.codegen import arithmetic, math, memory
from fuseline.codegen.elements import Elements, vector_width
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.codegen.sums import is_long, precise_sum
from fuseline.cpu.kernels import epilogue
from fuseline.cpu.kernels.contraction import pack_panel
from fuseline.cpu.kernels.products import row_or_zeros
from fuseline.cpu.kernels.tile import Operands, RowSplit, add_to_totals, choose_tile, multiply
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import BOOL, FLOAT32, FLOAT64, INT64, DType
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices
from fuseline.prims.indices import Index
from fuseline.target import Target

_BLOCK_TILES = 16  # Tiles of queries in one unit of work.
_UNPACKED_QUERIES = 2  # As in a decoder's step: packing the keys would cost more than using them.
_CHUNK = 1024  # Terms of a long sum that a tile adds in float32.
_EmitRows = Callable[[Dim, Dim], None]


class _Attention:
    def __init__(self, frame: Frame, node: Node) -> None:
        self.frame, self.node = frame, node
        self.query, self.key, self.value, *self.bias = node.inputs
        *batch, queries, self.features = node.output.shape
        self.keys, self.depth = self.key.shape[-2:]
        self.mixing = choose_tile(frame.target, self.features, FLOAT32)
        self.scoring = choose_tile(frame.target, self.keys, FLOAT32)
        rows = min(self.mixing.rows, self.scoring.rows)
        self.mixing, self.scoring = replace(self.mixing, rows=rows), replace(self.scoring, rows=rows)
        self.split = RowSplit(queries, self.scoring)
        self.grid = (*batch, dims.ceil_divide(self.split.tiles, _BLOCK_TILES))
        self.key_panels = dims.ceil_divide(self.keys, self.scoring.width)
        self.value_panels = dims.ceil_divide(self.features, self.mixing.width)
        self.pitch = self.key_panels * self.scoring.width

        self.packed_keys = frame.scratch(self.pitch * self.depth, FLOAT32)
        self.packed_values = frame.scratch(self.value_panels * self.mixing.width * self.keys, FLOAT32)
        self.scores = frame.scratch(rows * self.pitch, FLOAT32)
        self.weights = frame.scratch(rows * self.pitch, FLOAT32)
        self.mixed = frame.scratch(rows * self.mixing.width, FLOAT32)
        self.row_values = frame.scratch(rows, FLOAT32)  # Each row's peak, and later the reciprocal of its sum.
        self.query_table, self.weight_table = frame.scratch(rows, INT64), frame.scratch(rows, INT64)

    def emit(self) -> None:
        frame, sizes = self.frame, self.frame.sizes
        for row in range(self.scoring.rows):
            memory.write_word(self.weight_table, row, sizes.address(self.weights, row * self.pitch, FLOAT32))
        with frame.units(self.grid) as (*batch, block):
            self.batch = tuple(batch)
            first = block * _BLOCK_TILES
            is_short = dims.at_most(self.split.total, _UNPACKED_QUERIES)
            if is_short != 1:
                with frame.when(1 - is_short), frame.on_change(indices.linearize(batch, self.grid[:-1])):
                    self._pack()
            with frame.loop(frame.named(dims.minimum(self.split.tiles - first, _BLOCK_TILES))) as number:
                start = frame.named(self.split.start(first + number), self.split.total)
                height = frame.named(self.split.height(first + number))
                self._either(is_short, self._score_unpacked, self._score, start, height)
                self._normalize(start, height)
                self._either(is_short, self._mix_unpacked, self._mix, start, height)

    def _either(self, condition: Dim, if_true: _EmitRows, if_false: _EmitRows, start: Dim, height: Dim) -> None:
        for holds, stage in (condition, if_true), (1 - condition, if_false):
            if holds != 0:
                with self.frame.when(holds):
                    stage(start, height)

    def _score_place(self, row: Dim, column: Dim) -> Dim:
        tile = self.scoring
        return (column // tile.width * tile.rows + row) * tile.width + column % tile.width

    def _at(self, operand: Value, row: Dim, column: Dim) -> Index:
        return indices.broadcast_index((*self.batch, row, column), operand.shape)

    def _key_panel(self, panel: Dim) -> Register:
        return self.frame.sizes.address(self.packed_keys, panel * self.scoring.width * self.depth, FLOAT32)

    def _value_panel(self, panel: Dim) -> Register:
        return self.frame.sizes.address(self.packed_values, panel * self.mixing.width * self.keys, FLOAT32)

    def _pack(self) -> None:
        frame, key, value = self.frame, self.key, self.value
        with frame.loop(self.key_panels) as panel:
            into, transposed = self._key_panel(panel), indices.stride_of(key, -2) != 1
            sizes = panel, self.depth, self.keys
            pack_panel(frame, self.scoring, into, *sizes, key, lambda k, n: self._at(key, n, k), transposed)
        with frame.loop(self.value_panels) as panel:
            into, transposed = self._value_panel(panel), indices.stride_of(value, -2) == 1
            sizes = panel, self.keys, self.features
            pack_panel(frame, self.mixing, into, *sizes, value, lambda k, n: self._at(value, k, n), transposed)

    def _multiply(
        self, split: RowSplit, height: Dim, table: Register, depth: Dim, panel: Register, sums: Register
    ) -> None:
        frame, sizes, tile, is_chunked = self.frame, self.frame.sizes, split.tile, is_long(depth, FLOAT32)
        fresh = frame.code.constant(0, BOOL)
        with frame.loop(dims.choose(is_chunked, dims.ceil_divide(depth, _CHUNK), 1), trips=1) as chunk:
            skip = chunk * _CHUNK
            terms = dims.choose(is_chunked, dims.minimum(depth - skip, _CHUNK), depth)
            rows = sizes.address(panel, skip * tile.width, FLOAT32)
            operands = Operands(table, sizes(1), sizes(skip), sizes(terms), rows, sums, fresh, rows, sizes(0))
            multiply(split, sizes(height), operands, prefetches=lambda rows: 0)
            if is_chunked != 0:
                totals = frame.scratch(tile.rows * tile.width, FLOAT64)
                with frame.when(is_chunked, likelihood=0):
                    add_to_totals(tile, sums, totals, sizes(height), sizes(chunk) > 0)

    def _score(self, start: Dim, height: Dim) -> None:
        frame, tile = self.frame, self.scoring
        with frame.loop(height) as row:
            pointer = row_or_zeros(frame, self.query, self._at(self.query, start + row, 0), (), self.depth)
            memory.write_word(self.query_table, frame.sizes(row), pointer)
        with frame.loop(self.key_panels) as panel:
            sums = frame.sizes.address(self.scores, panel * tile.rows * tile.width, FLOAT32)
            self._multiply(self.split, height, self.query_table, self.depth, self._key_panel(panel), sums)

    def _score_unpacked(self, start: Dim, height: Dim) -> None:
        frame, code, elements, lanes = self.frame, self.frame.code, Elements(self.frame), self.scoring.lanes
        with frame.nest((height, self.keys)) as (row, key):

            def dot(dtype: DType) -> Register:
                total = code.variable(0, dtype, lanes)

                def accumulate(k: Dim, site: VectorSite) -> None:
                    left = code.convert(elements(self.query, self._at(self.query, start + row, k), site), dtype)
                    right = code.convert(elements(self.key, self._at(self.key, key, k), site), dtype)
                    summed = code.fma(left, right, total.get())
                    total.set(summed if site.mask is None else code.select(site.mask, summed, total.get()))

                frame.vectors(self.depth, lanes, accumulate)
                return arithmetic.fold_lanes("add", total.get())

            score = precise_sum(frame, self.depth, FLOAT32, 1, dot)
            frame.write(self.scores, self._score_place(row, key), score, FLOAT32, VectorSite())

    def _normalize(self, start: Dim, height: Dim) -> None:
        """Softmax without its division. Each pass covers all rows, so that one row's latency hides behind the next."""
        frame, code, lanes = self.frame, self.frame.code, self.scoring.lanes
        elements, lowest = Elements(frame), -scalar_math.inf

        def weights_at(row: Dim, site: VectorSite) -> Register:
            assert site.block is not None
            return frame.sizes.address(self.weights, row * self.pitch + site.block * lanes, FLOAT32)

        with frame.loop(height) as row:
            peak = code.variable(lowest, FLOAT32, lanes)

            def bias(column: Dim, site: VectorSite) -> None:
                place = self._score_place(row, column)
                score = frame.read(self.scores, place, FLOAT32, site, constant=False) * self.node.attrs["scale"]
                for operand in self.bias:
                    shift = elements(operand, self._at(operand, start + row, column), site)
                    score += shift
                    if "fill" in self.node.attrs:
                        score = code.select(shift <= self.node.attrs["fill"], shift, score)
                score = score if site.mask is None else code.select(site.mask, score, lowest)
                memory.store(weights_at(row, site), score)
                # A NaN reaches the result through the sum.
                peak.set(code.select(score > peak.get(), score, peak.get()))

            frame.vectors(self.keys, lanes, bias)
            highest = arithmetic.fold_lanes("max", peak.get())
            if self.node.attrs["zero_masked_rows"]:
                highest = code.select(highest.eq(lowest), 0, highest)
            memory.store(frame.sizes.address(self.row_values, row, FLOAT32), highest)
        with frame.loop(height) as row:
            row_value = frame.sizes.address(self.row_values, row, FLOAT32)
            highest = memory.load(row_value, FLOAT32)

            def exponentiate_row(dtype: DType) -> Register:
                total = code.variable(0, dtype, lanes)

                def exponentiate(column: Dim, site: VectorSite) -> None:
                    weight = math.exp_of_negative(memory.load(weights_at(row, site), FLOAT32, lanes) - highest)
                    memory.store(weights_at(row, site), weight)
                    total.set(total.get() + code.convert(weight, dtype))

                frame.vectors(dims.ceil_divide(self.keys, lanes) * lanes, lanes, exponentiate)
                return arithmetic.fold_lanes("add", total.get())

            weight_sum = precise_sum(frame, self.keys, FLOAT32, 1, exponentiate_row)
            memory.store(row_value, code.select(weight_sum.eq(0), 0, 1 / weight_sum))

    def _finish(self, start: Dim, row: Dim, column: Dim, site: VectorSite, mixed: Register) -> None:
        result = mixed * memory.load(self.frame.sizes.address(self.row_values, row, FLOAT32), FLOAT32)
        index = *self.batch, self.frame.named(start + row, self.split.total), column
        epilogue.finish(self.frame, self.node, index, site, result)

    def _mix_unpacked(self, start: Dim, height: Dim) -> None:
        frame, code = self.frame, self.frame.code
        with frame.loop(height) as row:

            def mix(column: Dim, site: VectorSite) -> None:
                def add_up(dtype: DType) -> Register:
                    total = code.variable(0, dtype, site.lanes)
                    with frame.loop(self.keys) as key:
                        weight = frame.read(self.weights, row * self.pitch + key, FLOAT32, site, constant=False)
                        value = Elements(frame)(self.value, self._at(self.value, key, column), site)
                        total.set(code.fma(code.convert(weight, dtype), code.convert(value, dtype), total.get()))
                    return total.get()

                self._finish(start, row, column, site, precise_sum(frame, self.keys, FLOAT32, site.lanes, add_up))

            frame.vectors(self.features, vector_width(self.features, self.mixing.lanes, 8), mix)

    def _mix(self, start: Dim, height: Dim) -> None:
        frame, sizes, tile = self.frame, self.frame.sizes, self.mixing

        def finish(row: Dim, place: Dim, column: Dim, site: VectorSite) -> None:
            mixed = memory.load(sizes.address(self.mixed, row * tile.width + place, FLOAT32), FLOAT32, tile.lanes)
            self._finish(start, row, column, site, mixed)

        with frame.loop(self.value_panels) as panel:
            split = RowSplit(self.split.total, tile)
            self._multiply(split, height, self.weight_table, self.keys, self._value_panel(panel), self.mixed)
            epilogue.over_panel(frame, tile, panel, self.features, height, finish)


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    attention = _Attention(frame, node)
    attention.emit()
    scores = dims.product(node.output.shape[:-2]) * (node.output.shape[-2] + 4) * attention.keys  # 4 is the packing.
    work = scores * (attention.depth + attention.features + 32) // (2 * frame.target.lanes)
    return dims.product(attention.grid), work


def _accepts(node: Node, target: Target) -> bool:
    if any(value.dtype != FLOAT32 or 0 in value.shape for value in node.inputs):
        return False
    # The kernel walks the result's leading axes and its queries, and needs the operands' sizes written alike.
    (query, key, value, *bias), shape = node.inputs, node.output.shape
    scores = (*shape[:-1], key.shape[-2])
    broadcast = [(x.shape[:-2], shape[:-2]) for x in (query, key, value)] + [(x.shape, scores) for x in bias]
    fits = all(
        size in (1, whole) for part, full in broadcast for size, whole in zip(part[::-1], full[::-1], strict=False)
    )
    return fits and query.shape[-2:] == (shape[-2], key.shape[-1]) and value.shape[-2:] == (scores[-1], shape[-1])


KERNELS = [
    KernelSpec(
        ["fsl::attention"], _emit, _accepts, absorbs=Absorbs.VIEWS | Absorbs.PRODUCERS | Absorbs.EPILOGUE, in_memory=[0]
    )
]
