"""The register tile for weights of 2, 4 or 8 bits that have a scale for each block.

A lane holds a 32-bit word of one column's weights. One shift and mask gives a *plane* of it: four bytes, two int16 or
one number, to suit the activations. So a plane of bytes has weights 0, 2, 4 and 6 of a word of eight, and the
activations are stored in that order. Products are summed over a *run* of the depth, which lies within one block, and
then scaled and added to float32 totals.
"""

from __future__ import annotations

from contextlib import nullcontext

import numpy as np

from fuseline.codegen import memory
from fuseline.codegen.arithmetic import fold_lanes
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.dot_products import add_products, byte_pairs
from fuseline.codegen.registers import POINTER, Register
from fuseline.cpu import cost
from fuseline.cpu.kernels.tile import Tile
from fuseline.ir import dims
from fuseline.ir.graph import Node
from fuseline.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType
from fuseline.ops.composites.block_quantization import LARGEST_STEP, LEAST_PEAK
from fuseline.structs import frozen
from fuseline.target import Target

_LONGEST_RUN = 32  # So many products of 127 and -8 still fit in int16.
_LEAST_UNROLLED = 8  # Planes.


@frozen
class PackedTile:
    """For each run, a tile's rows have a record each: the activations, and for integers their scale and their sum."""

    shape: Tile
    bits: int
    block_size: int
    right: DType  # The elements of a plane.
    has_short_sums: bool  # A run is summed in int16, and widened once.
    scales: DType
    zeros: DType | None

    @classmethod
    def choose(cls, target: Target, node: Node) -> PackedTile:
        bits, in_bytes = node.attrs["bits"], node.attrs["in_bytes"]
        has_short_sums = in_bytes and target.byte_operand == "int16" and bits < 8
        right: DType = UINT8 if has_short_sums else np.dtype(target.byte_operand) if in_bytes else FLOAT32
        # Where products are not added in place, LLVM keeps several in flight, and a larger tile would spill.
        spare = 6 if has_short_sums or right == INT16 else 1
        _, rows, vectors, _ = cost.cheapest_tile(target, dims.nominal(node.output.shape[-1]), target.lanes, spare=spare)
        shape = Tile(rows, vectors, target.lanes, FLOAT32, INT32)
        zeros = node.inputs[3].dtype if len(node.inputs) > 3 else None
        return cls(shape, bits, node.attrs["block_size"], right, has_short_sums, node.inputs[2].dtype, zeros)

    @property
    def left(self) -> DType:
        return INT8 if self.right == UINT8 else self.right

    @property
    def run(self) -> int:
        return min(self.block_size, _LONGEST_RUN)

    @property
    def planes(self) -> int:
        """In a word."""
        return 8 * self.right.itemsize // self.bits

    @property
    def words(self) -> int:
        """In a run of one column."""
        return self.run * self.bits // 32

    @property
    def record_bytes(self) -> int:
        return self.run * self.left.itemsize + (0 if self.left == FLOAT32 else 8)

    @property
    def _lowering(self) -> int:
        """What is taken off each weight so that it fits in a plane's element."""
        return 128 if self.right == INT8 and self.bits == 8 else 0

    def store_record(self, record: Register, x: Register, peak: Register | None) -> None:
        """Write a run of activations. `peak` is the largest magnitude in their block, if they are to be integers."""
        if peak is None:
            memory.store(record, x)
            return
        code, per_word = x.code, 32 // self.bits
        gain = code.select(peak > LEAST_PEAK, LARGEST_STEP / peak, 0)
        # Adding 1.5 * 2**23 rounds to a whole number, which is then the sum's low bits.
        steps = code.bitcast(x * gain + 1.5 * 2**23, INT32) - int(np.float32(1.5 * 2**23).view(INT32))
        order = sorted(range(self.run), key=lambda k: (k // per_word, k % self.planes))
        narrow, total = code.convert(steps, self.left), fold_lanes("add", steps)
        memory.store(record, code.shuffle(narrow, narrow, order))
        if self.zeros is None:  # The sums start from the zero point's share.
            total *= self._lowering - 2 ** (self.bits - 1)
            total = total & 0xFFFF if self.has_short_sums else total
        else:
            total = code.convert(-total, FLOAT32)
        memory.store(memory.offset(record, self.record_bytes - 8), code.fma(peak, 0, peak / LARGEST_STEP))  # Or NaN.
        memory.store(memory.offset(record, self.record_bytes - 4), total)

    def _parameters(self, table: Register, dtype: DType, run: Register) -> list[Register]:
        """A panel's scales or zero points for a run, as vectors of float32."""
        lanes, block = self.shape.lanes, run >> (self.block_size // self.run).bit_length() - 1
        row = memory.offset(table, block * self.shape.width, dtype)
        vectors = [memory.load(memory.offset(row, n * lanes, dtype), dtype, lanes) for n in range(self.shape.vectors)]
        return [table.code.convert(x, FLOAT32) for x in vectors]

    def _vectors(self, rows: Register, row: int) -> list[Register]:
        """The vectors in one row of a panel, which has a word for each column."""
        places = range(row * self.shape.width, (row + 1) * self.shape.width, self.shape.lanes)
        return [memory.load(memory.offset(rows, place, INT32), INT32, self.shape.lanes) for place in places]

    def _plane(self, words: list[Register], plane: int, zeros: Register, run: Register) -> list[Register]:
        """Floats have their zero point subtracted here. Integers are corrected once for each run."""
        if self.right != FLOAT32:
            ones = sum(1 << place for place in range(0, 32, 8 * self.right.itemsize))
            fields = [(word >> plane * self.bits) & ones * (2**self.bits - 1) for word in words]
            return [x ^ ones * self._lowering for x in fields]
        # One mask keeps a field where it lies in its half of the word, beneath the exponent that makes it count in
        # ones. That is the float `base + weight`, with no shift or conversion for each plane.
        half, place = divmod(plane * self.bits, 16)
        base = 2.0 ** (23 - place)
        mask = int(np.float32(base).view(INT32)) | (2**self.bits - 1) << place
        fields = [run.code.bitcast(memory.fenced(word >> 16 * half | 0xFFFF0000) & mask, FLOAT32) for word in words]
        if self.zeros is None:
            return [x - (base + 2 ** (self.bits - 1)) for x in fields]
        pairs = zip(fields, self._parameters(zeros, self.zeros, run), strict=True)
        return [x - (base + zero) if self.zeros == UINT8 else x - base - zero for x, zero in pairs]

    def unpack(self, runs: int, panel: Register, zeros: Register, planes: Register) -> None:
        """Write out all the `planes` of a panel, for many tiles to use."""
        code, width = panel.code, self.shape.width
        with code.loop(0, runs * self.words) as word:
            words = self._vectors(memory.offset(panel, word * width, INT32), 0)
            target = memory.offset(planes, word * (self.planes * width), INT32)
            for plane in range(self.planes):
                for vector, x in enumerate(self._plane(words, plane, zeros, word >> self.words.bit_length() - 1)):
                    memory.store(memory.offset(target, plane * width + vector * self.shape.lanes, INT32), x)

    def multiply(self, rows: int, is_unpacked: bool, runs: int, *pointers: Register) -> None:
        """It takes the records, the panel or its planes, its scales and zero points, the totals, and a prefetch."""
        code = pointers[0].code
        code.call(self._function(code.module, rows, is_unpacked), None, runs, *pointers)

    def _function(self, module: Module, rows: int, is_unpacked: bool) -> str:
        tile, form = self.shape, f"{self.bits}.{self.block_size}.{self.right}.{self.scales}.{self.zeros}"
        name = f"tile.packed.{form}.{rows}of{tile.rows}x{tile.width}.{is_unpacked}"
        if name in module.functions:
            return name
        code = Code(module, [INT64, *[POINTER] * 6])
        runs, left, panel, scales, zeros, totals, ahead = code.parameters
        for place in range(0, rows * tile.width, tile.lanes):
            memory.store(memory.offset(totals, place, FLOAT32), code.constant(0, FLOAT32, tile.lanes))
        with code.loop(0, runs) as run:
            first = memory.offset(left, run * (tile.rows * self.record_bytes))
            records = [memory.offset(first, row * self.record_bytes) for row in range(rows)]
            if is_unpacked:
                memory.prefetch(memory.offset(ahead, run * (self.words * tile.width), INT32), level=2)
            sums = self._sum_run(records, panel, zeros, run, is_unpacked)
            self._add_run(records, sums, scales, zeros, run, totals)
        return code.define(name)

    def _spread(self, record: Register, place: int, dtype: DType) -> Register:
        """The word at byte `place`, in every lane."""
        code = record.code
        return code.bitcast(
            code.spread(memory.load(memory.offset(record, place), INT32), INT32, self.shape.lanes), dtype
        )

    def _sum_run(
        self, records: list[Register], panel: Register, zeros: Register, run: Register, is_unpacked: bool
    ) -> list[list[Register]]:
        code, tile, steps = run.code, self.shape, self.words * self.planes
        dtype = FLOAT32 if self.right == FLOAT32 else INT16 if self.has_short_sums else INT32
        starts = [code.constant(0, dtype, 4 * tile.lanes // dtype.itemsize)] * len(records)
        if self.zeros is None and dtype != FLOAT32:
            starts = [self._spread(record, self.record_bytes - 4, dtype) for record in records]
        chains = 4 if dtype == FLOAT32 and len(records) == 1 else 1  # One row's sums cannot hide an FMA's latency.
        sums = [[[code.variable(start) for _ in range(tile.vectors)] for start in starts] for _ in range(chains)]
        unrolled = min(max(_LEAST_UNROLLED, self.planes), steps)
        with code.loop(0, steps, unrolled) if unrolled < steps else nullcontext(code.constant(0, INT64)) as at:
            row_bytes = 4 * tile.width // (1 if is_unpacked else self.planes)  # For each plane.
            weights = memory.offset(panel, (run * steps + at) * row_bytes)
            for step in range(unrolled):
                if is_unpacked or step % self.planes == 0:
                    words = self._vectors(weights, step if is_unpacked else step // self.planes)
                columns = words if is_unpacked else self._plane(words, step % self.planes, zeros, run)
                for record, row in zip(records, sums[step % chains], strict=True):
                    x = self._spread(memory.offset(record, at, INT32), 4 * step, self.left)
                    for total, column in zip(row, columns, strict=True):
                        total.set(self._add_products(total.get(), code.bitcast(column, self.right), x))
        cells = (zip(*rows, strict=True) for rows in zip(*sums, strict=True))
        return [[sum((other.get() for other in rest), first.get()) for first, *rest in row] for row in cells]

    def _add_products(self, total: Register, weights: Register, x: Register) -> Register:
        if self.right == FLOAT32:
            return total.code.fma(weights, x, total)
        # Without the fence LLVM would add several steps' products first, and run out of registers.
        return memory.fenced(total + byte_pairs(weights, x) if self.has_short_sums else add_products(total, weights, x))

    def _add_run(
        self,
        records: list[Register],
        sums: list[list[Register]],
        scales: Register,
        zeros: Register,
        run: Register,
        totals: Register,
    ) -> None:
        code, tile = run.code, self.shape
        factors = self._parameters(scales, self.scales, run)
        points = None if self.zeros is None or self.right == FLOAT32 else self._parameters(zeros, self.zeros, run)
        for row, record in enumerate(records):
            if self.right != FLOAT32:
                scale, negated_sum = (self._spread(record, self.record_bytes - back, FLOAT32) for back in (8, 4))
            for vector, (x, factor) in enumerate(zip(sums[row], factors, strict=True)):
                if self.has_short_sums:
                    x = add_products(code.constant(0, INT32, tile.lanes), x, code.constant(1, INT16, x.lanes))
                x = code.convert(x, FLOAT32)
                if points is not None:
                    x = code.fma(points[vector] - self._lowering, negated_sum, x)
                place = memory.offset(totals, row * tile.width + vector * tile.lanes, FLOAT32)
                total = memory.load(place, FLOAT32, tile.lanes)
                memory.store(place, code.fma(x if self.right == FLOAT32 else x * scale, factor, total))
