"""Softmax over long rows. Each row is finished in the result's memory while it is in the cache."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from fuseline.codegen import arithmetic
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.math.exponential import exp
from fuseline.codegen.registers import Register
from fuseline.codegen.sums import precise_sum
from fuseline.cpu.kernels.attention_operands import higher
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import FLOAT32, DType
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.prims import indices
from fuseline.target import Target

_SHORTEST_ROW = 512  # Shorter rows do as well in loops, which can take in the work that follows.


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    code, (*rows, length), lanes = frame.code, node.output.shape, 2 * frame.target.lanes
    with frame.units(rows) as row:
        result = frame.sizes.address(frame.argument("output"), indices.linearize(row, rows) * length, FLOAT32)

        def rewrite(change: Callable[[Register, VectorSite], Register]) -> None:
            def visit(column: Dim, site: VectorSite) -> None:
                stored = frame.read(result, column, FLOAT32, site, constant=False)
                frame.write(result, column, change(stored, site), FLOAT32, site)

            frame.vectors(length, lanes, visit)

        peak = code.variable(-inf, FLOAT32, lanes)

        def fetch(column: Dim, site: VectorSite) -> None:
            x = Elements(frame)(node.inputs[0], (*row, column), site)
            frame.write(result, column, x, FLOAT32, site)
            peak.set(higher(x if site.mask is None else code.select(site.mask, x, -inf), peak.get()))

        def exponentiate(dtype: DType) -> Register:
            total = code.variable(0, dtype, lanes)

            def weigh(x: Register, site: VectorSite) -> Register:
                weight = exp(x - highest) if site.mask is None else code.select(site.mask, exp(x - highest), 0)
                total.set(total.get() + code.convert(weight, dtype))
                return weight

            rewrite(weigh)
            return arithmetic.fold_lanes("add", total.get())

        frame.vectors(length, lanes, fetch)
        highest = arithmetic.fold_lanes("max", peak.get())
        reciprocal = 1 / precise_sum(frame, length, FLOAT32, 1, exponentiate)
        rewrite(lambda weight, site: weight * reciprocal)
    return dims.product(rows), dims.product(node.output.shape) * 24 // lanes


def _accepts(node: Node, target: Target) -> bool:
    shape = node.output.shape
    is_last = node.attrs["axis"] == len(shape) - 1
    return node.output.dtype == FLOAT32 and is_last and dims.nominal(shape[-1]) >= _SHORTEST_ROW


KERNELS = [KernelSpec(["fsl::softmax"], _emit, _accepts, absorbs=Absorbs.PRODUCERS)]
