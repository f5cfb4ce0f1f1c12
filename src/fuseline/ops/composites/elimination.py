"""Gaussian elimination: linear systems, determinants and Cholesky factors."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.graph import Value
from fuseline.ir.types import FLOAT32, FLOAT64, FLOATS, TensorType
from fuseline.ops.composites.selection import take_along
from fuseline.prims.define import expect
from fuseline.trace import Tensor
from fuseline.trace.composite import register

# What `fsl::eliminate` does with a batch of systems `a @ x = b`, and the matrices that it gives.
PIVOTED = "pivoted"  # Solves with partial pivoting. Gives `x`, and a last column of pivots whose product is det(a).
UPPER = "upper"  # The same, where `a` is upper triangular.
SYMMETRIC = "symmetric"  # Gives the U of a symmetric `a = L @ U`, with anything below its diagonal. There is no `b`.


def _definition(a: Tensor, b: Tensor | None = None, *, method: str) -> Tensor:
    """Gauss-Jordan elimination in float64. A pivot of zero counts as 1, so that the other pivots stay finite."""
    _result_type(*(x.value for x in (a, b) if x is not None), method=method)  # A node from IR text comes unchecked.
    size = a.shape[-1]
    rows = t.iota(size)[:, None]

    def clear_column(step: Tensor, carried: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        (system,) = carried
        if method == PIVOTED:
            candidates = t.where(rows >= step, abs(t.gather(system, [step], -1))[..., None], -1)
            best = t.arg_extreme(candidates, "max", -2, keepdims=True)
            order = t.where(t.equal(rows, step), best, t.where(t.equal(rows, best), step, rows))
            system = take_along(system, t.broadcast_to(order, system.shape), -2)
        column = t.gather(system, [step], -1)[..., None]
        pivot = t.gather(column, [step], -2)
        unit = t.unsqueeze(t.gather(system, [step], -2) / t.where(t.equal(pivot, 0), 1, pivot), -2)
        if method == SYMMETRIC:
            return None, [t.where(rows > step, system - column * unit, system)], [pivot]
        signed = t.where(t.equal(best[..., 0], step), pivot, -pivot) if method == PIVOTED else pivot
        return None, [t.where(t.equal(rows, step), unit, system - column * unit)], [signed]

    system = t.cast(a if b is None else t.concat([a, b], -1), FLOAT64)
    (solved,), (pivots,) = t.loop(size, None, [system], clear_column)
    if method != SYMMETRIC:
        pivots = t.assume_shape(t.swap_axes(pivots, 0, 1), [a.shape[0], size, 1])
        solved = t.concat([t.narrow(solved, -1, size, system.shape[-1] - size), pivots], -1)
    return t.cast(solved, a.dtype)


def _result_type(a: Value, *b: Value, method: str) -> TensorType:
    expect(method in (PIVOTED, UPPER, SYMMETRIC), f"there is no method of elimination '{method}'")
    expect(len(b) <= (method != SYMMETRIC), "eliminate has too many operands")
    expect(a.dtype in (FLOAT32, FLOAT64) and len(a.shape) == 3, "eliminate takes matrices of float32 or float64")
    for x in (a, *b):
        is_alike = x.dtype == a.dtype and x.shape[:-1] == (a.shape[0], a.shape[2])
        expect(is_alike, f"eliminate cannot take {x.type} in a system of {a.type}")
    columns = a.shape[2] if method == SYMMETRIC else sum(x.shape[2] for x in b) + 1
    return TensorType(a.dtype, (*a.shape[:2], columns))


register(_definition, "eliminate", lambda node: [_result_type(*node.inputs, **node.attrs)])


def as_square(x: Tensor) -> Tensor:
    """`x` in float32 or float64."""
    if x.rank < 2 or x.dtype not in FLOATS:
        raise OperandError(f"expected square matrices of floats, but got {x.dtype} of shape {x.shape}")
    return t.assume_shape(t.widen(x), [*x.shape[:-1], x.shape[-2]])


def _eliminate(method: str, a: Tensor, *b: Tensor) -> Tensor:
    size, batch = a.shape[-1], t.broadcast_shapes(*(x.shape[:-2] for x in (a, *b)))
    if t.holds(dims.equal(size, 0)):
        return t.full([*batch, 0, 0 if method == SYMMETRIC else sum(x.shape[-1] for x in b) + 1], 0, a.dtype)
    operands = [t.cast(t.assume_shape(x, [*x.shape[:-2], size, x.shape[-1]]), a.dtype) for x in (a, *b)]
    operands = [t.broadcast_to(x, [*batch, *x.shape[-2:]]) for x in operands]
    y = t.emit("eliminate", *(t.reshape(x, [dims.product(batch), *x.shape[-2:]]) for x in operands), method=method)
    return t.reshape(y, [*batch, *y.shape[1:]])


def eliminate(a: Tensor, b: Tensor, method: str = PIVOTED) -> tuple[Tensor, Tensor]:
    """The solution of `a @ x = b`, and pivots along the last axis whose product is the determinant of `a`."""
    a, columns = as_square(a), b.shape[-1]
    if b.rank > 2 and dims.product(a.shape[:-2]) == 1 != dims.product(b.shape[:-2]):  # One matrix is factored once.
        beside = t.move_axis(b, -2, 0)
        x, pivots = eliminate(
            t.reshape(a, a.shape[-2:]), t.reshape(beside, [b.shape[-2], dims.product(beside.shape[1:])]), method
        )
        x = t.move_axis(t.reshape(x, beside.shape), 0, -2)
        return t.reshape(x, [1] * (a.rank - b.rank) + list(x.shape)), pivots
    y = _eliminate(method, a, b)
    return t.narrow(y, -1, 0, columns), y[..., -1]


def pivots_of(a: Tensor) -> Tensor:
    """In float64, where their product is slower to overflow."""
    return t.cast(_eliminate(PIVOTED, as_square(a))[..., 0], FLOAT64)


def upper_factor(a: Tensor) -> Tensor:
    """The U of a symmetric `a = L @ U`, without pivoting. What is below its diagonal means nothing."""
    return _eliminate(SYMMETRIC, as_square(a))


def determinant(x: Tensor) -> Tensor:
    return t.cast(t.reduce(pivots_of(x), "mul", [-1]), x.dtype)
