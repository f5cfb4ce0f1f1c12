"""Matrix products with constant weights that are quantised in blocks, and stay packed in memory.

Each thread copies a block of rows into its scratch, rounded to integers if the product allows that. A few rows unpack
the weights in registers, as they are read. More rows share a panel that is unpacked once, into scratch.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fuseline.codegen import memory
from fuseline.codegen.arithmetic import fold_lanes
from fuseline.codegen.registers import Register
from fuseline.cpu.kernel_cache import KernelFrame
from fuseline.cpu.kernels.blocks import Blocks
from fuseline.cpu.kernels.products import product_of, row_or_zeros
from fuseline.cpu.kernels.quantized.packed_tile import PackedTile
from fuseline.cpu.kernels.tile import RowSplit
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import FLOAT32, INT32, UINT8, DType
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices
from fuseline.prims.define import Array
from fuseline.prims.indices import Index
from fuseline.structs import frozen
from fuseline.target import LINE
from fuseline.weights.panels import Panels

_FEW_ROWS = 3


@frozen
class ColumnPanels:
    """Packs a matrix that has a row for each column of the product, reading its bytes as elements of `dtype`."""

    width: int
    dtype: DType

    def __call__(self, array: Array, allocate: Callable[[tuple[int, ...], DType], Array]) -> Array:
        return Panels(self.width, self.dtype, 1, 0, 1)(np.ascontiguousarray(array).view(self.dtype).T, allocate)

    def unpack(self, packed: Array, array: Array) -> None:
        rows = np.empty(array.shape, array.dtype)
        Panels(self.width, self.dtype, 1, 0, 1).unpack(packed, rows.view(self.dtype).T)
        array[...] = rows


class _PackedProduct:
    def __init__(self, frame: KernelFrame, node: Node) -> None:
        self.frame, self.node, self.product = frame, node, product_of(node)
        self.tile = tile = PackedTile.choose(frame.target, node)
        self.depth = dims.nominal(self.product.run)
        self.runs = math.ceil(self.depth / tile.run)
        self.tile_bytes = self.runs * tile.shape.rows * tile.record_bytes
        split = RowSplit(dims.product(self.product.rows), tile.shape)
        self.packed_block = frame.thread_word()
        weight_bytes = dims.product(node.inputs[1].shape)
        self.blocks = Blocks(frame, self.product, split, self.runs * tile.record_bytes, weight_bytes, frame.threads)
        self.records = frame.scratch(self.blocks.most_tiles * self.tile_bytes, UINT8)
        self.totals = frame.scratch(tile.shape.rows * tile.shape.width, FLOAT32)

    def emit(self) -> None:
        frame, blocks, tile = self.frame, self.blocks, self.tile
        few, total = min(_FEW_ROWS, tile.shape.rows), blocks.split.total
        has_many = dims.less(few, total)
        heights = {False: [n for n in blocks.split.heights if n <= few] if has_many != 1 else []}
        heights[True] = RowSplit(total, tile.shape, least=few + 1).heights if has_many != 0 else []
        with blocks.units(self._pack, self.packed_block) as (batch, first, tiles, panel):
            weights, scales = self._panel(1, panel), self._panel(2, panel)
            zeros = scales if tile.zeros is None else self._panel(3, panel)
            planes = weights
            if has_many != 0 and tile.planes > 1:
                planes = frame.scratch(self.runs * tile.words * tile.planes * tile.shape.width, INT32)
                with frame.when(has_many):
                    tile.unpack(self.runs, weights, zeros, planes)
            with frame.loop(tiles) as number:
                start, height = blocks.split.rows(frame, first + number)
                records = frame.sizes.address(self.records, number * self.tile_bytes, UINT8)
                # Each tile prefetches another line of every run in the next panel.
                ahead = frame.sizes.address(self._panel(1, panel + 1), number * LINE, UINT8)
                for is_many, counts in heights.items():
                    arguments = records, planes if is_many else weights, scales, zeros, self.totals, ahead
                    for count in counts:
                        with frame.when(dims.equal(height, count) * (has_many if is_many else 1 - has_many)):
                            tile.multiply(count, is_many and tile.planes > 1, self.runs, *arguments)
                blocks.finish(self.node, self.product, batch, start, height, panel, self.totals)

    def _panel(self, position: int, panel: Dim) -> Register:
        """The address of a panel of the weights, their scales or their zero points."""
        x, width = self.node.inputs[position], self.tile.shape.width
        packing = ColumnPanels(width, INT32 if position == 1 else x.dtype)
        pointer = self.frame.pointer(indices.locate(x, (0, 0))[0], packing)
        return self.frame.sizes.address(pointer, panel * width * x.shape[1], x.dtype)

    def _pack(self, batch: Index, first: Dim, tiles: Dim) -> None:
        frame, tile = self.frame, self.tile
        whole, rest = divmod(self.depth, tile.block_size)
        with frame.loop(tiles) as number:
            start, height = self.blocks.split.rows(frame, first + number)
            with frame.loop(height) as row:
                index = self.product.left(batch, self.blocks.row_index(start + row), ())
                source = row_or_zeros(frame, self.node.inputs[0], *index, self.depth)
                records = frame.sizes.address(self.records, number * self.tile_bytes + row * tile.record_bytes, UINT8)
                if whole:
                    with frame.loop(whole) as block:
                        self._pack_block(source, records, block, tile.block_size)
                if rest:
                    self._pack_block(source, records, whole, rest)

    def _pack_block(self, row: Register, records: Register, block: Dim, length: int) -> None:
        frame, code, tile = self.frame, self.frame.code, self.tile
        first, runs = block * (tile.block_size // tile.run), math.ceil(length / tile.run)

        def read(run: Dim) -> Register:
            left = code.convert(frame.sizes(length - run * tile.run), INT32)
            mask = code.vector(range(tile.run), INT32) < left if length % tile.run else None
            address = frame.sizes.address(row, (first + run) * tile.run, FLOAT32)
            return memory.load(address, FLOAT32, tile.run, mask, constant=True)

        peak = None
        if tile.left != FLOAT32:  # Compared as integers, NaN is the largest magnitude, and so reaches the result.
            peaks = code.variable(0, INT32, tile.run)
            with frame.loop(runs) as run:
                peaks.set(code.intrinsic("umax", peaks.get(), code.bitcast(read(run), INT32) & 0x7FFFFFFF))
            peak = code.bitcast(fold_lanes("max", peaks.get()), FLOAT32)
        with frame.loop(runs) as run:
            place = (first + run) * tile.shape.rows * tile.record_bytes
            tile.store_record(frame.sizes.address(records, place, UINT8), read(run), peak)


def _emit(frame: KernelFrame, node: Node) -> tuple[Dim, Dim]:
    kernel = _PackedProduct(frame, node)
    kernel.emit()
    blocks, tile = kernel.blocks, kernel.tile
    sums = dims.maximum(blocks.split.total, 4) * blocks.panels * tile.shape.vectors * kernel.runs
    return blocks.unit_count, sums * (tile.words * tile.planes + 4) // 2


KERNELS = [
    KernelSpec(
        ["fsl::block_matmul"],
        _emit,
        lambda node, target: 0 not in node.inputs[0].shape,
        absorbs=Absorbs.VIEWS | Absorbs.EPILOGUE,
    )
]
