"""Gauss-Jordan elimination with partial pivoting. It suits the small matrices of geometry."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.types import FLOAT64, FLOATS
from fuseline.ops.composites.selection import take_along
from fuseline.trace import Tensor


def as_square(x: Tensor) -> Tensor:
    """`x` in float64."""
    if x.rank < 2 or x.dtype not in FLOATS:
        raise OperandError(f"expected square matrices of floats, but got {x.dtype} of shape {x.shape}")
    return t.assume_shape(t.cast(x, FLOAT64), [*x.shape[:-1], x.shape[-2]])


def eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The solution of `a @ x = b`, and pivots along a new first axis whose product is the determinant of `a`."""
    size, batch = a.shape[-1], t.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if t.holds(dims.equal(size, 0)):
        return t.full([*batch, 0, b.shape[-1]], 0, a.dtype), t.full([0, *batch], 1, a.dtype)
    rows = t.iota(size)[:, None]

    def clear_column(step: Tensor, carried: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        (system,) = carried
        candidates = t.where(rows >= step, abs(t.gather(system, [step], -1))[..., None], -1)
        best = t.arg_extreme(candidates, "max", -2, keepdims=True)
        order = t.where(t.equal(rows, step), best, t.where(t.equal(rows, best), step, rows))
        system = take_along(system, t.broadcast_to(order, system.shape), -2)
        column = t.gather(system, [step], -1)[..., None]
        pivot = t.gather(column, [step], -2)
        unit = t.unsqueeze(t.gather(system, [step], -2) / t.where(t.equal(pivot, 0), 1, pivot), -2)
        signed = t.where(t.equal(best[..., 0], step), pivot, -pivot)[..., 0]
        return None, [t.where(t.equal(rows, step), unit, system - column * unit)], [signed]

    system = t.concat([t.broadcast_to(x, [*batch, *x.shape[-2:]]) for x in (a, t.cast(b, a.dtype))], -1)
    (solved,), (pivots,) = t.loop(size, None, [system], clear_column)
    return t.narrow(solved, -1, size, b.shape[-1]), pivots


def pivots_of(a: Tensor) -> Tensor:
    return eliminate(as_square(a), t.full([a.shape[-1], 0], 0, FLOAT64))[1]


def determinant(x: Tensor) -> Tensor:
    return t.cast(t.reduce(pivots_of(x), "mul", [0]), x.dtype)
