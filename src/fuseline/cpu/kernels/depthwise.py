"""Convolutions whose groups are narrower than a vector, depthwise ones above all.

Channels lie across the lanes, and a tile of neighbouring pixels share their loads. Where a group has several channels,
a shuffle hands each lane the inputs of its own group.

Bytes are multiplied in float32, where a sum of so few of their products is exact.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

from fuseline.codegen import memory
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.halves import register_dtype
from fuseline.codegen.registers import Register
from fuseline.codegen.sums import is_long
from fuseline.cpu import cost
from fuseline.cpu.kernels import epilogue
from fuseline.cpu.kernels.products import axis_source, row_or_zeros, run_of, tap_source, zero_point
from fuseline.ir import dims
from fuseline.ir.dims import Dim, likely
from fuseline.ir.graph import Node
from fuseline.ir.types import FLOAT32, FLOAT64, DType
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices
from fuseline.prims.define import Array
from fuseline.prims.indices import Index
from fuseline.target import Target

MOST_UNROLLED = 64  # Multiplications for each pixel. Beyond that, all but the kernel's last axis are loops.
_LONGEST_EXACT_SUM = 2**24 // (2 * 255 * 255)  # Of products of bytes, with the zero point's share.


def has_narrow_groups(target: Target, conv: cost.Convolution) -> bool:
    """Whether the outputs of several whole groups make up one vector, which can hold their inputs too."""
    lanes = conv.lanes(target)
    fills_vectors = conv.depth <= conv.outputs < lanes and lanes % conv.outputs == 0
    return conv.groups > 1 and fills_vectors and conv.kernel[-1] * conv.depth <= MOST_UNROLLED


class _Depthwise:
    """A unit of work is one tile: a few neighbouring pixels of a line, through all their channels."""

    def __init__(self, frame: Frame, node: Node) -> None:
        self.frame, self.node, self.elements = frame, node, Elements(frame)
        self.x, self.weight = node.inputs[:2]
        self.is_bytes = node.kind == "fsl::byte_conv"
        *lines, self.length, self.channels = node.output.shape
        *self.kernel, self.depth, channels = map(dims.nominal, self.weight.shape)
        self.dtype, self.outputs = (
            FLOAT32 if self.is_bytes else register_dtype(self.x.dtype),
            channels // node.attrs["groups"],
        )
        self.lanes = frame.target.vector_bytes // self.dtype.itemsize
        self.looped = 0 if math.prod(self.kernel) * self.depth <= MOST_UNROLLED else len(self.kernel) - 1
        length = likely(self.length)
        self.pixels = min(min(range(4, 9), key=lambda count: math.ceil(length / count) * (count + 2)), length)
        self.overhangs = self.length % self.pixels != 0
        self.grid = (*lines, dims.ceil_divide(self.length, self.pixels))
        # Pixels and taps that meet at one input share its address and its load.
        self.source, self.read = functools.cache(self._source), functools.cache(self._read)
        self.line, self.column = functools.cache(functools.partial(tap_source, node)), functools.cache(self._column)

    def emit(self) -> None:
        self.zero = zero_point(self.frame, self.node) if self.is_bytes else None
        self.padding = None if self.zero is None else run_of(self.frame, self.zero, dims.nominal(self.x.shape[-1]))
        with self.frame.units(self.grid) as (*line, step):
            first = (*line, step * self.pixels)
            if not self.looped:  # Stated here, they are computed once for the whole vectors and the last, partial one.
                for tap in itertools.product(*map(range, self.kernel)):
                    self._sources(first, tap)
            self.frame.vectors(self.channels, self.lanes, functools.partial(self._convolve, first))

    def _sources(self, first: Index, tap: Index) -> list[Register]:
        """What `tap` reads for each pixel of the tile that starts at `first`."""
        stride, dilation = self.node.attrs["strides"][-1], self.node.attrs["dilations"][-1]
        return [self.source(first, tap[:-1], pixel * stride + tap[-1] * dilation) for pixel in range(self.pixels)]

    def _source(self, first: Index, outer: Index, shift: int) -> Register:
        """The input pixel that lies `shift` further along its line than the one that the tile reads first."""
        (line, inside), (column, is_in_line) = self.line(first[1:-1], outer), self.column(first[-1], shift)
        index = first[0], *line, column, 0
        return row_or_zeros(self.frame, self.x, index, inside + is_in_line, self.x.shape[-1], self.padding)

    def _column(self, first: Dim, shift: int) -> tuple[Dim, list[Dim]]:
        column, inside = axis_source(self.node, len(self.kernel) - 1, first, 0, shift)
        if self.overhangs and self.node.attrs["after"][-1] == 0:  # It then reads past the end even without padding.
            inside.append(dims.less(column, self.x.shape[-2]))
        return column, inside

    def _read(self, pointer: Register, channel: Dim, member: int, site: VectorSite) -> Register:
        """For each lane, input number `member` of its group."""
        frame, code, dtype, depth, outputs = self.frame, self.frame.code, self.x.dtype, self.depth, self.outputs
        if outputs == 1:
            return frame.read(pointer, channel, dtype, site)
        assert site.block is not None
        span, mask = self.lanes // outputs * depth, site.mask
        mask = mask if mask is None else code.shuffle(mask, mask, [at // depth * outputs for at in range(span)])
        inputs = memory.load(frame.sizes.address(pointer, site.block * span, dtype), dtype, span, mask, constant=True)
        return code.shuffle(inputs, inputs, [lane // outputs * depth + member for lane in range(self.lanes)])

    def _convolve(self, first: Index, channel: Dim, site: VectorSite) -> None:
        frame, code, kernel = self.frame, self.frame.code, self.kernel
        dtype = FLOAT64 if is_long(math.prod(kernel) * self.depth, self.dtype) == 1 else self.dtype
        start = code.constant(0, dtype, self.lanes)
        if self.zero is not None and self.zero.literal != 0:  # (x - zero) * w is x * w less zero times w.
            start = self._factor((kernel[0], *[0] * len(kernel), channel), site) * -code.convert(self.zero, dtype)
        totals = [code.variable(start) for _ in range(self.pixels)]
        with frame.nest(kernel[: self.looped]) as outer:
            sums, unrolled = [total.get() for total in totals], (*kernel[self.looped : -1], self.depth, kernel[-1])
            for *middle, member, last in itertools.product(*map(range, unrolled)):
                tap = *outer, *middle, last
                factor = code.convert(self._factor((*tap, member, channel), site), dtype)
                inputs = [self.read(pointer, channel, member, site) for pointer in self._sources(first, tap)]
                sums = [code.fma(code.convert(x, dtype), factor, total) for x, total in zip(inputs, sums, strict=True)]
            for total, value in zip(totals, sums, strict=True):
                total.set(value)
        # A pixel past the line's end is written over the last one, before that is. Given a branch for each, LLVM would
        # move the arithmetic into them, and spill all that it had loaded.
        for pixel, total in reversed(list(enumerate(totals))):
            column = first[-1] + pixel
            if self.overhangs and pixel:
                column = frame.named(dims.minimum(column, self.length - 1), self.length)
            result = code.convert(total.get(), register_dtype(self.node.output.dtype))
            epilogue.finish(frame, self.node, (*first[:-1], column, channel), site, result)

    def _factor(self, index: Index, site: VectorSite) -> Register:
        if not self.is_bytes:
            return self.elements(self.weight, index, site)
        weights = self.frame.pointer(self.weight, _with_totals)
        return self.frame.read(weights, indices.linearize(index, self.weight.shape), FLOAT32, site)


def _with_totals(array: Array, allocate: Callable[[tuple[int, ...], DType], Array]) -> Array:
    """Integer weights as float32, followed by each channel's total."""
    factors = array.reshape(-1, array.shape[-1])
    packed = allocate((len(factors) + 1, array.shape[-1]), FLOAT32)
    packed[:-1], packed[-1] = factors, factors.sum(0)
    return packed


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    depthwise = _Depthwise(frame, node)
    depthwise.emit()
    products = dims.product(node.output.shape) * dims.product(node.inputs[1].shape[:-1])
    return dims.product(depthwise.grid), products // depthwise.lanes


def _accepts(node: Node, target: Target) -> bool:
    return node.attrs["groups"] > 1 and has_narrow_groups(target, cost.Convolution.of(node))


def _accepts_bytes(node: Node, target: Target) -> bool:
    return _accepts(node, target) and dims.nominal(dims.product(node.inputs[1].shape[:-1])) <= _LONGEST_EXACT_SUM


def _cycles(node: Node, target: Target) -> float:
    return cost.across_channels(target, cost.Convolution.of(node))


_ABSORBS = Absorbs.VIEWS | Absorbs.PRODUCERS | Absorbs.EPILOGUE
KERNELS = [
    KernelSpec(["fsl::conv"], _emit, _accepts, _cycles, _ABSORBS, in_memory=[0]),
    KernelSpec(["fsl::byte_conv"], _emit, _accepts_bytes, _cycles, _ABSORBS, in_memory=[0, 1]),
]
