"""Convolutions whose groups are narrower than a vector, depthwise ones above all.

Channels lie across the lanes, and a tile of neighbouring pixels share their loads. Where a group has several channels,
a shuffle hands each lane the inputs of its own group.
"""

from __future__ import annotations

import functools
import itertools
import math

from fuseline.cpu import epilogue, memory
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
from fuseline.target import Target

MOST_UNROLLED = 64  # Multiplications for each pixel. Beyond that, all but the kernel's last axis are loops.


def is_depthwise(node: Node) -> bool:
    return node.kind == "fsl::conv" and node.inputs[1].shape[-2:] == (1, node.attrs["groups"]) != (1, 1)


def fills_vectors(depth: int, outputs: int, lanes: int) -> bool:
    """Whether several groups of `depth` inputs and so many `outputs` make up one vector, which holds their inputs."""
    return depth <= outputs < lanes and lanes % outputs == 0


def has_narrow_groups(node: Node, target: Target) -> bool:
    if node.kind != "fsl::conv" or node.attrs["groups"] == 1:
        return False
    *kernel, depth, channels = map(dims.estimate, node.inputs[1].shape)
    lanes, outputs = target.vector_bytes // register_dtype(node.output.dtype).itemsize, channels // node.attrs["groups"]
    return fills_vectors(depth, outputs, lanes) and kernel[-1] * depth <= MOST_UNROLLED


def depthwise_kernel(module: Module, name: str, graph: Graph, node: Node) -> Kernel:
    frame, (x, weight) = Frame(module, graph), node.inputs
    code, elements, dtype = frame.code, Elements(frame), register_dtype(x.dtype)
    *lines, length, channels = node.output.shape
    *kernel, depth, _ = map(dims.estimate, weight.shape)
    lanes, outputs = module.target.vector_bytes // dtype.itemsize, dims.estimate(channels) // node.attrs["groups"]
    looped = 0 if math.prod(kernel) * depth <= MOST_UNROLLED else len(kernel) - 1
    pixels = min(range(4, 9), key=lambda count: math.ceil(likely(length) / count) * (count + 2))
    pixels = min(pixels, likely(length))
    stride, dilation = node.attrs["strides"][-1], node.attrs["dilations"][-1]
    shifts = [[pixel * stride + tap * dilation for pixel in range(pixels)] for tap in range(kernel[-1])]
    grid = (*lines, dims.ceil_divide(length, pixels))
    with frame.units(grid) as (*line, step):
        columns = [step * pixels + pixel for pixel in range(pixels)]

        @functools.cache
        def source(outer: Index, shift: int) -> Register:
            """The input pixel that lies `shift` further along its line than the one that the tile reads first."""
            position, inside = tap_source(node, (*line[1:], columns[0]), (*outer, 0), shift)
            # A tile that overhangs the line's end reads past even the padding.
            inside += [dims.less(position[-1], x.shape[-2])] * (length % pixels != 0)
            return row_or_zeros(frame, x, (line[0], *position, 0), inside, x.shape[-1])

        @functools.cache
        def read(pointer: Register, channel: Dim, member: int, site: Site) -> Register:
            if outputs == 1:
                return frame.read(pointer, channel, x.dtype, site)
            assert site.block is not None
            span, mask = lanes // outputs * depth, site.mask
            mask = mask if mask is None else code.shuffle(mask, mask, [at // depth * outputs for at in range(span)])
            inputs = memory.load(frame.sizes.address(pointer, site.block * span, x.dtype), x.dtype, span, mask, True)
            return code.shuffle(inputs, inputs, [lane // outputs * depth + member for lane in range(lanes)])

        def convolve(channel: Dim, site: Site) -> None:
            totals = [code.variable(0, dtype, lanes) for _ in columns]
            with frame.nest(kernel[:looped]) as outer:
                sums = [total.get() for total in totals]
                for *middle, member, last in itertools.product(*map(range, (*kernel[looped:-1], depth, kernel[-1]))):
                    tap = *outer, *middle, last
                    factor = elements(weight, (*tap, member, channel), site)
                    inputs = [read(source(tap[:-1], shift), channel, member, site) for shift in shifts[last]]
                    sums = [code.fma(left, factor, total) for left, total in zip(inputs, sums, strict=True)]
                for total, value in zip(totals, sums, strict=True):
                    total.set(value)
            for column, total in zip(columns, totals, strict=True):
                with frame.when(1 if length % pixels == 0 else dims.less(column, length)):
                    epilogue.finish(frame, node, (*line, column, channel), site, total.get())

        if not looped:  # Stated here, they are computed once for the whole vectors and the last, partial one.
            for outer, shift in itertools.product(
                itertools.product(*map(range, kernel[:-1])), itertools.chain(*shifts)
            ):
                source(outer, shift)
        frame.vectors(channels, lanes, convolve)
    return frame.finish(name, dims.product(grid), dims.product(node.output.shape) * math.prod(kernel) * depth // lanes)
