"""Storing a block whose columns, not its rows, can be computed a vector at a time. It is transposed in registers."""

from __future__ import annotations

import math
from collections.abc import Callable

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import POINTER, Register
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape, likely
from fuseline.ir.types import FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT16, DType
from fuseline.prims import indices
from fuseline.prims.define import Axes

_CARRIERS: dict[int, DType] = {1: UINT8, 2: UINT16, 4: FLOAT32, 8: FLOAT64}  # Of an element's bits, by size.
_MOST_INTERLEAVED = 4
_SQUARE = 64


def _held(dtype: DType) -> DType:
    """What a block holds an element in. Shuffles of narrower lanes are slow, or missing."""
    return dtype if dtype.itemsize >= INT32.itemsize else INT32


class Matrices:
    """A group's result, seen as matrices whose rows are the neighbouring `axes`. A unit is a square of one."""

    def __init__(self, shape: Shape, axes: Axes) -> None:
        self._parts = shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]
        self._count, self._rows, self._columns = map(dims.product, self._parts)
        self._squares = [dims.ceil_divide(side, _SQUARE) for side in (self._rows, self._columns)]
        self.units = self._count * dims.product(self._squares)
        self.unit_size = min(likely(self._rows), _SQUARE) * min(likely(self._columns), _SQUARE)

    def emit(self, frame: Frame, unit: Dim) -> None:
        rows, columns, result = self._rows, self._columns, frame.graph.outputs[0]
        lanes = frame.target.vector_bytes // _held(result.dtype).itemsize
        # Threads divide the longer side, as the kernels before and after are likely to.
        order = 1 if likely(rows) >= likely(columns) else -1
        matrix, *corner = indices.delinearize(unit, (self._count, *self._squares[::order]))
        down, across = map(frame.named, corner[::order], self._squares)
        matrix, vectors = frame.named(matrix, self._count), _SQUARE // lanes

        def store_rows(row: Dim, site: VectorSite) -> None:
            assert site.block is not None
            leading = indices.delinearize(matrix, self._parts[0]) + indices.delinearize(row, self._parts[1])
            blocks = dims.minimum(dims.ceil_divide(columns, lanes) - across * vectors, vectors)
            with frame.loop(blocks, trips=min(math.ceil(likely(columns) / lanes), vectors)) as block:
                first = (across * vectors + block) * lanes

                def column(place: Dim) -> Register:
                    trailing = indices.delinearize(frame.named(first + place, columns), self._parts[2])
                    return Elements(frame)(result, leading + trailing, site)

                offset = (matrix * rows + site.block * lanes) * columns + first
                into = frame.sizes.address(frame.argument("output"), offset, result.dtype)
                store_columns(frame, into, result.dtype, columns, dims.minimum(columns - first, lanes), site, column)

        frame.vectors(rows, lanes, store_rows, (down * vectors, vectors))


def store_columns(
    frame: Frame,
    into: Register,
    dtype: DType,
    pitch: Dim,
    columns: Dim,
    site: VectorSite,
    column: Callable[[Dim], Register],
) -> None:
    """Store up to a vector's worth of `columns`. Lane `i` of each goes to the row `i * pitch` elements past `into`."""
    code, lanes, carrier = frame.code, site.lanes, _CARRIERS[dtype.itemsize]

    def bits(place: Dim) -> Register:
        return code.bitcast(memory.encode(code.spread(column(place), dtype, lanes), dtype), carrier)

    if isinstance(columns, int) and columns == pitch and columns <= _MOST_INTERLEAVED:
        store_interleaved(into, [bits(place) for place in range(columns)], site.mask)
        return
    block = frame.scratch(lanes * lanes, held := _held(carrier))
    with frame.loop(columns, trips=min(likely(pitch), lanes)) as place:
        memory.store(frame.sizes.address(block, place * lanes, held), code.convert(bits(place), held))
    rows = frame.sizes(lanes if site.live is None else site.live)
    function = transpose_function(code.module, carrier)
    code.call(function, None, block, into, frame.sizes(pitch), rows, frame.sizes(columns))
    code.count(lanes * (lanes.bit_length() + 1))


def store_interleaved(into: Register, columns: list[Register], mask: Register | None) -> None:
    code, lanes = into.code, columns[0].lanes
    padded = columns + columns[:1] * (_MOST_INTERLEAVED - len(columns))
    halves = [code.shuffle(padded[first], padded[first + 1], range(2 * lanes)) for first in (0, 2)]
    for start in range(0, lanes * len(columns), lanes):
        cells = [divmod(start + lane, len(columns)) for lane in range(lanes)]
        mixed = code.shuffle(halves[0], halves[1], [place * lanes + row for row, place in cells])
        live = None if mask is None else code.shuffle(mask, mask, [row for row, _ in cells])
        memory.store(memory.offset(into, start, mixed.dtype), mixed, mask=live)


def transposed(square: list[Register]) -> list[Register]:
    code, lanes, vectors = square[0].code, len(square), list(square)
    for gap in (1 << power for power in range(lanes.bit_length() - 1)):  # Swap the off-diagonal squares of this size.
        for row in (row for row in range(lanes) if not row & gap):
            pair = vectors[row], vectors[row + gap]
            vectors[row] = code.shuffle(*pair, [lanes + lane - gap if lane & gap else lane for lane in range(lanes)])
            vectors[row + gap] = code.shuffle(
                *pair, [lanes + lane if lane & gap else lane + gap for lane in range(lanes)]
            )
    return vectors


def transpose_function(module: Module, dtype: DType) -> str:
    """`transpose(block, into, pitch, rows, columns)` stores that corner of a square block's transpose."""
    name = f"transpose.{dtype}"
    if name in module.functions:
        return name
    held = _held(dtype)
    code, lanes = Code(module, [POINTER, POINTER, INT64, INT64, INT64]), module.target.vector_bytes // held.itemsize
    block, into, pitch, rows, columns = code.parameters
    vectors = [memory.load(memory.offset(block, row * lanes, held), held, lanes) for row in range(lanes)]
    vectors = [code.convert(vector, dtype) for vector in transposed(vectors)]
    with code.when(rows.eq(lanes) & columns.eq(lanes)):
        for row, vector in enumerate(vectors):
            memory.store(memory.offset(into, pitch * row, dtype), vector)
        code.finish()
    for row, vector in enumerate(vectors):
        memory.store(memory.offset(block, row * lanes, dtype), vector)
    live = code.vector(range(lanes), INT32) < code.convert(columns, INT32)
    with code.loop(0, rows) as number:
        vector = memory.load(memory.offset(block, number * lanes, dtype), dtype, lanes)
        memory.store(memory.offset(into, pitch * number, dtype), vector, mask=live)
    return code.define(name)
