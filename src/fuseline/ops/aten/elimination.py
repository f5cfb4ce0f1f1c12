"""Inverses, determinants and linear systems, by Gauss-Jordan elimination. It suits the small matrices of geometry."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.types import FLOAT64
from fuseline.ops.aten import layouts
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.dtypes import require_float
from fuseline.ops.aten.factories import eye_of
from fuseline.ops.composites import arithmetic
from fuseline.ops.composites.selection import take_along
from fuseline.trace import Tensor


def _square(x: Tensor) -> Tensor:
    require_float(x)
    if x.rank < 2:
        raise OperandError(f"expected square matrices, but got shape {x.shape}")
    return t.assume_shape(t.cast(x, FLOAT64), [*x.shape[:-1], x.shape[-2]])


def _eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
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


def _solve(a: Tensor, b: Tensor) -> Tensor:
    solution, pivots = _eliminate(_square(a), b)
    t.require_all(~t.equal(pivots, 0), "a matrix is singular")
    return t.cast(solution, a.dtype)


def _pivots(a: Tensor) -> Tensor:
    return _eliminate(_square(a), t.full([a.shape[-1], 0], 0, FLOAT64))[1]


@aten("linalg_inv", "inverse", layout=layouts.unspecified)
def inverse(x: Tensor) -> Tensor:
    size = _square(x).shape[-1]
    return _solve(x, eye_of(size, size, FLOAT64))


@aten("linalg_solve", layout=layouts.unspecified)
def solve(A: Tensor, B: Tensor, left: bool = True) -> Tensor:
    if not left:
        return t.swap_axes(_solve(t.swap_axes(A, -1, -2), t.swap_axes(B, -1, -2)), -1, -2)
    are_vectors = B.rank == A.rank - 1 and t.decide(dims.product(map(dims.equal, A.shape, B.shape)))
    return _solve(A, B[..., None])[..., 0] if B.rank == 1 or are_vectors else _solve(A, B)


@aten("linalg_det", "det")
def det(x: Tensor) -> Tensor:
    return t.cast(t.reduce(_pivots(x), "mul", [0]), x.dtype)


@aten("linalg_slogdet", "slogdet")
def slogdet(x: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _pivots(x)
    sign, logarithm = t.reduce(arithmetic.sign(pivots), "mul", [0]), t.reduce(t.log(abs(pivots)), "add", [0])
    return t.cast(sign, x.dtype), t.cast(logarithm, x.dtype)


@aten("logdet")
def logdet(x: Tensor) -> Tensor:
    sign, logarithm = slogdet(x)
    return t.log(sign) + logarithm
