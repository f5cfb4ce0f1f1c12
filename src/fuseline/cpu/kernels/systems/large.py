"""Gaussian elimination of one matrix at a time, by panels of columns.

A panel is factored with each of its rows in a register. Nearly all the work is then to subtract a product from the rest
of the matrix, which goes by register tiles. The matrix is padded with the identity to whole panels.
"""

from __future__ import annotations

from functools import partial

from fuseline.codegen import memory
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.math.floats import magnitude
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels.systems.small import as_divisor, span
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import INT32
from fuseline.ops.composites.elimination import PIVOTED, SYMMETRIC, UPPER
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.target import Target

_PANEL = 16


class _System:
    """An augmented matrix in scratch. Indexing gives a panel's width of one row."""

    def __init__(self, frame: Frame, node: Node) -> None:
        self.frame, self.code, self.node, self.dtype = frame, frame.code, node, node.output.dtype
        self.size, self.sides = node.output.shape[1], sum(x.shape[2] for x in node.inputs[1:])
        self.panels = dims.ceil_divide(self.size, _PANEL)
        self.all_panels = self.panels + dims.ceil_divide(self.sides, _PANEL)
        self.rows = self.panels * _PANEL
        self.pitch = (self.all_panels // 2 * 2 + 1) * _PANEL  # Odd, so that a column spreads over the cache's sets.
        self.cells = frame.scratch(self.rows * self.pitch, self.dtype)
        self.pivots = frame.scratch(self.rows, self.dtype)

    def _address(self, row: Dim, column: Dim) -> Register:
        return self.frame.sizes.address(self.cells, row * self.pitch + column, self.dtype)

    def cell(self, row: Dim, column: Dim) -> Register:
        return memory.load(self._address(row, column), self.dtype)

    def __getitem__(self, place: tuple[Dim, Dim]) -> Register:
        return memory.load(self._address(place[0], place[1] * _PANEL), self.dtype, _PANEL)

    def __setitem__(self, place: tuple[Dim, Dim], x: Register) -> None:
        memory.store(self._address(place[0], place[1] * _PANEL), x)

    def load(self, matrix: Dim) -> None:
        frame, code = self.frame, self.code

        def copy(operand: Value, row: Dim, first: Dim, column: Dim, site: VectorSite) -> None:
            assert site.block is not None
            x = code.spread(Elements(frame)(operand, (matrix, row, column), site), self.dtype, _PANEL)
            self[row, first + site.block] = x if site.mask is None else code.select(site.mask, x, 0)

        with frame.loop(self.size) as row:
            for first, operand in zip((0, self.panels), self.node.inputs, strict=False):
                frame.vectors(operand.shape[2], _PANEL, partial(copy, operand, row, first))
        with span(frame, self.size, self.rows) as row:
            with frame.loop(self.all_panels) as panel:
                self[row, panel] = code.constant(0, self.dtype, _PANEL)
            memory.store(self._address(row, row), code.constant(1, self.dtype))

    def store(self, matrix: Dim, method: str) -> None:
        frame, columns = self.frame, self.node.output.shape[2]
        first, count = (0, self.size) if method == SYMMETRIC else (self.panels, self.sides)
        with frame.loop(self.size) as row:
            into = frame.sizes.address(frame.argument("output"), (matrix * self.size + row) * columns, self.dtype)

            def copy(column: Dim, site: VectorSite) -> None:
                assert site.block is not None
                frame.write(into, column, self[row, first + site.block], self.dtype, site)

            frame.vectors(count, _PANEL, copy)
            if method != SYMMETRIC:
                pivot = memory.load(frame.sizes.address(self.pivots, row, self.dtype), self.dtype)
                pivot = self.cell(row, row) if method == UPPER else pivot
                memory.store(frame.sizes.address(into, count, self.dtype), pivot)

    def _bring_up_largest(self, step: Dim, panel: Dim) -> Register:
        """Give whether rows were exchanged. Earlier panels are not read again, and stay as they are."""
        frame, code = self.frame, self.code
        largest, best = code.variable(magnitude(self.cell(step, step))), code.variable(frame.sizes(step))
        with code.forever():  # A new record is rare, so a branch is quicker than a chain of selects.
            record = largest.get()
            position = code.variable(best.get())
            with code.forever():
                position.set(position.get() + 1)
                row = position.get()
                code.leave_if(row >= frame.sizes(self.size))
                code.leave_if(magnitude(self.cell(frame.symbol(row), step)) > record)
            found = position.get()
            code.leave_if(found >= frame.sizes(self.size))
            best.set(found)
            largest.set(magnitude(self.cell(frame.symbol(found), step)))
        chosen = best.get()
        with code.when(chosen.ne(frame.sizes(step))), span(frame, panel, self.all_panels) as other:
            lower = frame.symbol(chosen)
            self[step, other], self[lower, other] = self[lower, other], self[step, other]
        return chosen.ne(frame.sizes(step))

    def _factor_panel(self, panel: Dim, method: str) -> None:
        """Leave the multipliers below the diagonal."""
        frame, code = self.frame, self.code
        with frame.loop(dims.minimum(self.size - panel * _PANEL, _PANEL)) as place:
            step = panel * _PANEL + place
            is_exchanged = self._bring_up_largest(step, panel) if method == PIVOTED else None
            pivot, top = self.cell(step, step), self[step, panel]
            signed = pivot if is_exchanged is None else code.select(is_exchanged, -pivot, pivot)
            memory.store(frame.sizes.address(self.pivots, step, self.dtype), signed)
            lanes, own = code.vector(range(_PANEL), INT32), code.convert(frame.sizes(place), INT32)
            with span(frame, step + 1, self.size) as row:
                multiple, old = self.cell(row, step) / as_divisor(pivot), self[row, panel]
                if method == SYMMETRIC:  # Only the lower triangle is kept up to date. Its columns are the rows of U.
                    memory.store(self._address(step, row), self.cell(row, step))
                kept = code.select(lanes.eq(own), multiple, old)
                self[row, panel] = code.select(lanes > own, code.fma(-top, multiple, old), kept)

    def _solve_square(self, panel: Dim, other: Dim, is_upper: bool) -> None:
        """Divide a square in the rows of `panel` by a triangle of the square on the diagonal."""
        first, solved = panel * _PANEL, dict[int, Register]()
        for place in range(_PANEL)[:: -1 if is_upper else 1]:
            rest = self[first + place, other]
            for earlier, x in solved.items():
                rest = self.code.fma(-x, self.cell(first + place, first + earlier), rest)
            solved[place] = rest / self.cell(first + place, first + place) if is_upper else rest
            self[first + place, other] = solved[place]

    def _subtract_product(self, panel: Dim, row_panels: tuple[Dim, Dim], first: Dim, is_lower: bool = False) -> None:
        """From the panels `first` and on, subtract the product of the columns and the rows of `panel`.

        With `is_lower`, squares above the diagonal are left out.
        """
        frame, code, target = self.frame, self.code, self.frame.target
        vectors = _PANEL * self.dtype.itemsize // target.vector_bytes
        height = min(max(target.registers // 2 // vectors, 1), 8)
        begin, end = (edge * (_PANEL // height) for edge in row_panels)
        with (
            span(frame, begin, end) as tile,
            span(frame, first, tile * height // _PANEL + 1 if is_lower else self.all_panels) as other,
        ):
            rows = [tile * height + place for place in range(height)]
            totals = [self[row, other] for row in rows]
            for step in (panel * _PANEL + place for place in range(_PANEL)):
                top = -self[step, other]
                totals = [code.fma(top, self.cell(row, step), total) for row, total in zip(rows, totals, strict=True)]
            for row, total in zip(rows, totals, strict=True):
                self[row, other] = total

    def factor(self, method: str) -> None:
        with self.frame.loop(self.panels) as panel:
            self._factor_panel(panel, method)
            if method == PIVOTED:
                with span(self.frame, panel + 1, self.all_panels) as other:
                    self._solve_square(panel, other, is_upper=False)
            self._subtract_product(panel, (panel + 1, self.panels), panel + 1, is_lower=method == SYMMETRIC)

    def substitute(self) -> None:
        with self.frame.loop(self.panels) as done:
            panel = self.frame.named(self.panels - 1 - done)
            with span(self.frame, self.panels, self.all_panels) as other:
                self._solve_square(panel, other, is_upper=True)
            self._subtract_product(panel, (0, panel), self.panels)


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    system, method, count = _System(frame, node), node.attrs["method"], node.output.shape[0]
    with frame.units([count]) as (matrix,):
        system.load(matrix)
        if method != UPPER:
            system.factor(method)
        if system.sides != 0:
            system.substitute()
        system.store(matrix, method)
    return count, count * system.rows * system.rows * (system.all_panels // 2 + 4)


def _cost(node: Node, target: Target) -> float:
    count, size = map(dims.nominal, node.output.shape[:2])
    rows, *sides = (-(-dims.nominal(x.shape[2]) // _PANEL) * _PANEL for x in node.inputs)
    lanes = target.vector_bytes // node.output.dtype.itemsize
    return count * (size * (3 * size + 60) + rows * rows * (rows / 3 + sum(sides)) / lanes)


KERNELS = [KernelSpec(["fsl::eliminate"], _emit, cost=_cost, absorbs=Absorbs.PRODUCERS)]
