"""The two transforms around a Winograd convolution's matrix products. A unit is one tile, channels across the lanes."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.cpu import epilogue, indices
from fuseline.cpu.builder import Module
from fuseline.cpu.contraction import row_or_zeros
from fuseline.cpu.elements import Elements
from fuseline.cpu.frame import Frame, Kernel, Site
from fuseline.cpu.registers import Register
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Graph, Node
from fuseline.ops.composites.winograd import input_matrix, output_matrix
from fuseline.prims.define import Array


def _dot(factors: Array, values: Sequence[Register]) -> Register:
    terms = [(factor, x) for factor, x in zip(factors.tolist(), values, strict=True) if factor]
    (scale, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if scale == 1 else total * scale
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else x.code.fma(x, factor, total)
    return total


def _times(matrix: Array, values: Sequence[Register]) -> list[Register]:
    return [_dot(factors, values) for factors in matrix]


def input_kernel(module: Module, name: str, graph: Graph, node: Node) -> Kernel:
    frame, (x,), size = Frame(module, graph), node.inputs, node.attrs["size"]
    matrix, span, (_, *grid, channels) = input_matrix(size), range(size + 2), node.output.shape
    with frame.units(grid) as (image, *tile):
        top, left = (number * size - before for number, before in zip(tile, node.attrs["before"], strict=True))

        def source(y: Dim, x_at: Dim) -> Register:
            inside = [dims.at_most(0, y), dims.less(y, x.shape[1]), dims.at_most(0, x_at), dims.less(x_at, x.shape[2])]
            return row_or_zeros(frame, x, (image, y, x_at, 0), inside, channels)

        sources = [[source(top + down, left + across) for across in span] for down in span]

        def transform(channel: Dim, site: Site) -> None:
            rows = [_times(matrix, [frame.read(at, channel, x.dtype, site) for at in row]) for row in sources]
            for across in span:
                for down, result in enumerate(_times(matrix, [row[across] for row in rows])):
                    offset = indices.linearize((down * len(span) + across, image, *tile, channel), node.output.shape)
                    frame.write(frame.argument("output"), offset, result, x.dtype, site)

        frame.vectors(channels, module.target.lanes, transform)
    return frame.finish(name, dims.product(grid), dims.product(node.output.shape) // 2)


def output_kernel(module: Module, name: str, graph: Graph, node: Node) -> Kernel:
    frame, (products,), size = Frame(module, graph), node.inputs, node.attrs["size"]
    matrix, span, (_, *grid, channels) = output_matrix(size), range(size + 2), products.shape
    lanes, (height, width), dtype = module.target.lanes, node.attrs["extent"], products.dtype
    pixels = frame.scratch(size * size * channels, dtype)  # Through memory, so that the epilogue is generated once.
    with frame.units(grid) as (image, *tile):

        def transform(channel: Dim, site: Site) -> None:
            def product(down: int, across: int) -> Register:
                return Elements(frame)(products, (down * len(span) + across, image, *tile, channel), site)

            rows = [_times(matrix, [product(down, across) for across in span]) for down in span]
            for across in range(size):
                for down, result in enumerate(_times(matrix, [row[across] for row in rows])):
                    frame.write(pixels, (down * size + across) * channels + channel, result, dtype, site)

        frame.vectors(channels, lanes, transform)
        top, left = (number * size for number in tile)
        extents = [frame.named(dims.minimum(left_over, size)) for left_over in (height - top, width - left)]
        with frame.nest(extents) as (down, across):

            def finish(channel: Dim, site: Site) -> None:
                result = frame.read(pixels, (down * size + across) * channels + channel, dtype, site, constant=False)
                index = image, frame.named(top + down, height), frame.named(left + across, width), channel
                epilogue.finish(frame, node, index, site, result)

            frame.vectors(channels, lanes, finish)
    return frame.finish(name, dims.product(grid), dims.product(products.shape) // 2)
