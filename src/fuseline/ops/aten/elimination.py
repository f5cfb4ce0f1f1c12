"""Inverses, determinants and linear systems."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.types import FLOAT64
from fuseline.ops.aten import layouts
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.factories import eye_of
from fuseline.ops.composites import arithmetic
from fuseline.ops.composites.elimination import as_square, determinant, eliminate, pivots_of
from fuseline.trace import Tensor


def _solve(a: Tensor, b: Tensor) -> Tensor:
    solution, pivots = eliminate(as_square(a), b)
    t.require_all(~t.equal(pivots, 0), "a matrix is singular")
    return t.cast(solution, a.dtype)


@aten("linalg_inv", "inverse", layout=layouts.matrices)
def inverse(x: Tensor) -> Tensor:
    size = as_square(x).shape[-1]
    return _solve(x, eye_of(size, size, FLOAT64))


@aten("linalg_solve", layout=layouts.matrices)
def solve(A: Tensor, B: Tensor, left: bool = True) -> Tensor:
    if not left:
        return t.swap_axes(_solve(t.swap_axes(A, -1, -2), t.swap_axes(B, -1, -2)), -1, -2)
    are_vectors = B.rank == A.rank - 1 and t.decide(dims.product(map(dims.equal, A.shape, B.shape)))
    return _solve(A, B[..., None])[..., 0] if B.rank == 1 or are_vectors else _solve(A, B)


@aten("linalg_det", "det")
def det(x: Tensor) -> Tensor:
    return determinant(x)


@aten("linalg_slogdet", "slogdet")
def slogdet(x: Tensor) -> tuple[Tensor, Tensor]:
    pivots = pivots_of(x)
    sign, logarithm = t.reduce(arithmetic.sign(pivots), "mul", [0]), t.reduce(t.log(abs(pivots)), "add", [0])
    return t.cast(sign, x.dtype), t.cast(logarithm, x.dtype)


@aten("logdet")
def logdet(x: Tensor) -> Tensor:
    sign, logarithm = slogdet(x)
    return t.log(sign) + logarithm
