"""The contraction generator: matrix products and channels-last convolutions, as tiles over panels.

A convolution needs no im2col buffer. Each output pixel is a row that is read in several pieces, one for each tap of
the kernel, through a table of pointers; a tap that falls in the padding points at zeros.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from fuseline.codegen import memory, transposing
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.halves import HALVES
from fuseline.codegen.registers import Register
from fuseline.codegen.sums import is_long
from fuseline.cpu import cost
from fuseline.cpu.kernel_cache import KernelFrame
from fuseline.cpu.kernels import epilogue, few_rows
from fuseline.cpu.kernels.blocks import Blocks, even_step
from fuseline.cpu.kernels.products import is_right_transposed, product_of, row_or_zeros, split_rows
from fuseline.cpu.kernels.segments import Segments
from fuseline.cpu.kernels.tile import Operands, RowSplit, Tile, add_to_totals, choose_tile, multiply
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Expr, likely
from fuseline.ir.graph import Node, Value
from fuseline.ir.sealed import Contents, ask
from fuseline.ir.types import FLOAT32, FLOAT64, INT64, DType
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices
from fuseline.prims.indices import Index
from fuseline.target import Target
from fuseline.weights.questions import narrowest_float

_CHUNKS_IN_L2 = 8  # A chunk of a panel is multiplied with all of a block's rows before more is read.
_MOST_CHUNK_BYTES = 128 * 1024
_SHARED_CHUNK_BYTES = 48 * 1024  # Threads that divide the depth take whole chunks.
_FEW_TILES = 8  # With so few they may. It is no count of threads, since the chunks decide a result's last bits.
_PREFETCH_FROM_BYTES = 64 * 1024
_FEW_ROWS = 24  # With more, a product is bound by arithmetic, and widening weights in the tile only adds to that.


def pack_panel(
    frame: Frame,
    tile: Tile,
    into: Register,
    panel: Dim,
    depth: Dim,
    columns: Dim,
    source: Value,
    at: Callable[..., Index],
    transposed: bool,
) -> None:
    """Copy `depth` rows of one panel out of `source`, whose element for a row and column is `at(row, column)`.

    `transposed` says that the elements of a column, not those of a row, are neighbours in memory.
    """
    code, elements = frame.code, Elements(frame)

    def copy(row: Dim, place: Dim, column: Dim, site: VectorSite) -> None:
        x = code.spread(elements(source, at(row, column), site), tile.dtype, tile.lanes)
        x = x if site.mask is None else code.select(site.mask, x, 0)
        memory.store(frame.sizes.address(into, row * tile.width + place, tile.dtype), x)

    def copy_transposed(row: Dim, site: VectorSite) -> None:
        assert site.block is not None
        left = dims.minimum(columns - panel * tile.width, tile.width)
        with frame.loop(dims.ceil_divide(left, tile.lanes)) as vector:
            first = vector * tile.lanes

            def column(place: Dim) -> Register:
                return elements(source, at(row, frame.named(panel * tile.width + first + place, columns)), site)

            corner = frame.sizes.address(into, site.block * tile.lanes * tile.width + first, tile.dtype)
            count = dims.minimum(left - first, tile.lanes)
            transposing.store_columns(frame, corner, tile.dtype, tile.width, count, site, column)

    if columns % tile.width != 0:  # Zero the spare columns: stale data could be subnormal, which is slow to multiply.
        with frame.when(dims.at_most(columns // tile.width, panel)), frame.loop(depth * tile.vectors) as vector:
            zero = code.constant(0, tile.dtype, tile.lanes)
            memory.store(frame.sizes.address(into, vector * tile.lanes, tile.dtype), zero)
    if transposed:
        frame.vectors(depth, tile.lanes, copy_transposed)
    else:
        epilogue.over_panel(frame, tile, panel, columns, depth, copy)


class _Contraction:
    """A unit of work is one block of rows times one panel."""

    def __init__(self, frame: Frame, node: Node, stored: DType | None, threads: int) -> None:
        self.frame, self.node, self.is_packed = frame, node, stored is not None
        self.product = product = product_of(node)
        self.taps = math.prod(product.taps)
        self.depth = self.taps * product.run
        may_fold = self.is_packed and product.run % 2 == 0 and likely(self.depth) >= cost.LEAST_FOLDED_DEPTH
        self.tile = tile = choose_tile(frame.target, product.columns, node.output.dtype, stored, may_fold)
        self.split = split_rows(node, product, tile)
        self.panels = dims.ceil_divide(product.columns, tile.width)

        # Narrow weights are widened in the tile for a few rows, and for more once for a whole block, into scratch.
        self.is_widened = dims.less(_FEW_ROWS, self.split.total) if tile.stored in HALVES else 0
        self.wide_split = replace(self.split, tile=replace(tile, stored=tile.dtype), least=_FEW_ROWS + 1)

        across = dims.product(product.batch) * self.panels
        may_share_depth = isinstance(across, int) and across * max(dims.interval(self.split.tiles)[0], 1) <= _FEW_TILES
        most_bytes = _SHARED_CHUNK_BYTES if may_share_depth else _MOST_CHUNK_BYTES
        chunk_bytes = min(frame.target.l2_bytes // _CHUNKS_IN_L2, most_bytes)
        chunk = chunk_bytes // (tile if self.is_widened == 0 else self.wide_split.tile).row_bytes
        self.run_step = even_step(product.run, chunk, tile.unroll)
        self.tap_step = even_step(self.taps, max(chunk // self.run_step, 1))
        self.weight_bytes = self.panels * self.depth * tile.row_bytes
        self.streams = self.is_packed and likely(self.weight_bytes) >= _PREFETCH_FROM_BYTES
        result_bytes = dims.for_one_sample(dims.product(node.output.shape)) * tile.dtype.itemsize
        self.overflows_cache = result_bytes > frame.target.l2_bytes
        row_bytes = product.row_footprint * tile.dtype.itemsize
        sharing = 1 if self.is_widened == 0 else 2  # A block's tiles share the cost of widening.
        self.blocks = Blocks(frame, product, self.split, row_bytes, self.weight_bytes, threads, self.is_packed, sharing)
        self.chunks = (
            dims.ceil_divide(self.taps, self.tap_step),
            dims.maximum(dims.ceil_divide(product.run, self.run_step), 1),
        )
        self.segments = Segments(frame, self.split, across, self.chunks, threads)

        self.table = frame.scratch(self.blocks.most_tiles * self.taps * tile.rows, INT64)
        self.sums = frame.scratch(self.blocks.most_tiles * tile.rows * tile.width, tile.dtype)
        self.is_long = is_long(self.depth, tile.dtype)  # Each chunk is then summed afresh, and added to `totals`.
        if self.is_long != 0:
            self.totals = frame.scratch(self.blocks.most_tiles * tile.rows * tile.width, FLOAT64)
        if not self.is_packed or self.is_widened != 0:
            self.packed = frame.scratch(self.tap_step * self.run_step * tile.width, tile.dtype)

    def emit(self) -> None:
        with self.blocks.segmented_units(self._fill_table, self.segments.count) as unit:
            self._multiply_panel(*unit)

    def _fill_table(self, batch: Index, first: Dim, tiles: Dim) -> None:
        frame, product, tile = self.frame, self.product, self.tile
        with frame.loop(tiles) as number:
            start, height = self.split.rows(frame, first + number)
            with self.split.places(frame, height) as (place, row):
                row_index = self.blocks.row_index(start + row)
                with frame.nest(product.taps) as tap:
                    pointer = row_or_zeros(
                        frame, self.node.inputs[0], *product.left(batch, row_index, tap), product.run
                    )
                    entry = (number * self.taps + indices.linearize(tap, product.taps)) * tile.rows + place
                    memory.store(frame.sizes.address(self.table, entry, INT64), pointer)

    def _multiply_panel(self, batch: Index, first: Dim, tiles: Dim, panel: Dim, segment: Dim) -> None:
        """Multiply a block by a panel, a chunk of the depth at a time, and finish each tile after its last chunk."""
        frame, sizes, product, tile = self.frame, self.frame.sizes, self.product, self.tile
        with self.segments.chunks(segment) as ((tap_chunk, run_chunk), is_later, is_last):
            tap, skip = tap_chunk * self.tap_step, run_chunk * self.run_step
            taps, run = dims.minimum(self.taps - tap, self.tap_step), dims.minimum(product.run - skip, self.run_step)
            weights = self._chunk(batch, panel, tap * product.run + skip, taps * run)
            if self.is_widened != 0:
                with frame.when(self.is_widened):
                    self._widen(weights, taps * run)
            # While this chunk is multiplied, each tile prefetches its share of the next one.
            stride: Dim = 0
            following: Dim = 0
            if self.streams:
                stride = frame.named(dims.ceil_divide(tile.unroll * tile.row_bytes, tiles))
                following = (taps * run - self.blocks.backwards * is_last * 2 * self.depth) * tile.row_bytes
            with frame.loop(tiles) as number:
                start, height = self.split.rows(frame, first + number)
                place = (number if self.chunks != (1, 1) else 0) * tile.rows * tile.width
                sums = sizes.address(self.sums, place, tile.dtype)
                operands = Operands(
                    table=sizes.address(self.table, (number * self.taps + tap) * tile.rows, INT64),
                    taps=sizes(taps),
                    skip=sizes(skip),
                    depth=sizes(run),
                    panel=weights,
                    sums=sums,
                    resume=sizes.condition(is_later * (1 - self.is_long)),
                    prefetch_start=memory.offset(
                        weights, sizes(following + number * stride * taps * (run // tile.unroll))
                    ),
                    prefetch_stride=sizes(stride),
                )
                if self.overflows_cache:
                    with frame.when(is_last):
                        self._prefetch_results(batch, start, height, panel)
                with frame.when(1 - self.is_widened):
                    self._multiply(self.split, height, operands)
                if self.is_widened != 0:
                    with frame.when(self.is_widened):
                        self._multiply(self.wide_split, height, replace(operands, panel=self.packed))
                if self.is_long != 0:
                    with frame.when(self.is_long, likelihood=0):
                        totals = sizes.address(self.totals, place, FLOAT64)
                        add_to_totals(tile, sums, totals, sizes(height), sizes.condition(is_later))
                across = indices.linearize((*batch, panel), (*product.batch, self.panels))
                with frame.when(is_last), self.segments.when_whole(across, first + number, segment, height, sums):
                    self.blocks.finish(self.node, product, batch, start, height, panel, sums)

    def _prefetch_results(self, batch: Index, start: Dim, height: Dim, panel: Dim) -> None:
        with self.frame.loop(height) as row:
            index = self.product.result(batch, self.blocks.row_index(start + row), panel * self.tile.width)
            epilogue.prefetch(self.frame, self.node, index, self.tile.width)

    def _chunk(self, batch: Index, panel: Dim, start: Dim, depth: Dim) -> Register:
        frame, product, tile, right = self.frame, self.product, self.tile, self.node.inputs[1]
        if self.is_packed:
            packed = frame.pointer(right, tile.packing(product.batch_rank, product.groups))
            row = (product.matrix(batch) * self.panels + panel) * self.depth + start
            return frame.sizes.address(packed, row * tile.width, tile.stored)

        def element(row: Dim, column: Dim) -> Index:
            return product.right(batch, start + row if transposed else frame.named(start + row, self.depth), column)

        transposed = is_right_transposed(self.node)
        pack_panel(frame, tile, self.packed, panel, frame.named(depth), product.columns, right, element, transposed)
        return self.packed

    def _widen(self, weights: Register, depth: Dim) -> None:
        frame, tile, lanes = self.frame, self.tile, self.tile.lanes * self.tile.fold
        with frame.code.loop(0, frame.sizes(depth * tile.width), tile.vectors * lanes) as first:
            narrow, wide = memory.offset(weights, first, tile.stored), memory.offset(self.packed, first, tile.dtype)
            for place in range(0, tile.vectors * lanes, lanes):
                vector = memory.load(memory.offset(narrow, place, tile.stored), tile.stored, lanes)
                memory.store(memory.offset(wide, place, tile.dtype), vector)

    def _multiply(self, split: RowSplit, height: Dim, operands: Operands) -> None:
        """With symbolic rows, small weights take the same tiles as large ones, since there are many to compile."""
        sizes, is_fixed = self.frame.sizes, isinstance(split.total, int)
        may_be_alone = self.streams and self.node.kind == "fsl::matmul" and split.least <= split.tile.rows
        is_alone = dims.at_most(split.total, split.tile.rows) if may_be_alone else 0
        sharing = None if is_fixed and not self.streams else self.blocks.likely_tiles
        multiply(
            split, sizes(height), operands, sharing, sizes.condition(is_alone) if isinstance(is_alone, Expr) else None
        )


def _emit(frame: KernelFrame, node: Node) -> tuple[Dim, Dim]:
    contraction = _Contraction(frame, node, frame.variant, frame.threads)
    product, tile = contraction.product, contraction.tile
    is_plain = node.kind == "fsl::matmul" and frame.variant is None and tile.dtype == FLOAT32
    is_few = few_rows.has_few_rows(frame, node, contraction.split.total) if is_plain else 0
    units = (1 - is_few) * contraction.blocks.unit_count * contraction.segments.count
    if is_few != 1:
        with frame.when(1 - is_few):
            contraction.emit()
    if is_few != 0:
        with frame.when(is_few):
            units += is_few * few_rows.multiply_few_rows(frame, node)
    # A few rows take as long as four, since loading the weights is then what bounds them.
    steps = dims.product(product.batch) * dims.maximum(contraction.split.total, 4) * contraction.panels * tile.vectors
    return units, steps * (contraction.depth + 8) // 2


def _cycles(node: Node, target: Target) -> float:
    if node.kind == "fsl::conv":
        return cost.tiled(target, cost.Convolution.of(node))
    *rows, columns = map(dims.for_one_sample, node.output.shape)
    lanes = target.vector_bytes // node.output.dtype.itemsize
    return cost.product(target, math.prod(rows), dims.for_one_sample(node.inputs[0].shape[-1]), columns, lanes)


def _weight_storage(node: Node, constants: Mapping[Value, Contents], target: Target) -> DType | None:
    """The type to pack a constant right operand in: a narrow one if that loses nothing and rows may be few.

    Any other right operand is packed as the kernel runs.
    """
    if (weight := constants.get(node.inputs[1])) is None:
        return None
    rows = dims.product(node.output.shape[:-1])  # A sequence may be one token long, but an image is rarely one pixel.
    fewest = dims.interval(rows)[0] if node.kind == "fsl::matmul" else dims.for_one_sample(rows)
    if weight.dtype == FLOAT32 and fewest <= _FEW_ROWS:
        return ask(narrowest_float, weight)
    return weight.dtype


KERNELS = [
    KernelSpec(
        ["fsl::matmul", "fsl::conv"],
        _emit,
        cost=_cycles,
        absorbs=Absorbs.VIEWS | Absorbs.PRODUCERS | Absorbs.EPILOGUE,
        in_memory=[0],
        variant=_weight_storage,
    )
]
