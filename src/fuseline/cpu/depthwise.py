"""Depthwise convolution: channels across the lanes, and a tile of neighbouring pixels that share their loads."""

from __future__ import annotations

import itertools
import math

from fuseline.cpu import epilogue
from fuseline.cpu.builder import Module
from fuseline.cpu.contraction import row_or_zeros, tap_source
from fuseline.cpu.elements import Elements
from fuseline.cpu.frame import Frame, Kernel, Site, likely
from fuseline.cpu.halves import register_dtype
from fuseline.cpu.indices import Index
from fuseline.cpu.registers import Register
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Graph, Node

MOST_TAPS = 64  # They are all unrolled.


def is_depthwise(node: Node) -> bool:
    return node.kind == "fsl::conv" and node.inputs[1].shape[-2:] == (1, node.attrs["groups"]) != (1, 1)


def depthwise_kernel(module: Module, name: str, graph: Graph, node: Node) -> Kernel:
    frame, (x, weight) = Frame(module, graph), node.inputs
    code, elements, dtype = frame.code, Elements(frame), register_dtype(x.dtype)
    *lines, length, channels = node.output.shape
    taps = list(itertools.product(*(range(dims.estimate(size)) for size in weight.shape[:-2])))
    pixels = min(range(4, 9), key=lambda count: math.ceil(likely(length) / count) * (count + 2))
    pixels = min(pixels, likely(length))
    grid = (*lines, dims.ceil_divide(length, pixels))
    with frame.units(grid) as (*line, step):
        columns = [step * pixels + pixel for pixel in range(pixels)]

        def source(column: Dim, tap: Index) -> Register:
            position, inside = tap_source(node, (*line[1:], column), tap)
            # A tile that overhangs the line's end reads past even the padding.
            inside += [dims.less(position[-1], x.shape[-2])] * (length % pixels != 0)
            return row_or_zeros(frame, x, (line[0], *position, 0), inside, channels)

        sources = {tap: [source(column, tap) for column in columns] for tap in taps}

        def convolve(channel: Dim, site: Site) -> None:
            sums = [code.constant(0, dtype, site.lanes)] * pixels
            for tap in taps:
                factor = elements(weight, (*tap, 0, channel), site)
                inputs = [frame.read(pointer, channel, x.dtype, site) for pointer in sources[tap]]
                sums = [code.fma(left, factor, total) for left, total in zip(inputs, sums, strict=True)]
            for column, total in zip(columns, sums, strict=True):
                with frame.when(1 if length % pixels == 0 else dims.less(column, length)):
                    epilogue.finish(frame, node, (*line, column, channel), site, total)

        frame.vectors(channels, module.target.vector_bytes // dtype.itemsize, convolve)
    return frame.finish(name, dims.product(grid), dims.product(node.output.shape) * len(taps) // module.target.lanes)
