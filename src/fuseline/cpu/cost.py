"""The cost model: the cycles that one core takes for each form of a product or convolution, from the target's figures.

It ranks forms, and predicts no times. Arithmetic and the traffic to memory are simply added. Every form reads the
weights once, so only what it reads beyond that is counted.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from fuseline.codegen.halves import register_dtype
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.structs import frozen
from fuseline.target import Target
from fuseline.weights.pairs import Slots
from fuseline.weights.winograd import POINTS, TILE

Measure: TypeAlias = Callable[[Dim], int]  # Gives each size the value to tune for.

BUSY_SUMS = 8  # Two multiply-add units, four cycles each: fewer independent sums leave them idle.
LEAST_FOLDED_DEPTH = 48  # A folded tile adds up its halves at the end, which a shallow product does not earn back.
_MOST_TILE_ROWS = 8  # Each row's pointer takes a general register.
_FOLDING = 1.2  # A folded tile's results are finished in half-vectors.
_POINTER = 4  # Cycles to find what one tap of one pixel reads, and to start a tile's loop on it.
_FINISH = 2  # Cycles to pass a vector of results to the epilogue and store it.
_MASKED_FINISH = 8  # The same for a partial vector.
_TRANSPOSE = 6  # Cycles for an element of a tensor that has too few channels to transpose by whole vectors.
_COLOURS = 3
_CHAIN_LINK = 130_000  # Cycles for the rows that a chain makes again wherever a thread starts a share.
_MARGIN = 1.15  # By which a form of several steps must win, since the model leaves out what passes between them.
_PAIRS_MARGIN = 1.05


def _vectors(count: int, lanes: int) -> int:
    return math.ceil(count / lanes)


def _speed(target: Target, footprint: float) -> float:
    """Bytes a cycle, for data that was last touched `footprint` bytes ago."""
    if footprint <= target.l2_bytes:
        return target.l2_speed
    return target.l3_speed if footprint <= target.l3_bytes else target.memory_speed


# Tiles


class TileShape(NamedTuple):
    cycles: float  # For one step in depth of one row, across all the columns.
    rows: int
    vectors: int
    fold: int


@functools.lru_cache(1024)
def cheapest_tile(target: Target, columns: int, lanes: int, may_fold: bool = False, spare: int = 1) -> TileShape:
    """The tile that fits the registers, less `spare` ones, and wastes the least on padding columns and on loads."""

    def shape(vectors: int, fold: int) -> TileShape:
        rows = min((target.registers - vectors - spare) // vectors, _MOST_TILE_ROWS)
        slots = max(rows * vectors, rows + vectors + 2, BUSY_SUMS + 1) + 0.2 * rows + 0.5 * vectors
        slots += 0.1 * abs(rows - 6)  # Between shapes with as many sums, six rows have measured best.
        slots *= 1 if fold == 1 else _FOLDING / fold
        panels = _vectors(columns, vectors * (lanes // fold))
        return TileShape(panels * slots / rows / target.fma_rate, rows, vectors, fold)

    shapes = (shape(vectors, fold) for fold in (1, 2)[: 1 + may_fold] for vectors in range(1, 5))
    return min(shapes, key=lambda tile: tile.cycles)


def _finish(columns: int, lanes: int) -> float:
    return columns // lanes * _FINISH + bool(columns % lanes) * _MASKED_FINISH


def product(target: Target, rows: int, depth: int, columns: int, lanes: int, may_fold: bool = False) -> float:
    """The arithmetic of a matrix product, as tiles."""
    tile = cheapest_tile(target, columns, lanes, may_fold and depth % 2 == 0 and depth >= LEAST_FOLDED_DEPTH)
    return rows * (depth * tile.cycles + _finish(columns, lanes))


# Convolutions


@frozen
class Convolution:
    """A convolution's sizes, as numbers."""

    batch: int
    pixels: tuple[int, ...]  # Of the result.
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    depth: int  # Inputs to a group.
    outputs: int  # Of a group.
    groups: int
    itemsize: int
    dilation: int  # These two are of the last axis.
    is_padded: bool

    @classmethod
    def of(cls, node: Node, measure: Measure = dims.for_one_sample) -> Convolution:
        attrs, (*kernel, depth, channels) = node.attrs, map(measure, node.inputs[1].shape)
        batch, *pixels, _ = map(measure, node.output.shape)
        sizes = batch, tuple(pixels), tuple(kernel), attrs["strides"], depth, channels // attrs["groups"]
        is_padded = (attrs["before"][-1], attrs["after"][-1]) != (0, 0)
        itemsize = register_dtype(node.output.dtype).itemsize
        return cls(*sizes, attrs["groups"], itemsize, attrs["dilations"][-1], is_padded)

    @property
    def rows(self) -> int:
        return self.batch * math.prod(self.pixels)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def channels(self) -> int:
        return self.groups * self.outputs

    @property
    def weight_bytes(self) -> int:
        return self.taps * self.depth * self.channels * self.itemsize

    @property
    def input_size(self) -> int:
        return self.rows * math.prod(self.strides) * self.groups * self.depth

    @property
    def output_size(self) -> int:
        return self.rows * self.channels

    def lanes(self, target: Target) -> int:
        return target.vector_bytes // self.itemsize


def tiled(target: Target, conv: Convolution) -> float:
    """A product for each group. Taps that are neighbours in memory share a pointer."""
    is_joined = conv.groups == 1 and not conv.is_padded and conv.dilation == 1
    pointers = conv.taps // (conv.kernel[-1] if is_joined else 1)
    group = product(target, conv.rows, conv.taps * conv.depth, conv.outputs, conv.lanes(target), may_fold=True)
    return conv.groups * (group + conv.rows * pointers * _POINTER)


def padded_copy(target: Target, conv: Convolution) -> float:
    """Tiles over a copy of the input that has real zeros around it."""
    copy = conv.input_size * conv.itemsize * (1 / target.l2_speed + 1 / target.l3_speed)
    return 1.01 * (tiled(target, replace(conv, is_padded=False)) + copy)  # A gain below 1% is not worth the memory.


def across_channels(target: Target, conv: Convolution) -> float:
    """The depthwise kernel, which loads an operand for about every product."""
    lanes = conv.lanes(target)
    steps = conv.taps * conv.depth * _vectors(conv.channels, lanes)
    return conv.rows * (steps * 1.5 / target.fma_rate + _finish(conv.channels, lanes))


def copied_groups(target: Target, conv: Convolution) -> float:
    """The depthwise kernel, after each output's inputs have been copied to its lane, an element in a cycle."""
    return conv.rows * conv.depth * conv.channels + across_channels(target, conv)


def across_pixels(target: Target, conv: Convolution) -> float:
    """A sum over windows, with pixels in the lanes. It works on planes, as a model keeps an image or a sound anyway."""
    lanes, width = conv.lanes(target), conv.pixels[-1]
    loads = conv.rows / max(width, 1) * _vectors(width, lanes) * conv.channels * conv.taps * conv.depth
    shuffling = min(max(conv.strides[-1] ** 2 / 2, 1), lanes)  # To bring strided pixels together.
    transposed = conv.input_size * (conv.groups * conv.depth > _COLOURS) + conv.output_size * (conv.channels > _COLOURS)
    return loads * shuffling * 3 / target.fma_rate + transposed * _TRANSPOSE


def tap_planes(target: Target, conv: Convolution, of_every_tap: bool) -> float:
    """A plane for each output and tap, or each tap of the last axis, which are then shifted and added."""
    lanes, area, width = conv.lanes(target), math.prod(conv.pixels), conv.pixels[-1]
    planes = conv.channels * (conv.taps if of_every_tap else conv.kernel[-1])
    if of_every_tap:  # The input is packed, transposed, as the right operand.
        packing = conv.rows * (3 * _vectors(conv.depth, lanes) + _MASKED_FINISH * bool(conv.depth % lanes))
        products = product(target, conv.batch * planes, conv.depth, area, lanes) + packing
    else:  # The planes are transposed.
        products = tiled(target, replace(conv, kernel=(*conv.kernel[:-1], 1), outputs=planes)) + 2 * conv.rows * planes
    elements = conv.rows / max(width, 1) * _vectors(width, lanes) * lanes * planes
    return _MARGIN * (products + elements * conv.itemsize * (1 / target.l3_speed + 1 / target.memory_speed))


def _waiting(target: Target, weight_bytes: int, arithmetic: float) -> float:
    """For weights from memory. Prefetching hides about half of the time that they share with the `arithmetic`."""
    reading = weight_bytes / target.memory_speed
    return reading - min(reading, arithmetic) / 2


def winograd(target: Target, conv: Convolution, as_one_kernel: bool) -> float:
    """F(2x2, 3x3), whose weights are larger by 16/9 and come from memory."""
    tiles = conv.batch * math.prod(_vectors(length, TILE) for length in conv.pixels)
    lanes, weight_bytes = conv.lanes(target), conv.weight_bytes // 9 * POINTS
    transformed_bytes = tiles * POINTS * (conv.depth + conv.outputs) * conv.itemsize
    cycles = product(target, tiles * POINTS, conv.depth, conv.outputs, lanes)
    cycles += _waiting(target, weight_bytes, cycles)
    cycles += tiles * POINTS * _POINTER + transformed_bytes * (1 / target.l2_speed + 1.5 / target.vector_bytes)
    if as_one_kernel:  # Every thread reads all the weights, and again for each block of tiles if no cache holds them.
        readings = 2 if weight_bytes <= target.l3_bytes else 2 + tiles / (2 * _MOST_TILE_ROWS)
        cycles += readings * weight_bytes / _speed(target, max(weight_bytes, target.l3_bytes))
    else:  # The transformed image leaves the core.
        cycles += transformed_bytes / target.l3_speed
    return _MARGIN * cycles - _waiting(target, conv.weight_bytes, tiled(target, conv))


def pair_count(length: Dim, dilation: int) -> Dim:
    return dims.ceil_divide(length, 2 * dilation) * dilation


def in_pairs(target: Target, conv: Convolution) -> float:
    """F(2, 3) along the last axis. Its weights are larger, and come from memory. A block must fit the second cache."""
    lanes, taps = conv.lanes(target), conv.kernel[-1]
    rows = conv.rows // max(conv.pixels[-1], 1) * dims.nominal(pair_count(conv.pixels[-1], conv.dilation))
    terms = conv.taps // taps * Slots(taps).starts[-1]
    tile = cheapest_tile(target, conv.outputs, lanes)
    if terms * conv.depth * (4 * tile.rows + tile.vectors * lanes) * conv.itemsize > target.l2_bytes:
        return math.inf
    transforms = terms * (_POINTER + 1.5 * _vectors(conv.depth, lanes)) + 6 * _finish(conv.outputs, lanes)
    cycles = product(target, rows, terms * conv.depth, conv.outputs, lanes) + rows * transforms
    return _PAIRS_MARGIN * cycles + conv.weight_bytes * (terms / conv.taps - 1) / target.l3_speed


def last_link(target: Target, stages: Sequence[Convolution], is_chained: bool) -> float:
    """The last two of some convolutions in a row, with the image between them stored whole or a few rows at a time."""
    first, second = stages[-2:]
    cycles = sum(min(tiled(target, conv), across_channels(target, conv)) for conv in (first, second))
    if not is_chained:
        footprint = (first.input_size + first.output_size + second.output_size) * first.itemsize
        return cycles + (footprint > target.l2_bytes) * 2 * first.output_size * first.itemsize / target.l3_speed
    # Each row reads the weights again. They stay in the second cache if the rows' buffers leave them room.
    weight_bytes = sum(conv.weight_bytes for conv in stages)
    reading = (first.weight_bytes + second.weight_bytes) / _speed(target, 2.5 * weight_bytes)
    return cycles + _CHAIN_LINK + second.batch * second.pixels[0] * reading


# Pools


def pool(target: Target, lengths: Sequence[int], counts: Sequence[int], sizes: Sequence[int], by_axis: bool) -> float:
    """One channel of a pool over `lengths`. By axis, each tap costs twice as much: the image between two is stored."""
    if not by_axis:
        return math.prod((*counts, *sizes)) / target.lanes
    taps = sum(math.prod((*counts[: done + 1], *lengths[done + 1 :])) * size for done, size in enumerate(sizes))
    return 2 * taps / target.lanes
