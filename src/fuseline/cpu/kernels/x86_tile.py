"""The float32 tile in x86 assembly, for AVX2 and AVX-512. Its twin in `tile.py` serves every other CPU and type.

A tile leaves a compiler nothing to choose, since it has a register for every value. Yet selecting its instructions
and allocating its registers took LLVM a third of its time on a convolutional model.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from fuseline.codegen.linker import can_assemble
from fuseline.codegen.registers import Register
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT64
from fuseline.target import LINE, Target

if TYPE_CHECKING:
    from fuseline.cpu.kernels.tile import Operands, Tile

_VECTORS = {"avx2": (8, 16), "avx512": (16, 32)}  # Their lanes, and how many there are.
_ROWS = [f"%r{number}" for number in range(8, 16)]
_K, _PANEL, _AHEAD, _STRIDE, _TABLE, _TAPS = "%rax", "%rbx", "%rcx", "%rdx", "%rsi", "%rdi"
_LOADS = {FLOAT32: "vmovups", FLOAT16: "vcvtph2ps", BFLOAT16: "vpmovzxwd"}
_MOST_SPARES = 3
_ROOM_TO_PREFETCH = 3  # With fewer vectors to a row, loads bound a tile, and prefetching its rows would add to them.


def accepts(target: Target, tile: Tile) -> bool:
    """The assembler takes any instruction, whether or not the CPU has it."""
    fits = _VECTORS.get(target.level) == (tile.lanes * tile.fold, target.registers) and tile.rows <= len(_ROWS)
    return fits and tile.dtype == FLOAT32 and tile.stored in _LOADS and can_assemble(target)


def write(given: Operands, tile: Tile, rows: int, chains: int, prefetches: int) -> None:
    """The body of a tile's function. Each of `chains` has its own sums, and takes every so-many-th step."""
    code, end = given.table.code, given.skip + given.depth
    in_registers = {
        _PANEL: given.panel,
        _AHEAD: given.prefetch_start,
        _STRIDE: given.prefetch_stride,
        _TABLE: given.table,
        _TAPS: given.taps,
    }
    in_memory: dict[str, Register] = {
        "sums": given.sums,
        "resume": code.convert(given.resume, INT64),
        "skip": given.skip,
        "turns_end": end - (given.depth & tile.unroll - 1),
        "end": end,
    }
    body = _Tile(tile, rows, chains, prefetches, code.target.registers)
    vectors = [f"%xmm{number}" for number in range(code.target.registers)]
    code.assembly(body.lines(), in_registers, in_memory, changed=[_K, *_ROWS[:rows], *vectors])


class _Tile:
    def __init__(self, tile: Tile, rows: int, chains: int, prefetches: int, registers: int) -> None:
        self.tile, self.rows, self.chains, self.prefetches = tile, rows, chains, prefetches
        self.cells = rows * tile.vectors
        self.is_wide = tile.lanes * tile.fold == 16
        self.whole, self.half = ("%zmm", "%ymm") if self.is_wide else ("%ymm", "%xmm")
        # The vector registers hold the sums, then a row of the panel, then left operands.
        self.first_column = chains * self.cells
        self.spare = self.first_column + tile.vectors
        self.spares = min(registers - self.spare, _MOST_SPARES)
        # Only a product with few rows has a short tile, and those stay in the cache.
        self.prefetches_rows = rows >= tile.rows - 1 and tile.vectors >= _ROOM_TO_PREFETCH

    def lines(self) -> Iterator[str]:
        yield from self._start()
        yield from (f"test {_TAPS}, {_TAPS}", "jle 9f", "2:")
        yield from (f"mov {8 * row}({_TABLE}), {_ROWS[row]}" for row in range(self.rows))
        yield f"mov [skip], {_K}"
        yield from self._loop("[turns_end]", self.tile.unroll, self.prefetches)
        yield from self._loop("[end]", self.tile.fold, prefetches=0)
        yield from (f"add ${8 * self.tile.rows}, {_TABLE}", f"dec {_TAPS}", "jnz 2b", "9:")
        yield from self._finish()

    def _result(self, cell: int) -> str:
        return f"{cell * self.tile.lanes * 4}({_K})"

    def _start(self) -> Iterator[str]:
        load = "vmovups" if self.tile.fold == 1 else "vpmovzxdq"  # A folded column's other lane starts at zero.
        yield from (f"vxorps %xmm{n}, %xmm{n}, %xmm{n}" for n in range(self.first_column))
        yield from ("cmpq $0, [resume]", "je 3f", f"mov [sums], {_K}")
        yield from (f"{load} {self._result(cell)}, {self.whole}{cell}" for cell in range(self.cells))
        yield "3:"

    def _loop(self, end: str, depth: int, prefetches: int) -> Iterator[str]:
        """Each turn takes `depth` rows of the panel. Its prefetches are spread over its steps, lowest first."""
        steps = depth // self.tile.fold
        yield from (f"cmp {end}, {_K}", "jge 5f", *[".p2align 4"] * (steps > 1), "4:")
        for step in range(steps):
            yield from self._step(step)
            lines = range(step * prefetches // steps, (step + 1) * prefetches // steps)
            yield from (f"prefetcht1 {line * LINE}({_AHEAD})" for line in lines)
        if prefetches:
            yield f"add {_STRIDE}, {_AHEAD}"
        yield from (f"add ${depth * self.tile.row_bytes}, {_PANEL}", f"add ${depth}, {_K}")
        yield from (f"cmp {end}, {_K}", "jl 4b", "5:")

    def _step(self, step: int) -> Iterator[str]:
        tile, vector, depth = self.tile, self.whole, step * self.tile.fold
        starts = range(depth * tile.width, (depth + tile.fold) * tile.width, tile.lanes * tile.fold)
        columns = [f"{start * tile.stored.itemsize}({_PANEL})" for start in starts]
        if self.rows > 1 or tile.stored != FLOAT32:  # Otherwise each product reads its own.
            places, columns = columns, [f"{vector}{self.first_column + n}" for n in range(tile.vectors)]
            for place, register in zip(places, columns, strict=True):
                yield f"{_LOADS[tile.stored]} {place}, {register}"
                if tile.stored == BFLOAT16:
                    yield f"vpslld $16, {register}, {register}"
        # Each left operand is loaded a row or two before its turn.
        lefts = [f"{vector}{self.spare + row % self.spares}" for row in range(self.rows)]
        spread = "vbroadcastss" if tile.fold == 1 else "vbroadcastsd"
        loads = (f"{spread} {4 * depth}({row},{_K},4), {left}" for row, left in zip(_ROWS, lefts, strict=False))
        yield from islice(loads, self.spares - 1)
        for row, left in enumerate(lefts):
            yield from islice(loads, 1)
            if self.prefetches_rows and row % (tile.unroll // tile.fold) == step:
                yield f"prefetcht0 {2 * LINE}({_ROWS[row]},{_K},4)"
            for total, column in enumerate(columns, step % self.chains * self.cells + row * tile.vectors):
                yield f"vfmadd231ps {column}, {left}, {vector}{total}"

    def _finish(self) -> Iterator[str]:
        whole, half, spare = self.whole, self.half, self.spare
        yield f"mov [sums], {_K}"
        for cell in range(self.cells):
            total = f"{whole}{cell}"
            yield from (f"vaddps {whole}{n}, {total}, {total}" for n in range(cell, self.first_column, self.cells)[1:])
            if self.tile.fold == 2 and self.is_wide:
                yield from (f"vpsrlq $32, {total}, {whole}{spare}", f"vaddps {whole}{spare}, {total}, {total}")
                yield f"vpmovqd {total}, {half}{cell}"
            elif self.tile.fold == 2:
                yield f"vextractf128 $1, {total}, {half}{spare}"
                yield f"vhaddps {half}{spare}, {half}{cell}, {half}{cell}"
            yield f"vmovups {whole if self.tile.fold == 1 else half}{cell}, {self._result(cell)}"
        yield "vzeroupper"
