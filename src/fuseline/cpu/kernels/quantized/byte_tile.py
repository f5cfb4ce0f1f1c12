"""The register tile for products of bytes: how its operands are packed, and its step, for the target's instruction.

A lane sums the products of four neighbours in depth, with VNNI or Arm's dot product. Without VNNI, x86's instruction
for bytes saturates where two neighbouring weights together pass 128. Few pairs of a trained layer do, so those are
split: one weight moves to an extra step at the end of its panel. If that would take many steps, and on other
targets, both operands are widened and a lane takes two. Weights stay bytes in memory either way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.dot_products import add_modest_products, add_products
from fuseline.codegen.registers import POINTER, Register
from fuseline.cpu import cost
from fuseline.cpu.kernels.tile import RowSplit, Tile, call_by_height, lines_to_prefetch
from fuseline.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType
from fuseline.prims.define import Array
from fuseline.structs import frozen
from fuseline.target import LINE, Target

_STEPS = 2  # In each turn of the tile's loop.
_SPLIT_SHARES = (16, 8, 4)  # A panel has room for one extra step in so many. Few sizes, so that layers share kernels.
_MOST_EXTRA_STEPS = 0.16  # As a share of a layer's steps. The instruction saves a quarter of the time of each.


@frozen
class ByteTile:
    """A packed row has `depth` elements of `left`. A panel has its weights, after each column's total as int32
    unless `left` is int16.

    With room for `splits` extra steps, the weights are followed by those steps' weights, then by their places in a row.
    """

    shape: Tile
    left: DType
    depth: int
    splits: int

    @classmethod
    def choose(cls, target: Target, depth: int, columns: int, splits: int = 0) -> ByteTile:
        left = UINT8 if splits else np.dtype(target.byte_operand)
        # Registers for a row's elements, for products that are not added in place, and for the ones that widen them.
        spare = 3 if splits else 2 if left == INT16 else 1
        _, rows, vectors, _ = cost.cheapest_tile(target, columns, target.lanes, spare=spare)
        turn = _STEPS * 4 // left.itemsize
        return cls(Tile(rows, vectors, target.lanes, INT32, INT8), left, math.ceil(depth / turn) * turn, splits)

    @property
    def together(self) -> int:
        """Neighbours in depth that share a lane."""
        return 4 // self.left.itemsize

    @property
    def sections(self) -> list[int]:
        """The bytes of a panel's totals, weights and extra weights."""
        sizes = 4 * (self.left != INT16), self.depth * self.shape.stored.itemsize, 4 * self.splits
        return [size * self.shape.width for size in sizes]

    @property
    def panel_bytes(self) -> int:
        return sum(self.sections) + math.ceil(4 * self.splits / LINE) * LINE

    @property
    def turns(self) -> int:
        return self.depth // (_STEPS * self.together)

    def operand(self, x: Register, zero: Register) -> Register:
        """Bytes as the instruction takes them. Only wide ones have room for their zero point to be subtracted."""
        code = x.code
        if self.left == INT16:
            return code.convert(x, INT16) - code.convert(zero, INT16)
        return (
            x
            if x.dtype == self.left
            else code.bitcast(x, self.left) ^ code.bitcast(code.constant(-128, INT8), self.left)
        )

    def multiply(self, split: RowSplit, height: Register, sharing: int, *arguments: Register) -> None:
        """It takes the packed rows, the panel, the sums, the zero point, and a start and stride to prefetch.

        `sharing` tiles divide the prefetching of a panel.
        """
        left, panel, sums, zero, *prefetching = arguments
        code, turn_bytes = left.code, _STEPS * self.together * self.shape.row_bytes
        offset = code.convert(self.operand(zero, zero), INT32)
        function = partial(_tile_function, code.module, self.shape, self.left, bool(self.splits))
        functions = {rows: function(rows, lines_to_prefetch(turn_bytes, rows, sharing)) for rows in split.heights}
        row_bytes = self.depth * self.left.itemsize
        call_by_height(height, functions, left, row_bytes, panel, sums, offset, *prefetching, self.splits)


def _in_panels(weight: Array, groups: int, tile: ByteTile) -> Array:
    """`weight` as (panel, column, depth), through every group. Spare places hold zeros."""
    columns, width = weight.shape[-1] // groups, tile.shape.width
    filters = np.moveaxis(weight, -1, 0).reshape(groups, columns, -1)  # A convolution's file has them in this order.
    padded = np.zeros((groups, math.ceil(columns / width) * width, tile.depth), INT8)
    padded[:, :columns, : filters.shape[-1]] = filters
    return padded.reshape(-1, width, tile.depth)


def _saturating_pairs(panels: Array) -> Array:
    """A pair whose weights differ in sign is never among them."""
    pairs = panels.view(INT16)  # NumPy is many times slower over every other byte.
    saturates: Array = abs((pairs >> 8) + pairs.astype(INT8)) > 128
    return saturates


def _extra_steps(pairs: Array) -> Array:
    return np.asarray(pairs.any(1).reshape(len(pairs), -1, 2).any(2))


def room_for_splits(target: Target, weight: Array, groups: int) -> int:
    """The `splits` that `weight` needs, or 0 where splitting does not pay."""
    if not target.is_x86 or target.byte_operand != "int16":
        return 0
    tile = ByteTile.choose(target, weight[..., 0].size, weight.shape[-1] // groups, splits=1)
    extra = _extra_steps(_saturating_pairs(_in_panels(weight, groups, tile)))
    sizes = (math.ceil(extra.shape[1] / share) for share in _SPLIT_SHARES)
    return 0 if extra.mean() > _MOST_EXTRA_STEPS else next((size for size in sizes if size >= extra.sum(1).max()), 0)


@frozen
class BytePanels:
    """Packs int8 weights for `tile`, one panel after another."""

    tile: ByteTile
    groups: int

    def __call__(self, array: Array, allocate: Callable[[tuple[int, ...], DType], Array]) -> Array:
        tile, panels = self.tile, _in_panels(array, self.groups, self.tile)
        packed = allocate((len(panels), tile.panel_bytes), INT8)
        totals, weights, extra_weights, places = np.split(packed, np.cumsum(tile.sections), axis=1)
        if totals.size:
            totals[:] = panels.sum(-1, dtype=INT32).view(INT8)
        if tile.splits:
            pairs = _saturating_pairs(panels)
            moved = ((panels.view(INT16) & -256) * pairs).view(INT8)  # The second weight of each such pair.
            panels -= moved
            extra_weights[:], places[:] = 0, -1
            for panel, steps in enumerate(map(np.flatnonzero, _extra_steps(pairs))):
                chosen = moved[panel].view(INT32).T[steps].reshape(-1).view(INT8)
                extra_weights[panel, : chosen.size] = chosen
                places[panel].view(INT32)[: steps.size] = 4 * steps
        weights[:] = panels.view(f"i{tile.together}").swapaxes(1, 2).reshape(len(panels), -1).copy().view(INT8)
        return packed

    def unpack(self, packed: Array, array: Array) -> None:
        """Fill `array` again from the bytes of its packed form."""
        tile, width, filters = self.tile, self.tile.shape.width, np.moveaxis(array, -1, 0)
        sections = np.split(packed.view(INT8).reshape(-1, tile.panel_bytes), np.cumsum(tile.sections), axis=1)
        _, weights, extra_weights, places = sections
        steps = weights.view(f"i{tile.together}").reshape(len(weights), -1, width)
        panels = steps.swapaxes(1, 2).copy().view(INT8)
        for panel, moved, starts in zip(panels, extra_weights, places, strict=True) if tile.splits else ():
            used = starts.view(INT32)[starts.view(INT32) >= 0] // 4
            panel.view(INT32).T[used] |= moved.view(INT32).reshape(-1, width)[: used.size]
        by_group = panels.reshape(self.groups, -1, tile.depth)[:, : len(filters) // self.groups, : filters[0].size]
        filters[...] = by_group.reshape(filters.shape)


def _tile_function(module: Module, tile: Tile, operand: DType, is_split: bool, rows: int, prefetches: int) -> str:
    name = f"tile.{operand}.{tile.stored}.{'split.' * is_split}{rows}x{tile.width}.{prefetches}"
    if name in module.functions:
        return name
    code = Code(module, [POINTER, INT64, POINTER, POINTER, INT32, POINTER, INT64, INT64])
    left, row_bytes, panel, results, zero, first_ahead, stride, splits = code.parameters
    lanes, step_bytes = tile.lanes, tile.width * 4 // operand.itemsize * tile.stored.itemsize
    starts = [code.constant(0, INT32, lanes)] * tile.vectors
    if operand != INT16:  # (x - zero) @ w is x @ w less zero times each column's total.
        starts = [
            memory.load(memory.offset(panel, n * lanes, INT32), INT32, lanes) * -zero for n in range(tile.vectors)
        ]
        panel = memory.offset(panel, tile.width, INT32)
    sums = [[code.variable(start) for start in starts] for _ in range(rows)]
    pointers = [memory.offset(left, row_bytes * row) for row in range(rows)]
    right, ahead = code.variable(panel), code.variable(first_ahead)
    add = add_modest_products if is_split else add_products

    def multiply(at: Register, count: int) -> None:
        """`count` steps, from byte `at` of each row."""
        weights = right.get()
        for step in range(count):
            places = range(step * step_bytes, (step + 1) * step_bytes, step_bytes // tile.vectors)
            columns = [
                memory.load(memory.offset(weights, place), tile.stored, 4 * lanes // operand.itemsize)
                for place in places
            ]
            columns = [code.convert(x, INT16) for x in columns] if operand == INT16 else columns
            for pointer, totals in zip(pointers, sums, strict=True):
                # Spread as a float, which takes no arithmetic unit on any CPU.
                word = memory.load(memory.offset(memory.offset(pointer, at), 4 * step), FLOAT32)
                elements = code.bitcast(code.spread(word, FLOAT32, lanes), operand)
                for total, column in zip(totals, columns, strict=True):
                    # Without the fence LLVM would add two steps' products first, and run out of registers.
                    total.set(memory.fenced(add(total.get(), elements, column)))
        right.set(memory.offset(weights, count * step_bytes))

    with code.loop(0, row_bytes, 4 * _STEPS) as at:
        multiply(at, _STEPS)
        for line in range(prefetches):
            memory.prefetch(memory.offset(ahead.get(), line * LINE), level=2)
        ahead.set(memory.offset(ahead.get(), stride))
    if is_split:
        places = memory.offset(right.get(), splits * step_bytes)
        with code.loop(0, splits) as extra:
            at = code.convert(memory.load(memory.offset(places, extra, INT32), INT32), INT64)
            code.leave_if(at < 0)
            multiply(at, 1)
    for row, totals in enumerate(sums):
        for vector, total in enumerate(totals):
            memory.store(memory.offset(results, row * tile.width + vector * lanes, INT32), total.get())
    return code.define(name)
