"""Gaussian elimination of small matrices, with one in each lane. Rows are exchanged by selects, so nothing branches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fuseline.codegen import memory
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.math.floats import magnitude
from fuseline.codegen.registers import Register
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ops.composites.elimination import PIVOTED, SYMMETRIC, UPPER
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices
from fuseline.target import Target


@contextmanager
def span(frame: Frame, begin: Dim, end: Dim) -> Iterator[Dim]:
    with frame.code.loop(frame.sizes(begin), frame.sizes(end)) as position:
        yield frame.symbol(position)


def as_divisor(pivot: Register) -> Register:
    return pivot.code.select(pivot.eq(0), 1, pivot)


class _Systems:
    """A vector of augmented matrices in scratch. The last column is for the pivots."""

    def __init__(self, frame: Frame, node: Node) -> None:
        self.frame, self.code, self.node, self.dtype = frame, frame.code, node, node.output.dtype
        self.lanes = frame.target.vector_bytes // self.dtype.itemsize
        self.count, self.size = node.output.shape[:2]
        self.columns = sum(x.shape[2] for x in node.inputs)
        self.cells = frame.scratch(self.size * (self.columns + 1) * self.lanes, self.dtype)

    def _address(self, row: Dim, column: Dim, lane: Dim = 0) -> Register:
        return self.frame.sizes.address(self.cells, (row * (self.columns + 1) + column) * self.lanes + lane, self.dtype)

    def __getitem__(self, cell: tuple[Dim, Dim]) -> Register:
        return memory.load(self._address(*cell), self.dtype, self.lanes)

    def __setitem__(self, cell: tuple[Dim, Dim], x: Register) -> None:
        memory.store(self._address(*cell), x)

    def load(self, first: Dim) -> None:
        """Lanes that have no matrix repeat the last one."""
        frame = self.frame
        with frame.loop(self.lanes) as lane:
            matrix = frame.named(dims.minimum(first + lane, self.count - 1), self.count)
            for start, operand in zip((0, self.size), self.node.inputs, strict=False):
                with frame.loop(self.size) as row:
                    for column in self._each(operand.shape[2]):
                        element = Elements(frame)(operand, (matrix, row, column), VectorSite())
                        memory.store(self._address(row, start + column, lane), element)

    def _each(self, count: Dim) -> Iterator[Dim]:
        if isinstance(count, int) and count <= 8:
            yield from range(count)
        else:
            with self.frame.loop(count) as position:
                yield position

    def store(self, first: Dim, start: Dim) -> None:
        frame, shape = self.frame, self.node.output.shape
        with frame.loop(dims.minimum(self.count - first, self.lanes)) as lane, frame.loop(self.size) as row:
            for column in self._each(shape[2]):
                offset = indices.linearize((first + lane, row, column), shape)
                element = memory.load(self._address(row, start + column, lane), self.dtype)
                memory.store(frame.sizes.address(frame.argument("output"), offset, self.dtype), element)

    def _bring_up_largest(self, step: Dim) -> Register:
        """Give the lanes in which rows were exchanged."""
        frame, code = self.frame, self.code
        largest, best = code.variable(magnitude(self[step, step])), code.variable(0, self.dtype, self.lanes)
        with span(frame, step + 1, self.size) as row:
            size = magnitude(self[row, step])
            is_larger = size > largest.get()
            largest.set(code.select(is_larger, size, largest.get()))
            best.set(code.select(is_larger, code.convert(frame.sizes(row), self.dtype), best.get()))
        chosen = best.get()
        with code.when(code.any(chosen > 0)), span(frame, step + 1, self.size) as row:
            is_chosen = chosen.eq(code.convert(frame.sizes(row), self.dtype))
            with span(frame, step, self.columns) as column:
                upper, lower = self[step, column], self[row, column]
                self[step, column] = code.select(is_chosen, lower, upper)
                self[row, column] = code.select(is_chosen, upper, lower)
        return chosen > 0

    def factor(self, method: str) -> None:
        frame, code = self.frame, self.code
        with frame.loop(self.size) as step:
            is_exchanged = self._bring_up_largest(step) if method == PIVOTED else None
            pivot = self[step, step]
            self[step, self.columns] = pivot if is_exchanged is None else code.select(is_exchanged, -pivot, pivot)
            if method != UPPER:
                with span(frame, step + 1, self.size) as row:
                    multiple = -self[row, step] / as_divisor(pivot)
                    with span(frame, step + 1, self.columns) as column:
                        self[row, column] = code.fma(multiple, self[step, column], self[row, column])

    def substitute(self) -> None:
        frame, code = self.frame, self.code
        with frame.loop(self.size) as done, span(frame, self.size, self.columns) as column:
            row = self.size - 1 - done
            rest = code.variable(self[row, column])
            with span(frame, row + 1, self.size) as later:
                rest.set(code.fma(-self[row, later], self[later, column], rest.get()))
            self[row, column] = rest.get() / self[row, row]


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    systems, method = _Systems(frame, node), node.attrs["method"]
    units = dims.ceil_divide(systems.count, systems.lanes)
    with frame.units([units]) as (unit,):
        systems.load(unit * systems.lanes)
        systems.factor(method)
        if len(node.inputs) > 1:
            systems.substitute()
        systems.store(unit * systems.lanes, 0 if method == SYMMETRIC else systems.size)
    return units, units * systems.size * systems.columns * (2 * systems.size + 2 * systems.lanes)


def _cost(node: Node, target: Target) -> float:
    """A batch of unknown size is taken to fill the lanes: where it does not, little time is at stake."""
    count, size = map(dims.nominal, node.output.shape[:2])
    lanes = target.vector_bytes // node.output.dtype.itemsize
    columns = sum(dims.nominal(x.shape[2]) for x in node.inputs)
    vectors = -(-count // lanes) if isinstance(node.output.shape[0], int) else count / lanes
    return vectors * size * columns * (1.5 * size + 1.5 * lanes)


KERNELS = [KernelSpec(["fsl::eliminate"], _emit, cost=_cost, absorbs=Absorbs.PRODUCERS)]
