"""How a product is cut into units of work, each one block of rows times one panel, and shared among threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fuseline.codegen import memory
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels import epilogue
from fuseline.cpu.kernels.products import Grid, Product
from fuseline.cpu.kernels.tile import RowSplit
from fuseline.cpu.threads import CYCLES_PER_THREAD, THREADS
from fuseline.ir import dims
from fuseline.ir.dims import Dim, likely
from fuseline.ir.graph import Node
from fuseline.ir.types import INT64
from fuseline.prims import indices
from fuseline.prims.indices import Index

_BLOCK_SHARE_OF_L2 = 0.25
_LEAST_BLOCK_TILES, _MOST_BLOCK_TILES = 4, 36
_FEW_PANELS = 4  # With fewer panels than this for each thread, one panel more or less unbalances the threads.
_COARSE_CYCLES = 4 * CYCLES_PER_THREAD  # A smaller unit is not worth cutting up for more threads.
_MOST_ALTERNATING = 4  # Alternating sweeps help until a thread's weights are this many times its L2 cache.


def even_step(total: Dim, most: int, multiple: int = 1) -> int:
    """A step of at most about `most` that cuts `total` into equal pieces."""
    if not isinstance(total, int):
        return most
    return math.ceil(total / math.ceil(total / most) / multiple) * multiple


class Blocks:
    """Every choice is a condition on the sizes, so symbolic ones are settled at each call.

    `row_bytes` is what one more row of a block takes in the cache. `is_packed` says that the weights are constants in
    panels. A block has at least `sharing` times the usual number of tiles.
    """

    def __init__(
        self,
        frame: Frame,
        grid: Grid,
        split: RowSplit,
        row_bytes: Dim,
        weight_bytes: Dim,
        threads: int,
        is_packed: bool = True,
        sharing: int = 1,
    ) -> None:
        self.frame, self.grid, self.split = frame, grid, split
        target, tile, tiles = frame.target, split.tile, split.tiles
        self.panels = dims.ceil_divide(grid.columns, tile.width)
        fitting = int(target.l2_bytes * _BLOCK_SHARE_OF_L2) // (likely(row_bytes) * tile.rows)
        self.most_tiles = even_step(tiles, min(max(fitting, _LEAST_BLOCK_TILES * sharing), _MOST_BLOCK_TILES))

        keeps_rows = self._keeps_rows(row_bytes, weight_bytes, threads) if is_packed else 0
        across = dims.product(grid.batch) * self.panels
        is_uneven = dims.less(0, across % threads) * dims.less(across, _FEW_PANELS * threads)
        is_balanced = dims.maximum(keeps_rows, is_uneven)  # Each thread then gets as many blocks as the others.
        blocks = dims.minimum(dims.ceil_divide(dims.ceil_divide(tiles, self.most_tiles), threads) * threads, tiles)
        self.block_tiles = dims.choose(is_balanced, dims.ceil_divide(tiles, dims.maximum(blocks, 1)), self.most_tiles)
        self.count = dims.ceil_divide(tiles, dims.maximum(self.block_tiles, 1))
        self.likely_tiles = self.block_tiles if isinstance(self.block_tiles, int) else 3

        # Stored code may run on more threads than it was compiled for, and its blocks then shrink to go round.
        self._run_tiles = self.block_tiles
        rows = min(self.most_tiles, likely(tiles)) * tile.rows
        unit_cycles = rows * likely(weight_bytes) // (2 * target.vector_bytes * max(likely(self.panels), 1))
        if threads > 1 and self.block_tiles != 1 and unit_cycles > _COARSE_CYCLES:
            least = dims.choose(dims.less(threads, THREADS), 1, self.most_tiles)
            finer = dims.maximum(tiles * across // (_FEW_PANELS * THREADS), least)
            self._run_tiles = dims.minimum(self.block_tiles, finer)
        self._run_count = dims.ceil_divide(tiles, dims.maximum(self._run_tiles, 1))

        # Threads take consecutive units. They divide whichever operand is larger, and each reads all of the other.
        # A strip of the weights stays in the last cache while every block of rows passes it.
        outweighs = dims.less(split.total * row_bytes, weight_bytes) if isinstance(self.panels, int) else 0
        by_columns, share = outweighs * (1 - keeps_rows), likely(weight_bytes) / threads
        strips = threads * math.ceil(share / target.l3_bytes)
        if isinstance(self.panels, int) and self.panels and strips:  # An empty strip would leave its thread idle.
            strips = math.ceil(self.panels / math.ceil(self.panels / strips))
        self._strips = dims.maximum(by_columns * strips, 1)
        self._strip_panels = dims.ceil_divide(self.panels, self._strips)
        self.unit_count = dims.product(grid.batch) * self._strips * self._run_count * self._strip_panels

        # In a loop, weights that just overflow the cache would all be evicted before their next use. Every other
        # iteration therefore takes the panels last first, and starts with those that are still there.
        self.backwards: Dim = 0
        if is_packed and by_columns != 0 and 0.5 < share / target.l2_bytes <= _MOST_ALTERNATING:
            is_odd = frame.symbol(frame.argument("iteration", INT64) & 1, 2)
            self.backwards = frame.named(is_odd * by_columns, 2)

    def _keeps_rows(self, row_bytes: Dim, weight_bytes: Dim, threads: int) -> Dim:
        """The condition for dividing by rows: each thread reads all the weights, and keeps its rows in its cache."""
        if threads == 1 or likely(weight_bytes) > self.frame.target.l2_bytes:
            return 0
        # Divided by columns, a thread reads every row, and its share of the result goes to another core and back.
        moved = row_bytes + 2 * self.grid.columns * self.split.tile.dtype.itemsize // threads
        return dims.at_most(2 * threads, self.split.tiles) * dims.at_most(weight_bytes, self.split.total * moved)

    @contextmanager
    def units(
        self, prepare: Callable[[Index, Dim, Dim], None], prepared: Register | None = None
    ) -> Iterator[tuple[Index, Dim, Dim, Dim]]:
        """The loop over units. It gives each one's batch, its block's first tile and number of tiles, and its panel.

        `prepare` gets the first three whenever the block changes. With `prepared`, which is `Frame.thread_word`, its
        work also lasts from one of a thread's calls to the next.
        """
        with self.segmented_units(prepare, 1, prepared) as unit:
            yield unit[:4]

    @contextmanager
    def segmented_units(
        self, prepare: Callable[[Index, Dim, Dim], None], segments: Dim, prepared: Register | None = None
    ) -> Iterator[tuple[Index, Dim, Dim, Dim, Dim]]:
        """As `units`, with each cut into `segments` of the depth. It gives the segment's number too."""
        frame, grid = self.frame, self.grid
        strips, blocks, strip_panels = map(frame.named, (self._strips, self._run_count, self._strip_panels))
        block_tiles, cuts = frame.named(self._run_tiles), [] if segments == 1 else [frame.named(segments)]
        with frame.units((*grid.batch, strips, blocks, strip_panels, *cuts)) as digits:
            *batch, strip, block, place, segment = digits if cuts else (*digits, 0)
            first = block * block_tiles
            tiles = frame.named(dims.minimum(self.split.tiles - first, block_tiles), self.most_tiles + 1)
            with frame.on_change(indices.linearize((*batch, block), (*grid.batch, blocks)), prepared):
                prepare(tuple(batch), first, tiles)
            panel = strip * strip_panels + place + self.backwards * (strip_panels - 1 - 2 * place)
            with frame.when(dims.less(panel, self.panels)):
                yield tuple(batch), first, tiles, frame.named(panel, self.panels), segment

    def row_index(self, row: Dim) -> Index:
        return indices.delinearize(self.frame.named(row, self.split.total), self.grid.rows)

    def finish(
        self, node: Node, product: Product, batch: Index, start: Dim, height: Dim, panel: Dim, sums: Register
    ) -> None:
        """Pass a tile's `sums` through the epilogue of `node`."""
        frame, tile = self.frame, self.split.tile

        def finish(row: Dim, place: Dim, column: Dim, site: VectorSite) -> None:
            address = frame.sizes.address(sums, row * tile.width + place, tile.dtype)
            result = memory.load(address, tile.dtype, tile.lanes)
            epilogue.finish(frame, node, product.result(batch, self.row_index(start + row), column), site, result)

        epilogue.over_panel(frame, tile, panel, product.columns, height, finish)
