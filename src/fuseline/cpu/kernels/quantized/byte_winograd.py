"""Winograd's F(2x2, 3x3) for convolutions of bytes, on targets that would multiply pairs of int16 anyway.

The weights' transform has halves in it. Doubled along both axes it is whole, so every step is exact and the result
comes out four times too large. Both transformed operands fit in int16.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fuseline.codegen import memory
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu import cost
from fuseline.cpu.kernel_cache import KernelFrame
from fuseline.cpu.kernels import epilogue
from fuseline.cpu.kernels.blocks import Blocks
from fuseline.cpu.kernels.products import Grid, row_or_zeros, run_of, zero_point
from fuseline.cpu.kernels.quantized.byte_tile import ByteTile
from fuseline.cpu.kernels.tile import RowSplit
from fuseline.cpu.kernels.winograd import in_image, times
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import INT8, INT16, INT32, DType
from fuseline.ops.composites.winograd import (
    INPUT_MATRIX,
    OUTPUT_MATRIX,
    tile_counts,
)
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims.define import Array
from fuseline.prims.indices import Index
from fuseline.structs import frozen
from fuseline.target import Target
from fuseline.weights.winograd import PATCH, POINTS, TILE

_MOST_CHANNELS = 2**31 // (4 * 9 * 255 * 128)  # With more, four times a result might not fit in int32.


@frozen
class TransformedPanels:
    """Packs (3, 3, in, out) weights as int16: for each panel of `width` columns, each point's pairs of channels."""

    width: int

    def __call__(self, array: Array, allocate: Callable[[tuple[int, ...], DType], Array]) -> Array:
        *_, depth, columns = array.shape
        packed = allocate((math.ceil(columns / self.width), PATCH, PATCH, depth // 2, self.width, 2), INT16)
        for panel, first in zip(packed, range(0, columns, self.width), strict=True):
            some = array[..., first : first + self.width].reshape(3, 3, depth // 2, 2, -1)
            taps = np.zeros((3, 3, *panel.shape[2:]), INT16)
            for member in range(2):
                taps[..., : some.shape[-1], member] = some[..., member, :]
            for points, row in zip(panel, _doubled_transform(*taps), strict=True):
                np.stack(_doubled_transform(*row), out=points)
        return packed


def _doubled_transform(first: Array, middle: Array, last: Array) -> list[Array]:
    """Twice `WEIGHT_MATRIX` times three taps. A matrix product would wake BLAS's threads, which then spin."""
    ends = first + last
    return [first + first, ends + middle, ends - middle, last + last]


class _ByteWinograd:
    """A row of its products is one 2x2 tile of the image."""

    def __init__(self, frame: Frame, node: Node, threads: int) -> None:
        self.frame, self.node = frame, node
        depth, self.columns = map(dims.nominal, node.inputs[1].shape[2:])
        tile = ByteTile.choose(frame.target, depth, self.columns)
        self.tile = tile = replace(tile, shape=replace(tile.shape, stored=INT16))
        batch, *extent, _ = node.output.shape
        grid = Grid((1,), (batch, *tile_counts(tuple(extent))), self.columns)
        split, row_bytes = RowSplit.of_pixels(grid.rows, tile.shape), POINTS * depth * INT16.itemsize
        self.transformed_block = frame.thread_word()
        self.blocks = Blocks(frame, grid, split, row_bytes, row_bytes * self.columns, threads)
        self.patches = frame.scratch(self.blocks.most_tiles * POINTS * tile.shape.rows * depth, INT16)
        self.area = tile.shape.rows * tile.shape.width
        self.sums = frame.scratch(POINTS * self.area, INT32)
        self.pixels = frame.scratch(TILE * TILE * self.area, INT32)
        self.zero = zero_point(frame, node)
        self.padding = run_of(frame, self.zero, depth)

    def emit(self) -> None:
        frame, blocks, tile, sizes = self.frame, self.blocks, self.tile, self.frame.sizes
        weights = frame.pointer(self.node.inputs[1], TransformedPanels(tile.shape.width))
        turn_bytes = tile.panel_bytes // tile.turns
        with blocks.units(self._transform_block, self.transformed_block) as (_, first, tiles, panel):
            stride = frame.named(dims.ceil_divide(turn_bytes, tiles))
            with frame.loop(tiles) as number:
                start, height = blocks.split.rows(frame, first + number)
                with frame.loop(POINTS) as point:
                    columns = sizes.address(weights, (panel * POINTS + point) * tile.panel_bytes, INT8)
                    # Each tile prefetches its share of the next panel.
                    ahead = memory.offset(columns, sizes(POINTS * tile.panel_bytes + number * stride * tile.turns))
                    sums = sizes.address(self.sums, point * self.area, INT32)
                    arguments = self._patch(number, point, 0, 0), columns, sums, self.zero, ahead, sizes(stride)
                    tile.multiply(blocks.split, sizes(height), blocks.likely_tiles, *arguments)
                self._transform_sums(height)
                self._finish(start, height, panel)

    def _patch(self, number: Dim, point: Dim, row: Dim, channel: Dim) -> Register:
        place = ((number * POINTS + point) * self.tile.shape.rows + row) * self.tile.depth + channel
        return self.frame.sizes.address(self.patches, place, INT16)

    def _transform_block(self, _: Index, first: Dim, tiles: Dim) -> None:
        frame = self.frame
        with frame.loop(tiles) as number:
            start, height = self.blocks.split.rows(frame, first + number)
            with frame.loop(height) as row:
                self._transform_patch(self.blocks.row_index(start + row), self._patch(number, 0, row, 0))

    def _transform_patch(self, tile: Index, into: Register) -> None:
        frame, x, depth, span = self.frame, self.node.inputs[0], self.tile.depth, range(PATCH)
        image, *position = map(frame.named, tile, self.blocks.grid.rows)
        top, left = (at * TILE - before for at, before in zip(position, self.node.attrs["before"], strict=True))

        def source(row: Dim, column: Dim) -> Register:
            return row_or_zeros(frame, x, (image, row, column, 0), in_image(x, row, column), depth, self.padding)

        sources = [[source(top + down, left + across) for across in span] for down in span]
        lanes = math.gcd(2 * self.tile.shape.lanes, depth)
        with frame.code.loop(0, depth, lanes) as channel:
            pixels = [[memory.load(memory.offset(at, channel), x.dtype, lanes) for at in row] for row in sources]
            rows = [times(INPUT_MATRIX, [self.tile.operand(pixel, self.zero) for pixel in row]) for row in pixels]
            for across in span:
                for down, result in enumerate(times(INPUT_MATRIX, [row[across] for row in rows])):
                    place = (down * PATCH + across) * self.tile.shape.rows * depth
                    memory.store(memory.offset(memory.offset(into, channel, INT16), place, INT16), result)

    def _transform_sums(self, height: Dim) -> None:
        frame, shape, span = self.frame, self.tile.shape, range(PATCH)
        with frame.code.loop(0, frame.sizes(height * shape.width), shape.lanes) as at:
            sums, pixels = (memory.offset(start, at, INT32) for start in (self.sums, self.pixels))
            points = [memory.load(memory.offset(sums, n * self.area, INT32), INT32, shape.lanes) for n in range(POINTS)]
            rows = [times(OUTPUT_MATRIX, points[down * PATCH : (down + 1) * PATCH]) for down in span]
            for across in range(TILE):
                for down, result in enumerate(times(OUTPUT_MATRIX, [row[across] for row in rows])):
                    memory.store(memory.offset(pixels, (down * TILE + across) * self.area, INT32), result >> 2)

    def _finish(self, start: Dim, height: Dim, panel: Dim) -> None:
        frame, shape, extent = self.frame, self.tile.shape, self.node.output.shape[1:3]
        with frame.loop(height) as row:
            image, *position = map(frame.named, self.blocks.row_index(start + row), self.blocks.grid.rows)
            top, left = (at * TILE for at in position)
            tall, wide = (frame.named(dims.minimum(rest, TILE)) for rest in (extent[0] - top, extent[1] - left))
            with frame.loop(tall) as down:

                def finish(across: Dim, place: Dim, column: Dim, site: VectorSite) -> None:
                    offset = (down * TILE + across) * self.area + row * shape.width + place
                    result = memory.load(frame.sizes.address(self.pixels, offset, INT32), INT32, shape.lanes)
                    pixel = map(frame.named, (top + down, left + across), extent)
                    epilogue.finish(frame, self.node, (image, *pixel, column), site, result)

                epilogue.over_panel(frame, shape, panel, self.columns, wide, finish)


def _emit(frame: KernelFrame, node: Node) -> tuple[Dim, Dim]:
    kernel = _ByteWinograd(frame, node, frame.threads)
    kernel.emit()
    blocks, tile = kernel.blocks, kernel.tile
    return blocks.unit_count, blocks.split.total * POINTS * blocks.panels * tile.shape.vectors * tile.depth // 4


def _accepts(node: Node, target: Target) -> bool:
    (x, weight, *_), attrs = node.inputs, node.attrs
    if target.byte_operand != "int16" or weight.dtype != INT8 or weight.shape[:-2] != (3, 3) or 0 in x.shape:
        return False
    depth, is_plain = (
        dims.nominal(weight.shape[2]),
        (attrs["groups"], *attrs["strides"], *attrs["dilations"]) == (1,) * 5,
    )
    return is_plain and depth % 4 == 0 and depth <= _MOST_CHANNELS


def _cycles(node: Node, target: Target) -> float:
    # The model expects the weights that this replaces to be as wide as its own.
    conv = replace(cost.Convolution.of(node), itemsize=INT16.itemsize)
    return cost.winograd(target, conv, as_one_kernel=False) + conv.weight_bytes / 2 / target.memory_speed


KERNELS = [
    KernelSpec(
        ["fsl::byte_conv"], _emit, _accepts, _cycles, Absorbs.VIEWS | Absorbs.PRODUCERS | Absorbs.EPILOGUE, [0, 1]
    )
]
