"""Inverses, determinants, linear systems and Cholesky factors."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ops.aten import layouts
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.factories import eye_of
from fuseline.ops.composites import arithmetic
from fuseline.ops.composites.elimination import UPPER, as_square, determinant, eliminate, pivots_of, upper_factor
from fuseline.trace import Tensor


def _solve(a: Tensor, b: Tensor) -> Tensor:
    solution, pivots = eliminate(a, b)
    t.require_all(~t.equal(pivots, 0), "a matrix is singular")
    return t.cast(solution, a.dtype)


@aten("linalg_inv", "inverse", layout=layouts.matrices)
def inverse(x: Tensor) -> Tensor:
    size = as_square(x).shape[-1]
    return _solve(x, eye_of(size, size, x.dtype))


@aten("linalg_solve", layout=layouts.matrices)
def solve(A: Tensor, B: Tensor, left: bool = True) -> Tensor:
    if not left:
        return t.swap_axes(_solve(t.swap_axes(A, -1, -2), t.swap_axes(B, -1, -2)), -1, -2)
    are_vectors = B.rank == A.rank - 1 and t.decide(dims.product(map(dims.equal, A.shape, B.shape)))
    return _solve(A, B[..., None])[..., 0] if B.rank == 1 or are_vectors else _solve(A, B)


def _transposed(x: Tensor) -> Tensor:
    return t.swap_axes(x, -1, -2)


def _diagonals(x: Tensor) -> Tensor:
    """For each element of square matrices, how far it is above the diagonal."""
    return t.iota(x.shape[-1]) - t.iota(x.shape[-1])[:, None]


@aten("linalg_solve_triangular", layout=layouts.unspecified)
def solve_triangular(x: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if B.rank < 2:
        raise OperandError(f"the right-hand side must be matrices, but has shape {B.shape}")
    if not left:
        return _transposed(
            solve_triangular(_transposed(x), _transposed(B), upper=not upper, unitriangular=unitriangular)
        )
    if not upper:  # In reverse order, the equations and the unknowns make an upper triangle.
        flipped = t.flip(as_square(x), -1, -2)
        return t.flip(solve_triangular(flipped, t.flip(B, -2), upper=True, unitriangular=unitriangular), -2)
    a = as_square(x)
    a = t.where(_diagonals(a) < 0, 0, t.where(t.equal(_diagonals(a), 0), 1, a) if unitriangular else a)
    return t.cast(eliminate(a, B, UPPER)[0], B.dtype)


@aten("linalg_cholesky", layout=layouts.unspecified)
def cholesky(x: Tensor, *, upper: bool = False) -> Tensor:
    """Only one triangle of `x` is read. Elimination leaves each row of the factor times its diagonal element."""
    a = as_square(x) if upper else _transposed(as_square(x))
    size = a.shape[-1]
    rows = upper_factor(t.where(_diagonals(a) < 0, _transposed(a), a))
    pivots = t.strided_slice(t.reshape(rows, [*a.shape[:-2], size * size]), {a.rank - 2: (0, size + 1, size)})
    t.require_all(pivots > 0, "a matrix is not positive-definite")
    factor = t.cast(t.where(_diagonals(a) < 0, 0, rows / t.sqrt(pivots)[..., None]), x.dtype)
    return factor if upper else _transposed(factor)


@aten("cholesky_solve", layout=layouts.matrices)
def cholesky_solve(x: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    factor = input2 if upper else _transposed(input2)
    return solve_triangular(factor, solve_triangular(_transposed(factor), x, upper=False), upper=True)


@aten("linalg_det", "det")
def det(x: Tensor) -> Tensor:
    return determinant(x)


@aten("linalg_slogdet", "slogdet")
def slogdet(x: Tensor) -> tuple[Tensor, Tensor]:
    pivots = pivots_of(x)
    sign, logarithm = t.reduce(arithmetic.sign(pivots), "mul", [-1]), t.reduce(t.log(abs(pivots)), "add", [-1])
    return t.cast(sign, x.dtype), t.cast(logarithm, x.dtype)


@aten("logdet")
def logdet(x: Tensor) -> Tensor:
    sign, logarithm = slogdet(x)
    return t.log(sign) + logarithm
