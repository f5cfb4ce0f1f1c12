"""The register tile that every matrix product, convolution and attention is made of.

A tile multiplies a few rows, each read through its own pointer, by a panel: `width` columns of the right operand,
stored row after row. One function per tile shape serves a whole model, which keeps compile time low.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.frame import Frame
from fuseline.codegen.registers import POINTER, Register
from fuseline.cpu import cost
from fuseline.cpu.kernels import x86_tile
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape, likely
from fuseline.ir.types import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType
from fuseline.structs import frozen
from fuseline.target import LINE, Target
from fuseline.weights.panels import Panels

_LEAST_PREFETCHES = 2  # So few cost nothing, and layers that need fewer or none then share their tiles with the rest.


@frozen
class Tile:
    rows: int
    vectors: int
    lanes: int  # Columns to a vector.
    dtype: DType
    stored: DType  # A panel's type, which may be narrower than the arithmetic.
    fold: int = 1  # With 2, each column takes two lanes of a register, for neighbours in depth.

    @property
    def unroll(self) -> int:
        """The most steps in depth for each turn. LLVM would reorder unrolled integer sums, and run out of registers."""
        return 4 * self.fold if self.dtype in FLOATS else 1

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def row_bytes(self) -> int:
        """The size of one row of a panel."""
        return self.width * self.stored.itemsize

    def packing(self, batch_rank: int, groups: int = 1) -> Panels:
        return Panels(self.width, self.stored, self.fold, batch_rank, groups)


def choose_tile(
    target: Target, columns: Dim, dtype: DType, stored: DType | None = None, may_fold: bool = False
) -> Tile:
    """The cheapest tile for so many columns.

    Few columns leave lanes idle, and cost a load for every product. Folding the depth in two mends both.
    `may_fold` promises that the panels are packed by `Tile.packing`, and that every call's skip and depth are even.
    """
    lanes = target.vector_bytes // dtype.itemsize
    _, rows, vectors, fold = cost.cheapest_tile(target, likely(columns), lanes, may_fold and dtype == FLOAT32)
    return Tile(rows, vectors, lanes // fold, dtype, stored or dtype, fold)


@frozen
class RowSplit:
    """`total` rows shared evenly among as few tiles as possible, so that no tile is left with one slow row."""

    total: Dim
    tile: Tile
    least: int = 1  # What `total` is known to reach.
    # A short tile is run as the lowest of `heights`, which spares compiling the others. Its spare rows must be
    # readable: those of a table come from `places`, and those in scratch may be stale. Their sums are never used.
    only_tall: bool = False

    @classmethod
    def of_pixels(cls, shape: Shape, tile: Tile) -> RowSplit:
        """For (batch, *pixels). A sequence may well be a few steps long, but an image is rarely so small."""
        sides = [size for size in shape[1:] if size != 1]
        return cls(dims.product(shape), tile, only_tall=len(sides) > 1 and not isinstance(dims.product(sides), int))

    @property
    def tiles(self) -> Dim:
        return dims.ceil_divide(self.total, self.tile.rows)

    def rows(self, frame: Frame, number: Dim) -> tuple[Dim, Dim]:
        """The first row of a tile, and how many it has."""
        least = dims.floor_divide(self.total, self.tiles)
        least, taller = frame.named(least), frame.named(self.total - least * self.tiles)
        start = number * least + dims.minimum(number, taller)
        return frame.named(start, self.total), frame.named(least + dims.less(number, taller))

    @contextmanager
    def places(self, frame: Frame, height: Dim) -> Iterator[tuple[Dim, Dim]]:
        """The loop over the rows that a tile's function reads. It gives each one's place, and the row to put there."""
        with frame.loop(frame.named(dims.maximum(height, min(self.heights))) if self.only_tall else height) as place:
            yield place, frame.named(dims.minimum(place, height - 1)) if self.only_tall else place

    def is_rare(self, height: int) -> bool:
        """Whether only a call with few rows has tiles of this height."""
        return not isinstance(self.total, int) and height < self.tile.rows - 1

    @property
    def heights(self) -> list[int]:
        """Every height that a tile is run at, lowest first."""
        if isinstance(self.total, int) and isinstance(self.tiles, int):
            return sorted({self.total // self.tiles, -(-self.total // self.tiles)})
        rows = self.tile.rows
        least = rows * (rows - 1) if self.only_tall else self.least
        lowest = min(total // math.ceil(total / rows) for total in range(least, least + rows + 1))
        return list(range(lowest, rows + 1))


@frozen
class Operands:
    """What one call of a tile works on."""

    table: Register  # For each tap, `tile.rows` pointers to rows.
    taps: Register
    skip: Register  # Elements to pass over at the start of each row.
    depth: Register  # Elements to take from each row.
    panel: Register
    sums: Register  # Where the results go, `tile.width` to a row.
    resume: Register  # Whether to add to what `sums` holds.
    prefetch_start: Register
    prefetch_stride: Register  # Bytes, for each `tile.unroll` rows of the panel.


def multiply(
    split: RowSplit, height: Register, operands: Operands, sharing: int | None, is_alone: Register | None = None
) -> None:
    """Run the tile of `height` rows. About `sharing` tiles divide the prefetching, if there is any to do.

    With `is_alone` that is only a guess. A tile that fetched a part of the weights would be slower than with none.
    """
    code, tile = height.code, split.tile
    turn_bytes = 0 if sharing is None else tile.unroll * tile.row_bytes

    def function(rows: int, is_rare: bool) -> str:
        lines = lines_to_prefetch(turn_bytes, rows, 1 if is_rare or sharing is None else sharing)
        return _tile_function(code.module, tile, rows, lines, is_rare)

    functions = {rows: function(rows, split.is_rare(rows)) for rows in split.heights}
    if is_alone is not None:
        tall = [rows for rows in split.heights if not split.is_rare(rows)]
        functions |= {-rows: function(rows, is_rare=True) for rows in tall}
        height = code.select(is_alone & (height >= min(tall)), -height, height)
    call_by_height(height, functions, *vars(operands).values())


def call_by_height(height: Register, functions: Mapping[int, str], *arguments: Register | int) -> None:
    """Any other height takes the first function. One call through a pointer compiles much sooner than a call each."""
    code, ((_, first), *others) = height.code, functions.items()
    chosen = code.address_of(first)
    for rows, name in others:
        chosen = code.select(height.eq(rows), code.address_of(name), chosen)
    code.call(chosen if others else first, None, *arguments)


def lines_to_prefetch(turn_bytes: int, height: int, tiles: int) -> int:
    """For each turn of a tile's loop, where `tiles` share the prefetching of as many weights as each one reads.

    With a row or two there is no arithmetic to hide behind, and the CPU's own prefetcher streams faster.
    """
    return 0 if height <= 2 else max(math.ceil(turn_bytes / LINE / tiles), _LEAST_PREFETCHES)


def add_to_totals(tile: Tile, sums: Register, totals: Register, rows: Register, resume: Register) -> None:
    """Add a tile's `sums` to its float64 `totals`, or start those, and leave the rounded totals in `sums`."""
    code = sums.code
    with code.loop(0, rows * tile.width, tile.lanes) as place:
        narrow, wide = memory.offset(sums, place, FLOAT32), memory.offset(totals, place, FLOAT64)
        earlier = code.select(resume, memory.load(wide, FLOAT64, tile.lanes), 0)
        total = earlier + code.convert(memory.load(narrow, FLOAT32, tile.lanes), FLOAT64)
        memory.store(wide, total)
        memory.store(narrow, code.convert(total, FLOAT32))


def _tile_function(module: Module, tile: Tile, rows: int, prefetches: int, is_rare: bool) -> str:
    is_assembled, cells = x86_tile.accepts(module.target, tile), rows * tile.vectors
    chains = 1 if cells >= cost.BUSY_SUMS - 2 else min(2 if cells >= 3 else 4, tile.unroll)
    # LLVM's time goes with the number of steps that it is given.
    unroll = chains * tile.fold if is_rare and rows > 1 and not is_assembled else tile.unroll
    prefetches = math.ceil(prefetches * unroll / tile.unroll)
    name = f"tile.{tile.dtype}.{tile.stored}.{rows}of{tile.rows}x{tile.width}by{tile.fold}.{unroll}.{prefetches}"
    if name in module.functions:
        return name
    code = Code(module, [POINTER, INT64, INT64, INT64, POINTER, POINTER, BOOL, POINTER, INT64])
    if is_assembled:
        x86_tile.write(Operands(*code.parameters), tile, rows, chains, prefetches)
    else:
        _write(Operands(*code.parameters), tile, rows, chains, prefetches, unroll)
    return code.define(name, optimize=not is_assembled)


def _write(given: Operands, tile: Tile, rows: int, chains: int, prefetches: int, unroll: int) -> None:
    code, dtype = given.table.code, tile.dtype
    cells = [(row, column) for row in range(rows) for column in range(tile.vectors)]
    stride = given.prefetch_stride if unroll == tile.unroll else given.prefetch_stride / (tile.unroll // unroll)
    sums = [{cell: code.variable(0, dtype, tile.lanes * tile.fold) for cell in cells} for _ in range(chains)]

    def result(row: int, column: int) -> Register:
        return memory.offset(given.sums, row * tile.width + column * tile.lanes, dtype)

    with code.when(given.resume):
        for cell in cells:
            sums[0][cell].set(_folded(memory.load(result(*cell), dtype, tile.lanes), tile.fold))
    panel, ahead = code.variable(given.panel), code.variable(given.prefetch_start)
    with code.loop(0, given.taps) as tap:
        pointers = [
            memory.read_word(memory.offset(given.table, tap * tile.rows, INT64), row, POINTER) for row in range(rows)
        ]
        unrolled_end, end = given.skip + (given.depth & -unroll), given.skip + given.depth
        loops = [(given.skip, unrolled_end, unroll), (unrolled_end, end, tile.fold)]
        for begin, stop, count in loops[: 1 if unroll == tile.fold else 2]:
            with code.loop(begin, stop, count) as k:
                lefts, right = [memory.offset(pointer, k, dtype) for pointer in pointers], panel.get()
                held = [{cell: total.get() for cell, total in chain.items()} for chain in sums[: count // tile.fold]]
                for step in range(count // tile.fold):
                    _step(tile, lefts, right, step * tile.fold, held[step % chains])
                for chain, totals in zip(sums, held, strict=False):
                    for cell, total in totals.items():
                        chain[cell].set(total)
                panel.set(memory.offset(right, count * tile.row_bytes))
                if prefetches and count == unroll:
                    for line in range(prefetches):
                        memory.prefetch(memory.offset(ahead.get(), line * LINE), level=2)
                    ahead.set(memory.offset(ahead.get(), stride))
    for cell in cells:
        total = sum((chain[cell].get() for chain in sums[1:]), sums[0][cell].get())
        memory.store(result(*cell), total if tile.fold == 1 else _add_neighbours(total))


def _folded(sums: Register, fold: int) -> Register:
    """Each of `sums`, followed by zeros in the other lanes of its column."""
    picks = [sums.lanes if lane % fold else lane // fold for lane in range(sums.lanes * fold)]
    return sums if fold == 1 else sums.code.shuffle(sums, sums.code.constant(0, sums.dtype, sums.lanes), picks)


def _add_neighbours(x: Register) -> Register:
    # Shuffles would become x86's horizontal add, which reaches only 16 registers, and a tile's sums would spill.
    code, pairs = x.code, x.code.bitcast(x, INT64)
    even, odd = (code.bitcast(code.convert(half, INT32), x.dtype) for half in (pairs, pairs >> 32))
    return even + odd


def _step(tile: Tile, lefts: list[Register], right: Register, step: int, sums: dict[tuple[int, int], Register]) -> None:
    code, lanes = right.code, tile.lanes * tile.fold
    places = (step * tile.width + column * lanes for column in range(tile.vectors))
    columns = [memory.load(memory.offset(right, place, tile.stored), tile.stored, lanes) for place in places]
    for row, pointer in enumerate(lefts):
        address = memory.offset(pointer, step, tile.dtype)
        if tile.fold == 1:
            left = code.spread(memory.load(address, tile.dtype), tile.dtype, lanes)
        else:  # One load spreads both, as if they were a single wider number.
            left = code.bitcast(code.spread(memory.load(address, FLOAT64), FLOAT64, tile.lanes), tile.dtype)
        for column, weights in enumerate(columns):
            sums[row, column] = code.fma(left, weights, sums[row, column])
