"""Sorting many short rows at once, a row to each lane, by insertion without a branch."""

from __future__ import annotations

import math

from fuseline.codegen import memory
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.sorting.keys import ascending_key, key_dtype
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import INT32, INT64
from fuseline.passes.backend import KernelSpec
from fuseline.target import Target

_LONGEST = 512  # The work goes with the square of a row's length.
_CYCLES_PER_STEP = 3
_AFFORDABLE_CYCLES = 16_000


class _Lists:
    """In each lane, the keys and positions of a row's best elements so far, in order."""

    def __init__(self, frame: Frame, node: Node) -> None:
        self.frame, self.code, self.lanes = frame, frame.code, frame.target.lanes
        (self.x,), self.is_descending = node.inputs, node.attrs["descending"]
        self.length, self.wanted = self.x.shape[-1], node.output.shape[-1]
        self.dtypes = key_dtype(self.x.dtype), INT32
        room = (self.wanted + 1) * self.lanes  # The element that drops out lands in a spare place.
        self.starts = [frame.scratch(room, dtype) for dtype in self.dtypes]

    def _address(self, part: int, place: Dim) -> Register:
        return self.frame.sizes.address(self.starts[part], place * self.lanes, self.dtypes[part])

    def __getitem__(self, place: Dim) -> list[Register]:
        return [memory.load(self._address(part, place), dtype, self.lanes) for part, dtype in enumerate(self.dtypes)]

    def __setitem__(self, place: Dim, entry: list[Register]) -> None:
        for part, x in enumerate(entry):
            memory.store(self._address(part, place), x)

    def sort(self, row: Dim, site: VectorSite) -> None:
        frame, code = self.frame, self.code
        with frame.loop(self.length) as position:
            key = ascending_key(frame.read(frame.pointer(self.x), row * self.length + position, self.x.dtype, site))
            parts = zip((~key if self.is_descending else key, frame.sizes(position)), self.dtypes, strict=True)
            entry = [code.spread(code.convert(x, dtype), dtype, self.lanes) for x, dtype in parts]
            self._insert(entry, frame.named(dims.minimum(position, self.wanted)))
        with frame.loop(self.wanted) as place:
            positions = code.convert(self[place][1], INT64)
            frame.write(frame.argument("output"), row * self.wanted + place, positions, INT64, site)

    def _insert(self, entry: list[Register], held: Dim) -> None:
        """Every entry with a greater key moves one place down."""
        code, carried = self.code, list(map(self.code.variable, entry))
        with self.frame.loop(held) as place:
            pairs = [(old, carry.get()) for old, carry in zip(self[place], carried, strict=True)]
            moves = entry[0] < pairs[0][0]
            self[place] = [code.select(moves, new, old) for old, new in pairs]
            for carry, (old, new) in zip(carried, pairs, strict=True):
                carry.set(code.select(moves, old, new))
        self[held] = [carry.get() for carry in carried]


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    lists, rows = _Lists(frame, node), dims.product(node.output.shape[:-1])
    units = dims.ceil_divide(rows, lists.lanes)
    with frame.units([units]) as (unit,):
        frame.vectors(rows, lists.lanes, lists.sort, (unit, 1))
    return units, units * lists.length * (lists.lanes + _CYCLES_PER_STEP * lists.wanted)


def _unit_cycles(x: Value, wanted: Dim, target: Target) -> float:
    length, kept = dims.nominal(x.shape[-1]), dims.nominal(wanted)
    steps = kept * (length - kept / 2) * key_dtype(x.dtype).itemsize / INT32.itemsize
    return length * target.lanes + _CYCLES_PER_STEP * steps


def suits_lanes(x: Value, wanted: Dim, target: Target) -> bool:
    """One row takes as long as a vector of them, which a batch of 1 must be able to afford."""
    fills_lanes = dims.for_one_sample(dims.product(x.shape[:-1])) >= target.lanes
    is_short = dims.interval(x.shape[-1])[1] <= _LONGEST
    return is_short and (fills_lanes or _unit_cycles(x, wanted, target) <= _AFFORDABLE_CYCLES)


def _accepts(node: Node, target: Target) -> bool:
    return suits_lanes(node.inputs[0], node.output.shape[-1], target)


def _cycles(node: Node, target: Target) -> float:
    *rows, wanted = node.output.shape
    return math.ceil(dims.likely(dims.product(rows)) / target.lanes) * _unit_cycles(node.inputs[0], wanted, target)


KERNELS = [KernelSpec(["fsl::argsort"], _emit, _accepts, _cycles)]
