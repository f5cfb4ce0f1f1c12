"""Reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import BOOL, FLOATS, INT64, UINT8, DType
from fuseline.ops.aten.arguments import Floating, Ints, Sizes, axis_of, with_an_axis
from fuseline.ops.aten.arithmetic import power
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.dtypes import require_float, widened
from fuseline.ops.aten.views import diagonal
from fuseline.ops.composites import arithmetic
from fuseline.ops.composites.normalization import log_sum_exp, moments
from fuseline.trace import Tensor, views
from fuseline.trace.views import TorchTensor


def axes_of(x: Tensor, dim: Sequence[int] | None) -> list[int]:
    """None, or no axis, means every axis."""
    axes = [axis_of(x, axis) for axis in dim or range(x.rank)]
    return axes if x.rank else []


def _count(x: Tensor, axes: Sequence[int]) -> Dim:
    return dims.product(x.shape[axis] for axis in axes)


def _accumulated(x: Tensor, dtype: DType | None) -> Tensor:
    """Integers and bools are summed as int64 unless a dtype is asked for."""
    return t.cast(x, dtype or (x.dtype if x.dtype in FLOATS else INT64))


def _total(x: Tensor, combine: str, dim: Ints | None, keepdim: bool, dtype: DType | None) -> Tensor:
    x = _accumulated(x, dtype)
    combine = {"add": "max", "mul": "min"}[combine] if x.dtype == BOOL else combine
    return t.cast(t.reduce(t.widen(x), combine, axes_of(x, dim), keepdim), x.dtype)


@aten("sum", linear=True)
def sum_all(x: Tensor, dtype: DType | None = None) -> Tensor:
    return _total(x, "add", None, False, dtype)


@aten("sum", linear=True)
def sum_(x: Tensor, dim: Ints | None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return _total(x, "add", dim, keepdim, dtype)


@aten("nansum")
def nansum(x: Tensor, dim: Ints | None = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return _total(t.where(t.is_nan(x), 0, x), "add", dim, keepdim, dtype)


@aten("prod")
def prod_all(x: Tensor, dtype: DType | None = None) -> Tensor:
    return _total(x, "mul", None, False, dtype)


@aten("prod")
def prod(x: Tensor, dim: int, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    return _total(x, "mul", [dim], keepdim, dtype)


@aten("sum_to_size", "_grad_sum_to_size", view=True)
def sum_to_size(x: Tensor, size: Sizes | None) -> Tensor:
    if size is None or (size and tuple(size) == x.shape):
        return x
    x = Tensor(x.value)
    padded = [*[1] * (x.rank - len(size)), *size]
    axes = [axis for axis, extent in enumerate(padded) if t.decide(dims.equal(extent, 1))]
    return t.reshape(t.assume_shape(t.reduce(_accumulated(x, None), "add", axes, keepdims=True), padded), size)


@aten("mean", linear=True)
def mean_all(x: Tensor, dtype: DType | None = None) -> Tensor:
    return mean(x, None, False, dtype)


@aten("mean", linear=True)
def mean(x: Tensor, dim: Ints | None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    dtype = dtype or x.dtype
    wide = t.cast(x, widened(dtype))
    require_float(wide)
    return t.cast(t.mean(wide, axes_of(x, dim), keepdim), dtype)


@aten("nanmean")
def nanmean(x: Tensor, dim: Ints | None = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    total = nansum(x, dim, keepdim, widened(dtype or x.dtype))
    return t.cast(total / t.cast(sum_(~t.is_nan(x), dim, keepdim), total.dtype), dtype or x.dtype)


@aten("count_nonzero")
def count_nonzero(x: Tensor, dim: Ints | None = None) -> Tensor:
    return sum_(t.cast(x, BOOL), dim)


def _declare_truth(name: str, combine: str) -> None:
    @aten(name)
    def operator(x: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
        found = t.reduce(t.cast(x, BOOL), combine, [] if dim == [] else axes_of(x, dim), keepdim)
        return t.cast(found, UINT8) if x.dtype == UINT8 else found


_declare_truth("all", "min")
_declare_truth("any", "max")


def _extreme(x: Tensor, combine: str, dim: Ints | None, keepdim: bool) -> Tensor:
    axes = axes_of(x, dim)
    t.require(dims.less(0, _count(x, axes)), f"an empty axis has no {combine}imum")
    return t.reduce(x, combine, axes, keepdim)


def _declare_extremes(combine: str) -> None:
    @aten(f"a{combine}")
    def values(x: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
        return _extreme(x, combine, dim, keepdim)

    @aten(f"arg{combine}")
    def positions(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if dim is None or not x.rank:
            return t.reshape(t.arg_extreme(t.reshape(x, [x.size]), combine, dim or 0), [1] * (x.rank * keepdim))
        return t.arg_extreme(x, combine, dim, keepdim)

    @aten(combine)
    def overall(x: Tensor) -> Tensor:
        return _extreme(x, combine, None, False)

    @aten(combine)
    def along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        return _extreme(x, combine, [dim], keepdim), positions(x, dim, keepdim)

    @aten(f"cum{combine}")
    def running(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        row = with_an_axis(x)
        best = t.scan(row, combine, dim)
        places = t.where(t.equal(row, best) | t.is_nan(row), t.positions(row.shape, dim), 0)
        return t.reshape(best, x.shape), t.reshape(t.scan(places, "max", dim), x.shape)


_declare_extremes("max")
_declare_extremes("min")


@aten("aminmax")
def aminmax(x: Tensor, dim: Ints | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _extreme(x, "min", dim, keepdim), _extreme(x, "max", dim, keepdim)


def _declare_spread(name: str) -> None:
    def spread(x: Tensor, dim: Ints | None, correction: float, keepdim: bool) -> Tensor | tuple[Tensor, Tensor]:
        axes = axes_of(x, dim)
        centre, variance = (each if keepdim else t.squeeze(each, *axes) for each in moments(x, axes))
        count = t.as_tensor(_count(x, axes), variance.dtype)
        variance = variance * (count / t.maximum(count - correction, 0))
        result = t.cast(t.sqrt(variance) if name.startswith("std") else variance, x.dtype)
        return (result, t.cast(centre, x.dtype)) if name.endswith("mean") else result

    @aten(name)
    def corrected(
        x: Floating, dim: Ints | None = None, correction: float | None = None, keepdim: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        return spread(x, dim, 1 if correction is None else correction, keepdim)

    @aten(name)
    def along(
        x: Floating, dim: Ints | None, unbiased: bool = True, keepdim: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        return spread(x, dim, int(unbiased), keepdim)

    @aten(name)
    def overall(x: Floating, unbiased: bool) -> Tensor | tuple[Tensor, Tensor]:
        return spread(x, None, int(unbiased), False)


for _name in ("var", "std", "var_mean", "std_mean"):
    _declare_spread(_name)


@aten("logsumexp", "special_logsumexp")
def logsumexp(x: Floating, dim: Ints, keepdim: bool = False) -> Tensor:
    axes = axes_of(x, dim)
    total = log_sum_exp(x, axes)
    return total if keepdim else t.squeeze(total, *axes)


def norm_over(x: Tensor, order: float, axes: Sequence[int], keepdim: bool = False) -> Tensor:
    """The vector norm of a float32 or float64 tensor."""
    if order == 0:
        return t.reduce(t.cast(t.cast(x, BOOL), x.dtype), "add", axes, keepdim)
    if math.isinf(order):
        return t.maximum(t.reduce(abs(x), "max" if order > 0 else "min", axes, keepdim), 0)
    total = t.reduce(power(x if order == 2 else abs(x), t.constant(order, x.dtype)), "add", axes, keepdim)
    return power(total, t.constant(1 / order, x.dtype))


@aten("linalg_vector_norm")
def vector_norm(
    x: TorchTensor, ord: float = 2, dim: Ints | None = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    size = arithmetic.hypot(*views.parts(x)) if x.is_complex else x
    size = t.cast(size, views.PART_OF.get(dtype, dtype) if dtype else size.dtype)
    require_float(size)
    return t.cast(norm_over(t.widen(size), ord, axes_of(x, dim), keepdim), size.dtype)


@aten("norm")
def norm_all(x: TorchTensor, p: float | None = 2, dtype: DType | None = None) -> Tensor:
    return norm(x, p, None, False, dtype)


@aten("norm")
def norm(
    x: TorchTensor, p: float | None = 2, dim: Ints | None = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    return vector_norm(x, 2 if p is None else p, dim, keepdim, dtype)


@aten("frobenius_norm")
def frobenius_norm(x: TorchTensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    return vector_norm(x, 2, dim, keepdim)


@aten("linalg_matrix_norm")
def matrix_norm(
    x: TorchTensor, ord: float | str = "fro", dim: Ints | None = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    axes = axes_of(x, dim or [-2, -1])
    if ord == "fro":
        return vector_norm(x, 2, axes, keepdim, dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise UnsupportedError(f"the matrix norm of order {ord} needs singular values, which are not supported")
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    result = t.reduce(vector_norm(x, 1, [summed], True, dtype), "max" if ord > 0 else "min", [compared], keepdims=True)
    return t.maximum(result if keepdim else t.squeeze(result, *axes), 0)


@aten("linalg_norm")
def linalg_norm(
    x: TorchTensor,
    ord: float | str | None = None,
    dim: Ints | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    if isinstance(ord, str) or (ord is not None and len(axes_of(x, dim)) == 2):
        return matrix_norm(x, ord, dim, keepdim, dtype)
    return vector_norm(x, 2 if ord is None else ord, dim, keepdim, dtype)


@aten("dist")
def dist(x: Floating, other: Floating, p: float = 2) -> Tensor:
    gap = x - other
    return norm_over(gap, p, range(gap.rank))


@aten("renorm", "renorm_")
def renorm(x: Floating, p: float, dim: int, maxnorm: float) -> Tensor:
    norms = norm_over(x, p, [axis for axis in range(x.rank) if axis != x.axis(dim)], keepdim=True)
    return x * t.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


def _running(x: Tensor, combine: str, dim: int, dtype: DType | None) -> Tensor:
    x = _accumulated(x, dtype)
    return t.cast(t.reshape(t.scan(with_an_axis(t.widen(x)), combine, dim), x.shape), x.dtype)


@aten("cumsum", "cumsum_", linear=True)
def cumsum(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _running(x, "add", dim, dtype)


@aten("cumprod", "cumprod_")
def cumprod(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _running(x, "mul", dim, dtype)


@aten("logcumsumexp")
def logcumsumexp(x: Floating, dim: int) -> Tensor:
    """A loop, since no single shift keeps both the early and the late sums in range."""
    rows = t.move_axis(with_an_axis(x), dim, 0)

    def step(place: Tensor, carried: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        total = arithmetic.log_add_exp(carried[0], t.gather(rows, [place]))
        return None, [total], [total]

    _, (totals,) = t.loop(rows.shape[0], None, [t.full(rows.shape[1:], -math.inf, x.dtype)], step)
    return t.reshape(t.move_axis(totals, 0, dim), x.shape)


@aten("trace", linear=True)
def trace(x: Tensor) -> Tensor:
    if x.rank != 2:
        raise OperandError(f"trace takes a matrix, not a tensor of rank {x.rank}")
    return sum_all(diagonal(views.as_torch(x)))
