"""Sharing a product's depth among threads, where its rows and columns are too few to go round."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fuseline.codegen import memory
from fuseline.codegen.frame import Frame
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.tile import RowSplit
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape
from fuseline.ir.types import INT64
from fuseline.prims import indices
from fuseline.prims.indices import Index

_LEAST_CHUNKS = 3  # Fewer do not pay for a thread.
_MOST_SEGMENTS = 16  # One thread adds them up.


class Segments:
    """The `chunks` of the depth, in `count` runs. There are `across` panels, over the whole batch.

    The count follows from the sizes and the threads that the code is compiled for, and the sums are added in order. So
    a result does not depend on which threads come, or when.
    """

    def __init__(self, frame: Frame, split: RowSplit, across: Dim, chunks: Shape, threads: int) -> None:
        self._frame, self._split, self._chunks = frame, split, chunks
        self._total = total = dims.product(chunks)
        self.count: Dim = 1
        if isinstance(total, int) and isinstance(across, int) and across:
            most = min(total // _LEAST_CHUNKS, threads // across, _MOST_SEGMENTS)
            if most > 1:
                self.count = dims.maximum(dims.minimum(threads // across // dims.maximum(split.tiles, 1), most), 1)
        if self.count != 1:
            self._tile_size = split.tile.rows * split.tile.width
            self._finished = frame.counters(threads // 2)
            self._partial_sums = frame.shared(threads * self._tile_size, split.tile.dtype)

    @contextmanager
    def chunks(self, segment: Dim) -> Iterator[tuple[Index, Dim, Dim]]:
        """The loop over a segment. It gives each chunk's index, whether one came before it, and whether it is last."""
        frame = self._frame
        if self.count == 1:
            with frame.nest(self._chunks) as index:
                yield index, dims.less(0, sum(index)), dims.equal(sum(index) + len(index), sum(self._chunks))
            return
        first, end = (frame.named(self._total * place // self.count) for place in (segment, segment + 1))
        with frame.loop(end - first) as step:
            index = indices.delinearize(frame.named(first + step, self._total), self._chunks)
            yield index, dims.less(0, step), dims.equal(first + step + 1, end)

    @contextmanager
    def when_whole(self, panel: Dim, tile_number: Dim, segment: Dim, height: Dim, sums: Register) -> Iterator[None]:
        """Hand in a segment's `sums`. The body runs on the thread that hands in the last, with the total in `sums`."""
        if self.count == 1:
            yield
            return
        frame, tile = self._frame, self._split.tile
        code, sizes, cell = frame.code, frame.sizes, panel * self._split.tiles + tile_number

        def partial(number: Dim, vector: Dim) -> Register:
            place = (cell * self.count + number) * self._tile_size + vector * tile.lanes
            return sizes.address(self._partial_sums, place, tile.dtype)

        awaited = code.variable(0)
        with frame.when(dims.less(1, self.count)):
            with frame.loop(height * tile.vectors) as vector:
                own = memory.load(sizes.address(sums, vector * tile.lanes, tile.dtype), tile.dtype, tile.lanes)
                memory.store(partial(segment, vector), own)
            earlier = memory.atomic_update("add", sizes.address(self._finished, cell, INT64), 1)
            awaited.set(sizes(self.count - 1) - earlier)
            with code.when(awaited.get().eq(0)), frame.loop(height * tile.vectors) as vector:
                total = code.variable(memory.load(partial(0, vector), tile.dtype, tile.lanes))
                with frame.loop(self.count - 1) as number:
                    total.set(total.get() + memory.load(partial(number + 1, vector), tile.dtype, tile.lanes))
                memory.store(sizes.address(sums, vector * tile.lanes, tile.dtype), total.get())
        with code.when(awaited.get().eq(0)):
            yield
