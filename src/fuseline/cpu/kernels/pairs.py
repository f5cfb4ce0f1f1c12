"""Convolutions by pairs of outputs, as `ops/composites/pairs.py` describes them. A row of the products is one pair.

Each thread transforms a block of rows into its scratch, so that each point's terms are one run of memory.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from fuseline.codegen import memory
from fuseline.codegen.frame import VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu import cost
from fuseline.cpu.kernel_cache import KernelFrame
from fuseline.cpu.kernels import epilogue
from fuseline.cpu.kernels.blocks import Blocks
from fuseline.cpu.kernels.products import Grid, row_or_zeros, tap_source
from fuseline.cpu.kernels.tile import Operands, RowSplit, choose_tile, multiply
from fuseline.cpu.kernels.winograd import is_finite, times
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import BOOL, FLOAT32, INT64
from fuseline.ops.composites.pairs import OUTPUT_MATRIX, PAIRED_CONV
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices
from fuseline.prims.indices import Index
from fuseline.weights.pairs import PIECE, TERMS, Slots


class _Pairs:
    def __init__(self, frame: KernelFrame, node: Node) -> None:
        self.frame, self.node, self.x = frame, node, node.inputs[0]
        stored, *self.others, self.channels, self.columns = map(dims.nominal, node.inputs[1].shape)
        self.slots, self.dilation = Slots(node.attrs["taps"]), node.attrs["dilations"][-1]
        self.slot_depth = math.prod(self.others) * self.channels
        self.depth, self.panel_depth = self.slots.starts[-1] * self.slot_depth, stored * self.slot_depth
        self.tile = tile = choose_tile(frame.target, self.columns, FLOAT32)
        *lines, self.length, _ = node.output.shape
        rows = *lines, cost.pair_count(self.length, self.dilation)
        self.split = RowSplit.of_pixels(rows, tile)
        self.transformed_block = frame.thread_word()
        self.pitch = self.depth + tile.lanes  # A spare vector keeps rows from falling into the same sets of the cache.
        weight_bytes = math.ceil(self.columns / tile.width) * self.depth * tile.row_bytes
        grid = Grid((), rows, self.columns)
        self.blocks = Blocks(frame, grid, self.split, self.pitch * FLOAT32.itemsize, weight_bytes, frame.threads)
        self.terms = frame.scratch(self.blocks.most_tiles * tile.rows * self.pitch, FLOAT32)
        self.table = frame.scratch(self.blocks.most_tiles * tile.rows, INT64)
        self.area = tile.rows * tile.width
        self.sums, self.results = (frame.scratch(count * self.area, FLOAT32) for count in OUTPUT_MATRIX.shape[::-1])

    def emit(self) -> None:
        frame, sizes, tile = self.frame, self.frame.sizes, self.tile
        packed = frame.pointer(self.node.inputs[1], tile.packing(batch_rank=0))
        with self.blocks.units(self._transform_block, self.transformed_block) as (_, first, tiles, panel):
            weights = sizes.address(packed, panel * self.panel_depth * tile.width, FLOAT32)
            stride = frame.named(dims.ceil_divide(tile.unroll * tile.row_bytes, tiles))
            with frame.loop(tiles) as number:
                start, height = self.split.rows(frame, first + number)
                self._prefetch(start, height, panel)
                self._multiply(number, height, weights, stride)
                with frame.code.when(self._transform_sums(height), likelihood=0):
                    self._recompute(start, height, weights)
                self._finish(start, height, panel)

    def _pixel(self, row: Dim, member: Dim = 0) -> Index:
        """One of a pair's outputs, which may lie past the end of its line."""
        *line, pair = map(self.frame.named, self.blocks.row_index(row), self.blocks.grid.rows)
        return *line, self.frame.named(pair + (pair // self.dilation + member) * self.dilation)

    def _source(self, pixel: Index, tap: Index) -> Register:
        position, inside = tap_source(self.node, pixel[1:], tap)
        inside.append(dims.less(position[-1], self.x.shape[-2]))  # The last pair may read past the end even unpadded.
        return row_or_zeros(self.frame, self.x, (pixel[0], *position, 0), inside, self.channels)

    def _transform_block(self, _: Index, first: Dim, tiles: Dim) -> None:
        frame, slots = self.frame, self.slots
        with frame.loop(tiles) as number:
            start, height = self.split.rows(frame, first + number)
            with self.split.places(frame, height) as (slot, row):
                place, pixel = number * self.tile.rows + slot, self._pixel(start + row)
                terms = frame.sizes.address(self.terms, place * self.pitch, FLOAT32)
                memory.write_word(self.table, frame.sizes(place), terms)
                with frame.nest(self.others) as outer:
                    into = frame.sizes.address(terms, indices.linearize(outer, self.others) * self.channels, FLOAT32)
                    if slots.whole:
                        with frame.loop(slots.whole) as piece:
                            self._transform_piece(pixel, outer, piece, PIECE, into)
                    if slots.rest:
                        self._transform_piece(pixel, outer, slots.whole, slots.rest, into)

    def _transform_piece(self, pixel: Index, outer: Index, piece: Dim, taps: int, into: Register) -> None:
        frame, terms = self.frame, TERMS[taps]
        sources = [self._source(pixel, (*outer, piece * PIECE + tap)) for tap in range(taps + 1)]
        matrix = np.array([term.inputs for term in terms.values()])

        def transform(channel: Dim, site: VectorSite) -> None:
            inputs = [frame.read(source, channel, FLOAT32, site) for source in sources]
            for point, term in zip(terms, times(matrix, inputs), strict=True):
                frame.write(into, (self.slots.starts[point] + piece) * self.slot_depth + channel, term, FLOAT32, site)

        frame.vectors(self.channels, frame.target.lanes, transform)

    def _prefetch(self, start: Dim, height: Dim, panel: Dim) -> None:
        """Ask for what a tile's epilogue will touch. The CPU's own prefetcher cannot follow the order of pairs."""
        with self.frame.nest((height, 2)) as (row, member):
            index = *self._pixel(start + row, member), panel * self.tile.width
            epilogue.prefetch(self.frame, self.node, index, self.tile.width)

    def _multiply(self, number: Dim, height: Dim, weights: Register, stride: Dim) -> None:
        """Each tile prefetches its share of the next panel."""
        frame, sizes, tile = self.frame, self.frame.sizes, self.tile
        for point, (begin, end) in enumerate(itertools.pairwise(self.slots.starts)):
            skip, depth = begin * self.slot_depth, (end - begin) * self.slot_depth
            panel = memory.offset(weights, skip * tile.row_bytes)
            ahead = self.panel_depth * tile.row_bytes + number * stride * (depth // tile.unroll)
            operands = Operands(
                table=sizes.address(self.table, number * tile.rows, INT64),
                taps=sizes(1),
                skip=sizes(skip),
                depth=sizes(depth),
                panel=panel,
                sums=memory.offset(self.sums, point * self.area, FLOAT32),
                resume=frame.code.constant(0, BOOL),
                prefetch_start=memory.offset(panel, sizes(ahead)),
                prefetch_stride=sizes(stride),
            )
            multiply(self.split, sizes(height), operands, self.blocks.likely_tiles)

    def _transform_sums(self, height: Dim) -> Register:
        """Gives whether any result is not finite."""
        code, lanes = self.frame.code, self.tile.lanes
        checksum = code.variable(0, FLOAT32, lanes)
        with code.loop(0, self.frame.sizes(height * self.tile.width), lanes) as place:
            sums, results = (memory.offset(x, place, FLOAT32) for x in (self.sums, self.results))
            points = [memory.load(memory.offset(sums, n * self.area, FLOAT32), FLOAT32, lanes) for n in TERMS[PIECE]]
            first, second = times(OUTPUT_MATRIX, points)
            memory.store(results, first)
            memory.store(memory.offset(results, self.area, FLOAT32), second)
            checksum.set(checksum.get() + (first + second))
        return code.any(~is_finite(checksum.get()))

    def _recompute(self, start: Dim, height: Dim, weights: Register) -> None:
        """The transforms can subtract an infinity from itself, so what is not finite is computed again directly."""
        frame, code, sizes, tile = self.frame, self.frame.code, self.frame.sizes, self.tile
        with frame.nest((height, 2, tile.vectors)) as (row, member, vector):
            pixel, total = self._pixel(start + row, member), code.variable(0, FLOAT32, tile.lanes)
            with frame.nest((*self.others, self.node.attrs["taps"])) as tap:
                source = self._source(pixel, tap)
                first = frame.named(self.slots.of_tap(tap[-1])) * self.slot_depth
                first += indices.linearize(tap[:-1], self.others) * self.channels
                with frame.loop(self.channels) as k:
                    factors = sizes.address(weights, (first + k) * tile.width + vector * tile.lanes, FLOAT32)
                    x = memory.load(sizes.address(source, k, FLOAT32), FLOAT32)
                    total.set(code.fma(x, memory.load(factors, FLOAT32, tile.lanes), total.get()))
            place = sizes.address(self.results, member * self.area + row * tile.width + vector * tile.lanes, FLOAT32)
            result = memory.load(place, FLOAT32, tile.lanes)
            memory.store(place, code.select(is_finite(result), result, total.get()))

    def _finish(self, start: Dim, height: Dim, panel: Dim) -> None:
        frame, tile = self.frame, self.tile

        def finish(row: Dim, place: Dim, column: Dim, site: VectorSite) -> None:
            *line, last = self._pixel(start + row, member)
            with frame.when(dims.less(last, self.length) if self.length % (2 * self.dilation) != 0 else 1):
                address = frame.sizes.address(self.results, member * self.area + row * tile.width + place, FLOAT32)
                index = *line, frame.symbol(frame.sizes(last), self.length), column
                epilogue.finish(frame, self.node, index, site, memory.load(address, FLOAT32, tile.lanes))

        with frame.loop(2) as member:
            epilogue.over_panel(frame, tile, panel, self.columns, height, finish)


def _emit(frame: KernelFrame, node: Node) -> tuple[Dim, Dim]:
    pairs = _Pairs(frame, node)
    pairs.emit()
    steps = dims.maximum(pairs.split.total, 4) * pairs.blocks.panels * pairs.tile.vectors
    return pairs.blocks.unit_count, steps * (pairs.depth + 32) // 2


KERNELS = [
    KernelSpec([PAIRED_CONV], _emit, absorbs=Absorbs.VIEWS | Absorbs.PRODUCERS | Absorbs.EPILOGUE, in_memory=[0, 1])
]
