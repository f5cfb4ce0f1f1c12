"""Winograd convolutions: the two transforms as kernels of their own, or as one kernel with the products between."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fuseline.codegen import indices, memory
from fuseline.codegen.builder import Module
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import LINE, Frame, Kernel, Site
from fuseline.codegen.indices import Index
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels import epilogue
from fuseline.cpu.kernels.contraction import row_or_zeros
from fuseline.cpu.kernels.tile import Operands, RowSplit, choose_tile, multiply
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import BOOL, FLOAT32, INT64
from fuseline.ops.composites.winograd import input_matrix, output_matrix
from fuseline.prims.define import Array

_BLOCK_SHARE_OF_L2 = 0.3
_MOST_BLOCK_TILES = 4


def _dot(factors: Array, values: Sequence[Register]) -> Register:
    terms = [(factor, x) for factor, x in zip(factors.tolist(), values, strict=True) if factor]
    (scale, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if scale == 1 else total * scale
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else x.code.fma(x, factor, total)
    return total


def _times(matrix: Array, values: Sequence[Register]) -> list[Register]:
    return [_dot(factors, values) for factors in matrix]


def _spread(frame: Frame, node: Node, tile: Index, into: Register, place: Callable[[int, Dim], Dim]) -> None:
    """Transform the inputs of one `tile`, and store each point's channel at `place(point, channel)`."""
    x, size, (image, *position) = node.inputs[0], node.attrs["size"], tile
    matrix, span, channels = input_matrix(size), range(size + 2), x.shape[-1]
    top, left = (number * size - before for number, before in zip(position, node.attrs["before"], strict=True))

    def source(y: Dim, x_at: Dim) -> Register:
        inside = [dims.at_most(0, y), dims.less(y, x.shape[1]), dims.at_most(0, x_at), dims.less(x_at, x.shape[2])]
        return row_or_zeros(frame, x, (image, y, x_at, 0), inside, channels)

    sources = [[source(top + down, left + across) for across in span] for down in span]

    def transform(channel: Dim, site: Site) -> None:
        rows = [_times(matrix, [frame.read(at, channel, x.dtype, site) for at in row]) for row in sources]
        for across in span:
            for down, result in enumerate(_times(matrix, [row[across] for row in rows])):
                frame.write(into, place(down * len(span) + across, channel), result, x.dtype, site)

    frame.vectors(channels, frame.target.lanes, transform)


def _collect(frame: Frame, node: Node, tile: Index, product: Callable[[int, Dim, Site], Register]) -> None:
    """Transform each `product(point, channel, site)` of one `tile` back, and finish its pixels."""
    size, (image, *position), (_, height, width, channels) = node.attrs["size"], tile, node.output.shape
    matrix, span, lanes, dtype = output_matrix(size), range(size + 2), frame.target.lanes, node.output.dtype
    pixels = frame.scratch(size * size * channels, dtype)  # Through memory, so that the epilogue is generated once.

    def transform(channel: Dim, site: Site) -> None:
        rows = [_times(matrix, [product(down * len(span) + across, channel, site) for across in span]) for down in span]
        for across in range(size):
            for down, result in enumerate(_times(matrix, [row[across] for row in rows])):
                frame.write(pixels, (down * size + across) * channels + channel, result, dtype, site)

    frame.vectors(channels, lanes, transform)
    top, left = (number * size for number in position)
    extents = [frame.named(dims.minimum(left_over, size)) for left_over in (height - top, width - left)]
    with frame.nest(extents) as (down, across):

        def finish(channel: Dim, site: Site) -> None:
            result = frame.read(pixels, (down * size + across) * channels + channel, dtype, site, constant=False)
            index = image, frame.named(top + down, height), frame.named(left + across, width), channel
            epilogue.finish(frame, node, index, site, result)

        frame.vectors(channels, lanes, finish)


def input_kernel(module: Module, name: str, graph: Graph, node: Node) -> Kernel:
    frame, shape = Frame(module, graph), node.output.shape
    with frame.units(shape[1:-1]) as tile:
        output = frame.argument("output")
        _spread(frame, node, tile, output, lambda point, channel: indices.linearize((point, *tile, channel), shape))
    return frame.finish(name, dims.product(shape[1:-1]), dims.product(shape) // 2)


def output_kernel(module: Module, name: str, graph: Graph, node: Node) -> Kernel:
    frame, (products,) = Frame(module, graph), node.inputs
    with frame.units(products.shape[1:-1]) as tile:
        _collect(frame, node, tile, lambda point, at, site: Elements(frame)(products, (point, *tile, at), site))
    return frame.finish(name, dims.product(products.shape[1:-1]), dims.product(products.shape) // 2)


class _Convolution:
    """All three steps for a block of image tiles, whose transforms never leave the thread's own cache."""

    def __init__(self, frame: Frame, node: Node) -> None:
        self.frame, self.node = frame, node
        self.points, self.depth, self.columns = map(dims.estimate, node.inputs[1].shape)
        self.tile = tile = choose_tile(frame.target, self.columns, FLOAT32)
        self.panels = math.ceil(self.columns / tile.width)
        batch, *extent, _ = node.output.shape
        self.grid = batch, *(dims.ceil_divide(length, node.attrs["size"]) for length in extent)
        self.split = RowSplit(dims.product(self.grid), tile)

        # A spare vector keeps rows, and points, from falling into the same sets of the cache.
        self.row_pitch = self.points * self.depth + tile.lanes
        self.point_pitch = self.panels * tile.rows * tile.width + tile.lanes
        footprint = (tile.rows * self.row_pitch + self.points * self.point_pitch) * FLOAT32.itemsize
        self.block = min(max(int(frame.target.l2_bytes * _BLOCK_SHARE_OF_L2) // footprint, 2), _MOST_BLOCK_TILES)
        self.blocks = dims.ceil_divide(self.split.tiles, self.block)
        self.spread = frame.scratch(self.block * tile.rows * self.row_pitch, FLOAT32)
        self.products = frame.scratch(self.block * self.points * self.point_pitch, FLOAT32)
        self.table = frame.scratch(self.block * tile.rows, INT64)

    def emit(self) -> None:
        frame, sizes, tile = self.frame, self.frame.sizes, self.tile
        with frame.loop(self.block * tile.rows) as row:
            memory.write_word(self.table, sizes(row), sizes.address(self.spread, row * self.row_pitch, FLOAT32))
        with frame.units([self.blocks]) as (block,):
            first = block * self.block
            count = frame.named(dims.minimum(self.split.tiles - first, self.block), self.block + 1)
            with self._image_tiles(first, count) as (number, row, position):
                into = sizes.address(self.spread, (number * tile.rows + row) * self.row_pitch, FLOAT32)
                _spread(frame, self.node, position, into, lambda point, channel: point * self.depth + channel)
            self._multiply(first, count)
            with self._image_tiles(first, count) as (number, row, position):

                def product(point: int, channel: Dim, site: Site) -> Register:
                    place = (channel // tile.width * tile.rows + row) * tile.width + channel % tile.width
                    offset = (number * self.points + point) * self.point_pitch + place
                    return frame.read(self.products, offset, FLOAT32, site, constant=False)

                _collect(frame, self.node, position, product)

    @contextmanager
    def _image_tiles(self, first: Dim, count: Dim) -> Iterator[tuple[Dim, Dim, Index]]:
        """For each row of each register tile in a block, the image tile that it stands for."""
        frame, split = self.frame, self.split
        with frame.loop(count) as number, frame.loop(frame.named(split.height(first + number))) as row:
            position = indices.delinearize(frame.named(split.start(first + number) + row, split.total), self.grid)
            yield number, row, tuple(map(frame.named, position, self.grid))

    def _multiply(self, first: Dim, count: Dim) -> None:
        frame, sizes, tile = self.frame, self.frame.sizes, self.tile
        packed = frame.pointer(self.node.inputs[1], tile.packing(batch_rank=1))
        pace = math.ceil(tile.unroll * tile.row_bytes / LINE / self.block) * LINE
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
                ahead=memory.offset(
                    weights, sizes(self.depth * tile.row_bytes + number * pace * (self.depth // tile.unroll))
                ),
                pace=sizes(pace),
            )
            multiply(self.split, sizes(self.split.height(first + number)), operands, lambda _: pace // LINE)


def convolution_kernel(module: Module, name: str, graph: Graph, node: Node) -> Kernel:
    frame = Frame(module, graph)
    convolution = _Convolution(frame, node)
    convolution.emit()
    products = convolution.split.total * dims.product(node.inputs[1].shape)
    return frame.finish(name, convolution.blocks, products // module.target.lanes)
