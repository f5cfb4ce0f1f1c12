"""The register tile for products of bytes: how its operands are packed, and its step, for the target's instruction.

A lane sums the products of four neighbours in depth, with VNNI or Arm's dot product. Other targets widen both operands
and take two, since the byte instruction of AVX2 saturates. Weights stay bytes in memory either way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.dot_products import add_products
from fuseline.codegen.frame import LINE
from fuseline.codegen.registers import POINTER, Register
from fuseline.cpu import cost
from fuseline.cpu.kernels.tile import Tile
from fuseline.ir.types import INT8, INT16, INT32, INT64, DType
from fuseline.prims.define import Array
from fuseline.target import Target

_STEPS = 2  # In each turn of the tile's loop.


@dataclass(frozen=True)
class ByteTile:
    """A packed row has `depth` elements of `left`. A panel has each column's total as int32, and then its weights."""

    shape: Tile
    left: DType
    depth: int

    @classmethod
    def choose(cls, target: Target, depth: int, columns: int) -> ByteTile:
        left = np.dtype(target.byte_operand)
        spare = 2 if left == INT16 else 1  # For a row's elements, and for products that are not added in place.
        _, rows, vectors, _ = cost.cheapest_tile(target, columns, target.lanes, spare=spare)
        turn = _STEPS * 4 // left.itemsize
        return cls(Tile(rows, vectors, target.lanes, INT32, INT8), left, math.ceil(depth / turn) * turn)

    @property
    def together(self) -> int:
        """Neighbours in depth that share a lane."""
        return 4 // self.left.itemsize

    @property
    def panel_bytes(self) -> int:
        return (INT32.itemsize + self.depth) * self.shape.width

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

    def multiply(self, rows: int, prefetches: int, *arguments: Register) -> None:
        """It takes the packed rows, the panel, the sums, the zero point, and a start and stride to prefetch."""
        left, panel, sums, zero, *prefetching = arguments
        code = left.code
        offset = code.convert(self.operand(zero, zero), INT32)
        function = _tile_function(code.module, self.shape, self.left, rows, prefetches)
        code.call(function, None, left, self.depth * self.left.itemsize, panel, sums, offset, *prefetching)


@dataclass(frozen=True)
class BytePanels:
    """Packs int8 weights for a `ByteTile`, a panel after another for each group. Spare places hold zeros."""

    width: int
    together: int
    depth: int
    groups: int

    def __call__(self, array: Array, allocate: Callable[[tuple[int, ...], DType], Array]) -> Array:
        columns = array.shape[-1] // self.groups
        matrices, panels = array.reshape(-1, self.groups, columns), math.ceil(columns / self.width)
        padded = np.zeros((self.groups, panels * self.width, self.depth), INT8)
        padded[:, :columns, : len(matrices)] = matrices.transpose(1, 2, 0)
        packed = allocate((self.groups, panels, INT32.itemsize + self.depth, self.width), INT8)
        totals = padded.sum(-1, dtype=INT32).reshape(self.groups, panels, self.width)
        packed[:, :, : INT32.itemsize] = totals.view(INT8).reshape(self.groups, panels, -1, self.width)
        words = padded.view(f"i{self.together}").reshape(self.groups, panels, self.width, -1).swapaxes(2, 3)
        packed[:, :, INT32.itemsize :] = (
            np.ascontiguousarray(words).view(INT8).reshape(self.groups, panels, -1, self.width)
        )
        return packed


def _tile_function(module: Module, tile: Tile, operand: DType, rows: int, prefetches: int) -> str:
    name = f"tile.bytes.{rows}x{tile.width}.{prefetches}"
    if name in module.functions:
        return name
    code = Code(module, [POINTER, INT64, POINTER, POINTER, INT32, POINTER, INT64])
    left, row_bytes, panel, results, zero, first_ahead, stride = code.parameters
    lanes, step_bytes = tile.lanes, tile.width * 4 // operand.itemsize
    starts = [code.constant(0, INT32, lanes)] * tile.vectors
    if operand != INT16:  # (x - zero) @ w is x @ w less zero times each column's total.
        starts = [
            memory.load(memory.offset(panel, n * lanes, INT32), INT32, lanes) * -zero for n in range(tile.vectors)
        ]
    sums = [[code.variable(start) for start in starts] for _ in range(rows)]
    pointers = [memory.offset(left, row_bytes * row) for row in range(rows)]
    right, ahead = code.variable(memory.offset(panel, tile.width, INT32)), code.variable(first_ahead)
    with code.loop(0, row_bytes, 4 * _STEPS) as at:
        weights = right.get()
        for step in range(_STEPS):
            places = range(step * step_bytes, (step + 1) * step_bytes, step_bytes // tile.vectors)
            columns = [memory.load(memory.offset(weights, place), INT8, places.step) for place in places]
            columns = [code.convert(x, INT16) for x in columns] if operand == INT16 else columns
            for pointer, totals in zip(pointers, sums, strict=True):
                word = memory.load(memory.offset(memory.offset(pointer, at), 4 * step), INT32)
                elements = code.bitcast(code.spread(word, INT32, lanes), operand)
                for total, column in zip(totals, columns, strict=True):
                    # Without the fence LLVM would add two steps' products first, and run out of registers.
                    total.set(memory.fenced(add_products(total.get(), elements, column)))
        right.set(memory.offset(weights, _STEPS * step_bytes))
        for line in range(prefetches):
            memory.prefetch(memory.offset(ahead.get(), line * LINE), level=2)
        ahead.set(memory.offset(ahead.get(), stride))
    for row, totals in enumerate(sums):
        for vector, total in enumerate(totals):
            memory.store(memory.offset(results, row * tile.width + vector * lanes, INT32), total.get())
    return code.define(name)
