"""Matrix products and convolutions of bytes with constant int8 weights, whose sums are exact.

Each thread copies a block of rows into its scratch, with a row's taps side by side and in the form that the target's
instruction takes. Padding is read from a run of zero points. A tile then goes through the whole depth at once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from fuseline.codegen import memory
from fuseline.codegen.frame import Frame
from fuseline.codegen.registers import Register
from fuseline.cpu import cost
from fuseline.cpu.kernel_cache import KernelFrame
from fuseline.cpu.kernels.blocks import Blocks
from fuseline.cpu.kernels.products import product_of, row_or_zeros, run_of, split_rows, zero_point
from fuseline.cpu.kernels.quantized.byte_tile import BytePanels, ByteTile, room_for_splits
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node, Value
from fuseline.ir.sealed import Contents, ask
from fuseline.ir.types import INT8, INT32
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices
from fuseline.prims.indices import Index
from fuseline.target import Target

_PREFETCH_FROM_BYTES = 64 * 1024
_UNROLLED_COPIES = 4


class _ByteProduct:
    def __init__(self, frame: Frame, node: Node, splits: int, threads: int) -> None:
        self.frame, self.node = frame, node
        self.product = product = product_of(node)
        self.run, columns = dims.nominal(product.run), dims.nominal(product.columns)
        self.tile = tile = ByteTile.choose(frame.target, math.prod(product.taps) * self.run, columns, splits)
        self.weight_bytes = math.ceil(columns / tile.shape.width) * tile.panel_bytes
        split, row_bytes = split_rows(node, product, tile.shape), tile.depth * tile.left.itemsize
        self.packed_block = frame.thread_word()
        self.blocks = Blocks(frame, product, split, row_bytes, self.weight_bytes, threads)
        self.rows = frame.scratch(self.blocks.most_tiles * tile.shape.rows * tile.depth, tile.left)
        self.sums = frame.scratch(tile.shape.rows * tile.shape.width, INT32)
        self.zero = zero_point(frame, node)

    def emit(self) -> None:
        frame, blocks, tile = self.frame, self.blocks, self.tile
        is_padded = any(amount != 0 for side in ("before", "after") for amount in self.node.attrs.get(side, ()))
        self.padding = run_of(frame, self.zero, self.run) if is_padded else None
        packing = BytePanels(tile, self.product.groups)
        weights = frame.pointer(self.node.inputs[1], packing)
        with blocks.units(self._pack, self.packed_block) as (batch, first, tiles, panel):
            place = (self.product.matrix(batch) * blocks.panels + panel) * tile.panel_bytes
            columns = frame.sizes.address(weights, place, INT8)
            # While this panel is multiplied, each tile prefetches its share of the next one.
            streamed = tile.panel_bytes if self.weight_bytes >= _PREFETCH_FROM_BYTES else 0
            stride = frame.named(dims.ceil_divide(streamed // tile.turns, tiles)) if streamed else 0
            with frame.loop(tiles) as number:
                start, height = blocks.split.rows(frame, first + number)
                rows = frame.sizes.address(self.rows, number * tile.shape.rows * tile.depth, tile.left)
                ahead = memory.offset(columns, frame.sizes(streamed + number * stride * tile.turns))
                arguments = rows, columns, self.sums, self.zero, ahead, frame.sizes(stride)
                tile.multiply(blocks.split, frame.sizes(height), blocks.likely_tiles, *arguments)
                blocks.finish(self.node, self.product, batch, start, height, panel, self.sums)

    def _pack(self, batch: Index, first: Dim, tiles: Dim) -> None:
        frame, product, tile, x = self.frame, self.product, self.tile, self.node.inputs[0]
        with frame.loop(tiles) as number:
            start, height = self.blocks.split.rows(frame, first + number)
            with frame.loop(height) as row:
                row_index = self.blocks.row_index(start + row)
                with frame.nest(product.taps) as tap:
                    source = row_or_zeros(frame, x, *product.left(batch, row_index, tap), self.run, self.padding)
                    place = (number * tile.shape.rows + row) * tile.depth + indices.linearize(
                        tap, product.taps
                    ) * self.run
                    self._copy(source, frame.sizes.address(self.rows, place, tile.left))

    def _copy(self, source: Register, target: Register) -> None:
        """One run. Its last vector overlaps the one before, since few CPUs can mask a load of bytes."""
        code, left = self.frame.code, self.tile.left
        lanes = min(code.target.vector_bytes // left.itemsize, 1 << self.run.bit_length() - 1)

        def copy(at: Register | int) -> None:
            x = memory.load(memory.offset(source, at), self.zero.dtype, lanes)
            memory.store(memory.offset(target, at, left), self.tile.operand(x, self.zero))

        span = lanes * _UNROLLED_COPIES
        looped = self.run // span * span if self.run >= 2 * span else 0
        if looped:
            with code.loop(0, looped, span) as at:
                for place in range(0, span, lanes):
                    copy(at + place)
        for place in range(looped, self.run, lanes):
            copy(min(place, self.run - lanes))


def _emit(frame: KernelFrame, node: Node) -> tuple[Dim, Dim]:
    kernel = _ByteProduct(frame, node, frame.variant, frame.threads)
    kernel.emit()
    blocks, tile = kernel.blocks, kernel.tile
    steps = (
        dims.product(kernel.product.batch) * dims.maximum(blocks.split.total, 4) * blocks.panels * tile.shape.vectors
    )
    return blocks.unit_count, steps * (tile.depth // tile.together + 12) // 2


def _accepts(node: Node, target: Target) -> bool:
    return node.inputs[1].dtype == INT8 and 0 not in node.inputs[0].shape


def _splits(node: Node, constants: Mapping[Value, Contents], target: Target) -> int:
    weight = constants.get(node.inputs[1])
    return 0 if weight is None else ask(room_for_splits, target, weight, node.attrs.get("groups", 1))


def _cycles(node: Node, target: Target) -> float:
    return cost.tiled(target, cost.Convolution.of(node)) / 2


KERNELS = [
    KernelSpec(
        ["fsl::byte_matmul", "fsl::byte_conv"],
        _emit,
        _accepts,
        _cycles,
        absorbs=Absorbs.VIEWS | Absorbs.PRODUCERS | Absorbs.EPILOGUE,
        in_memory=[0, 1],
        variant=_splits,
    )
]
