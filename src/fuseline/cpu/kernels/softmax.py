"""Softmax over long rows, or across an inner axis. Each is finished while it is in the cache."""

from __future__ import annotations

from math import inf

from fuseline.codegen import arithmetic, memory
from fuseline.codegen.elements import Elements, vector_width
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.math.exponential import exp
from fuseline.codegen.registers import Register
from fuseline.codegen.sums import precise_sum
from fuseline.cpu.kernels.attention.operands import higher
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import FLOAT32, FLOAT64, DType
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices
from fuseline.target import Target

_SHORTEST_ROW = 512  # Shorter rows do as well in loops, which can take in the work that follows.
_LONGEST_COLUMN = 2048  # A vector of longer ones would overflow the second cache.
_RUN = 32  # Vectors that are added in float32, before their subtotal joins a total in float64.
_UNIT_VECTORS = 4
_CYCLES_PER_VECTOR = 12


def _along_rows(frame: Frame, node: Node) -> Dim:
    """An operand that is computed on the way is first stored in the result's memory."""
    code, (x,), (*rows, length), lanes = frame.code, node.inputs, node.output.shape, 2 * frame.target.lanes
    with frame.units(rows) as row:
        start = indices.linearize(row, rows) * length
        result = frame.sizes.address(frame.argument("output"), start, FLOAT32)
        scores = result if x.node else frame.sizes.address(frame.pointer(x), start, FLOAT32)
        peak, total = code.variable(-inf, FLOAT32, lanes), code.variable(0, FLOAT64, lanes)

        def fetch(column: Dim, site: VectorSite) -> None:
            score = Elements(frame)(x, (*row, column), site)
            if x.node:
                frame.write(result, column, score, FLOAT32, site)
            peak.set(higher(score if site.mask is None else code.select(site.mask, score, -inf), peak.get()))

        def weigh(column: Dim, site: VectorSite) -> None:
            weight = exp(frame.read(scores, column, FLOAT32, site, constant=False) - highest)
            frame.write(result, column, weight, FLOAT32, site)
            subtotal.set(subtotal.get() + (weight if site.mask is None else code.select(site.mask, weight, 0)))

        def scale(column: Dim, site: VectorSite) -> None:
            weight = frame.read(result, column, FLOAT32, site, constant=False)
            frame.write(result, column, weight * reciprocal, FLOAT32, site)

        frame.vectors(length, lanes, fetch)
        highest = arithmetic.fold_lanes("max", peak.get())
        with frame.loop(dims.ceil_divide(length, lanes * _RUN)) as run:
            subtotal = code.variable(0, FLOAT32, lanes)
            frame.vectors(length, lanes, weigh, (run * _RUN, _RUN))
            total.set(total.get() + code.convert(subtotal.get(), FLOAT64))
        reciprocal = 1 / code.convert(arithmetic.fold_lanes("add", total.get()), FLOAT32)
        frame.vectors(length, lanes, scale)
    return dims.product(rows)


def _down_columns(frame: Frame, node: Node) -> Dim:
    """Neighbouring columns lie across the lanes. They are copied, since their rows would share a set of the cache."""
    code, (x,), axis = frame.code, node.inputs, node.attrs["axis"]
    outer, length, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    columns = dims.product(inner)
    lanes = vector_width(columns, frame.target.lanes, 2)
    held = frame.scratch(length * lanes, FLOAT32)
    grid = *outer, dims.ceil_divide(columns, lanes * _UNIT_VECTORS)

    def cell(row: Dim) -> Register:
        return frame.sizes.address(held, row * lanes, FLOAT32)

    def normalize(column: Dim, site: VectorSite) -> None:
        place, peak = indices.delinearize(column, inner), code.variable(-inf, FLOAT32, lanes)
        with frame.loop(length) as row:
            score = code.spread(Elements(frame)(x, (*before, row, *place), site), FLOAT32, lanes)
            memory.store(cell(row), score)
            peak.set(higher(score, peak.get()))

        def add_up(dtype: DType) -> Register:
            total = code.variable(0, dtype, lanes)
            with frame.loop(length) as row:
                memory.store(cell(row), weight := exp(memory.load(cell(row), FLOAT32, lanes) - peak.get()))
                total.set(total.get() + code.convert(weight, dtype))
            return total.get()

        reciprocal = 1 / precise_sum(frame, length, FLOAT32, lanes, add_up)
        with frame.loop(length) as row:
            offset = (indices.linearize(before, outer) * length + row) * columns + column
            weight = memory.load(cell(row), FLOAT32, lanes)
            frame.write(frame.argument("output"), offset, weight * reciprocal, FLOAT32, site)

    with frame.units(grid) as (*before, part):
        frame.vectors(columns, lanes, normalize, (part * _UNIT_VECTORS, _UNIT_VECTORS))
    return dims.product(grid)


def _is_along_rows(node: Node) -> bool:
    return bool(node.attrs["axis"] == len(node.output.shape) - 1)


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    units = (_along_rows if _is_along_rows(node) else _down_columns)(frame, node)
    return units, dims.product(node.output.shape) * _CYCLES_PER_VECTOR // frame.target.lanes


def _accepts(node: Node, target: Target) -> bool:
    length, *inner = node.output.shape[node.attrs["axis"] :]
    if node.output.dtype != FLOAT32:
        return False
    if _is_along_rows(node):
        return dims.nominal(length) >= _SHORTEST_ROW
    return dims.nominal(length) <= _LONGEST_COLUMN and dims.nominal(inner[-1]) >= target.lanes


KERNELS = [KernelSpec(["fsl::softmax"], _emit, _accepts, absorbs=Absorbs.PRODUCERS)]
