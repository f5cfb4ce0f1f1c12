"""Winograd convolutions: the two transforms as kernels of their own, or as one kernel with the products between."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fuseline.codegen import memory
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels import epilogue
from fuseline.cpu.kernels.products import row_or_zeros
from fuseline.cpu.kernels.tile import Operands, RowSplit, choose_tile, multiply
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import BOOL, FLOAT32, INT64
from fuseline.ops.composites.winograd import INPUT_MATRIX, OUTPUT_MATRIX, tile_counts
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices
from fuseline.prims.define import Array
from fuseline.prims.indices import Index
from fuseline.target import LINE
from fuseline.weights.winograd import PATCH, TILE

_BLOCK_SHARE_OF_L2 = 0.3
_MOST_BLOCK_TILES = 4


def times(matrix: Array, values: Sequence[Register]) -> list[Register]:
    """`matrix @ values`, for entries of 1, -1 and 0. A zero's value is left out, since it may be NaN."""
    results = []
    for signs in matrix.tolist():
        first, *added = (x for sign, x in zip(signs, values, strict=True) if sign > 0)
        subtracted = (x for sign, x in zip(signs, values, strict=True) if sign < 0)
        results.append(functools.reduce(operator.sub, subtracted, sum(added, first)))
    return results


def is_finite(x: Register) -> Register:
    return x.code.intrinsic("fabs", x) < math.inf


def in_image(x: Value, row: Dim, column: Dim) -> list[Dim]:
    return [dims.at_most(0, row), dims.less(row, x.shape[1]), dims.at_most(0, column), dims.less(column, x.shape[2])]


def _transform_input(frame: Frame, node: Node, tile: Index, into: Register, place: Callable[[int, Dim], Dim]) -> None:
    """Transform the inputs of one `tile`, and store each point's channel at `place(point, channel)`."""
    x, (image, *position) = node.inputs[0], tile
    span, channels = range(PATCH), x.shape[-1]
    top, left = (number * TILE - before for number, before in zip(position, node.attrs["before"], strict=True))

    def source(row: Dim, column: Dim) -> Register:
        return row_or_zeros(frame, x, (image, row, column, 0), in_image(x, row, column), channels)

    sources = [[source(top + down, left + across) for across in span] for down in span]

    def transform(channel: Dim, site: VectorSite) -> None:
        rows = [times(INPUT_MATRIX, [frame.read(at, channel, x.dtype, site) for at in row]) for row in sources]
        for across in span:
            for down, result in enumerate(times(INPUT_MATRIX, [row[across] for row in rows])):
                frame.write(into, place(down * PATCH + across, channel), result, x.dtype, site)

    frame.vectors(channels, frame.target.lanes, transform)


def _convolve_directly(frame: Frame, node: Node, index: Index, site: VectorSite) -> Register:
    x, weight = node.inputs[node.kind == "fsl::winograd_output"], node.inputs[2]
    (image, *pixel, channel), elements = index, Elements(frame)
    total = frame.code.variable(0, FLOAT32, site.lanes)
    with frame.nest((3, 3)) as tap:
        source = [at + shift - before for at, shift, before in zip(pixel, tap, node.attrs["before"], strict=True)]
        inside = functools.reduce(dims.minimum, in_image(x, *source))
        with frame.when(inside), frame.loop(x.shape[-1]) as k:
            left = elements(x, (image, *map(frame.named, source, x.shape[1:3]), k), VectorSite())
            total.set(frame.code.fma(left, elements(weight, (channel, k, *tap), site), total.get()))
    return total.get()


def _transform_output(
    frame: Frame, node: Node, tile: Index, product: Callable[[int, Dim, VectorSite], Register]
) -> None:
    """Transform each `product(point, channel, site)` of one `tile` back, and finish its pixels."""
    code, (image, *position), (_, height, width, channels) = frame.code, tile, node.output.shape
    span, lanes = range(PATCH), frame.target.lanes
    pixels = frame.scratch(TILE * TILE * channels, FLOAT32)  # Through memory, so that the epilogue is generated once.
    checksum = code.variable(0, FLOAT32, lanes)  # Finite only if every result is.

    def transform(channel: Dim, site: VectorSite) -> None:
        rows = [times(OUTPUT_MATRIX, [product(down * PATCH + at, channel, site) for at in span]) for down in span]
        for across in range(TILE):
            upper, lower = times(OUTPUT_MATRIX, [row[across] for row in rows])
            for down, result in enumerate((upper, lower)):
                frame.write(pixels, (down * TILE + across) * channels + channel, result, FLOAT32, site)
            checksum.set(checksum.get() + (upper + lower))

    def over_pixels(body: Callable[[Dim, Index, VectorSite], None]) -> None:
        top, left = (number * TILE for number in position)
        extents = [frame.named(dims.minimum(left_over, TILE)) for left_over in (height - top, width - left)]
        with frame.nest(extents) as (down, across):
            pixel = image, frame.named(top + down, height), frame.named(left + across, width)
            start = (down * TILE + across) * channels
            frame.vectors(channels, lanes, lambda channel, site: body(start + channel, (*pixel, channel), site))

    def recompute(place: Dim, index: Index, site: VectorSite) -> None:
        result, direct = frame.read(pixels, place, FLOAT32, site, False), _convolve_directly(frame, node, index, site)
        frame.write(pixels, place, code.select(is_finite(result), result, direct), FLOAT32, site)

    def finish(place: Dim, index: Index, site: VectorSite) -> None:
        epilogue.finish(frame, node, index, site, frame.read(pixels, place, FLOAT32, site, constant=False))

    frame.vectors(channels, lanes, transform)
    with code.when(code.any(~is_finite(checksum.get())), likelihood=0):
        over_pixels(recompute)
    over_pixels(finish)


def _emit_input(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    shape = node.output.shape
    with frame.units(shape[1:-1]) as tile:
        output = frame.argument("output")
        _transform_input(
            frame, node, tile, output, lambda point, channel: indices.linearize((point, *tile, channel), shape)
        )
    return dims.product(shape[1:-1]), dims.product(shape) // 2


def _emit_output(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    products = node.inputs[0]
    with frame.units(products.shape[1:-1]) as tile:
        _transform_output(
            frame, node, tile, lambda point, at, site: Elements(frame)(products, (point, *tile, at), site)
        )
    return dims.product(products.shape[1:-1]), dims.product(products.shape) // 2


class _FusedWinograd:
    """All three steps for a block of image tiles, whose transforms never leave the thread's own cache."""

    def __init__(self, frame: Frame, node: Node) -> None:
        self.frame, self.node = frame, node
        self.points, self.depth, self.columns = map(dims.nominal, node.inputs[1].shape)
        self.tile = tile = choose_tile(frame.target, self.columns, FLOAT32)
        self.panels = math.ceil(self.columns / tile.width)
        batch, *extent, _ = node.output.shape
        self.grid = batch, *tile_counts(tuple(extent))
        self.split = RowSplit.of_pixels(self.grid, tile)

        # A spare vector keeps rows, and points, from falling into the same sets of the cache.
        self.row_pitch = self.points * self.depth + tile.lanes
        self.point_pitch = self.panels * tile.rows * tile.width + tile.lanes
        footprint = (tile.rows * self.row_pitch + self.points * self.point_pitch) * FLOAT32.itemsize
        self.block = min(max(int(frame.target.l2_bytes * _BLOCK_SHARE_OF_L2) // footprint, 2), _MOST_BLOCK_TILES)
        self.blocks = dims.ceil_divide(self.split.tiles, self.block)
        self.patches = frame.scratch(self.block * tile.rows * self.row_pitch, FLOAT32)
        self.products = frame.scratch(self.block * self.points * self.point_pitch, FLOAT32)
        self.table = frame.scratch(self.block * tile.rows, INT64)

    def emit(self) -> None:
        frame, sizes, tile = self.frame, self.frame.sizes, self.tile
        with frame.loop(self.block * tile.rows) as row:
            memory.write_word(self.table, sizes(row), sizes.address(self.patches, row * self.row_pitch, FLOAT32))
        with frame.units([self.blocks]) as (block,):
            first = block * self.block
            count = frame.named(dims.minimum(self.split.tiles - first, self.block), self.block + 1)
            with self._image_tiles(first, count) as (number, row, position):
                into = sizes.address(self.patches, (number * tile.rows + row) * self.row_pitch, FLOAT32)
                _transform_input(frame, self.node, position, into, lambda point, channel: point * self.depth + channel)
            self._multiply(first, count)
            with self._image_tiles(first, count) as (number, row, position):

                def product(point: int, channel: Dim, site: VectorSite) -> Register:
                    place = (channel // tile.width * tile.rows + row) * tile.width + channel % tile.width
                    offset = (number * self.points + point) * self.point_pitch + place
                    return frame.read(self.products, offset, FLOAT32, site, constant=False)

                _transform_output(frame, self.node, position, product)

    @contextmanager
    def _image_tiles(self, first: Dim, count: Dim) -> Iterator[tuple[Dim, Dim, Index]]:
        """For each row of each register tile in a block, the image tile that it stands for."""
        frame, split = self.frame, self.split
        with frame.loop(count) as number:
            start, height = split.rows(frame, first + number)
            with frame.loop(height) as row:
                position = indices.delinearize(frame.named(start + row, split.total), self.grid)
                yield number, row, tuple(map(frame.named, position, self.grid))

    def _multiply(self, first: Dim, count: Dim) -> None:
        frame, sizes, tile = self.frame, self.frame.sizes, self.tile
        packed = frame.pointer(self.node.inputs[1], tile.packing(batch_rank=1))
        stride = math.ceil(tile.unroll * tile.row_bytes / LINE / self.block) * LINE
        with frame.nest((self.points, self.panels, count)) as (point, panel, number):
            weights = sizes.address(packed, (point * self.panels + panel) * self.depth * tile.width, FLOAT32)
            place = (number * self.points + point) * self.point_pitch + panel * tile.rows * tile.width
            operands = Operands(
                table=sizes.address(self.table, number * tile.rows, INT64),
                taps=sizes(1),
                skip=sizes(point * self.depth),
                depth=sizes(self.depth),
                panel=weights,
                sums=sizes.address(self.products, place, FLOAT32),
                resume=frame.code.constant(0, BOOL),
                prefetch_start=memory.offset(
                    weights, sizes(self.depth * tile.row_bytes + number * stride * (self.depth // tile.unroll))
                ),
                prefetch_stride=sizes(stride),
            )
            height = sizes(self.split.rows(frame, first + number)[1])
            multiply(self.split, height, operands, self.block)


def _emit_convolution(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    convolution = _FusedWinograd(frame, node)
    convolution.emit()
    products = convolution.split.total * dims.product(node.inputs[1].shape)
    return convolution.blocks, products // frame.target.lanes


KERNELS = [
    KernelSpec(["fsl::winograd_input"], _emit_input),
    KernelSpec(["fsl::winograd_output"], _emit_output, absorbs=Absorbs.VIEWS | Absorbs.EPILOGUE),
    KernelSpec(["fsl::winograd_conv"], _emit_convolution, absorbs=Absorbs.VIEWS | Absorbs.EPILOGUE),
]
