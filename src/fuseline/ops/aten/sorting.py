"""Sorting, order statistics, searching and distinct values."""

from __future__ import annotations

import math

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOATS, INT32, INT64
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Compared, Floating, Ignored, Scalar, with_an_axis
from fuseline.ops.aten.arithmetic import lerp
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.dtypes import convert
from fuseline.ops.composites import selection
from fuseline.prims.define import replace_axes
from fuseline.trace import Tensor

Pair = tuple[Tensor, Tensor]


@aten("sort", layout=layouts.like_first)
def sort(x: Tensor, dim: int = -1, descending: bool = False) -> Pair:
    values, order = selection.sort(with_an_axis(x), dim, descending)
    return t.reshape(values, x.shape), t.reshape(order, x.shape)


@aten("sort", layout=layouts.like_first)
def stable_sort(x: Tensor, stable: bool | None, dim: int = -1, descending: bool = False) -> Pair:
    return sort(x, dim, descending)


@aten("argsort", layout=layouts.like_first)
def argsort(x: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    return sort(x, dim, descending)[1]


@aten("argsort", layout=layouts.like_first)
def stable_argsort(x: Tensor, stable: bool, dim: int = -1, descending: bool = False) -> Tensor:
    return sort(x, dim, descending)[1]


@aten("msort", layout=layouts.like_first)
def msort(x: Tensor) -> Tensor:
    return sort(x, 0)[0]


@aten("topk")
def topk(x: Tensor, k: Dim, dim: int = -1, largest: bool = True, sorted: Ignored = True) -> Pair:
    values, order = selection.topk(with_an_axis(x), k, dim, largest)
    return (values, order) if x.rank else (t.reshape(values, ()), t.reshape(order, ()))


def _ranked(x: Tensor, place: Tensor, dim: int, keepdim: bool) -> Pair:
    """The element that would be at `place` if the axis were sorted, and where it is."""
    row = with_an_axis(x)
    t.require(dims.less(0, row.shape[row.axis(dim)]), "an empty axis has no element to pick")
    place = t.broadcast_to(place, replace_axes(row.shape, {row.axis(dim): 1}))
    index = t.move_axis(selection.position_of_rank(t.move_axis(row, dim, -1), t.move_axis(place, dim, -1)), -1, dim)
    value = selection.take_along(row, index, dim)
    return (value, index) if keepdim and x.rank else (t.squeeze(value, dim), t.squeeze(index, dim))


@aten("kthvalue")
def kthvalue(x: Tensor, k: Dim, dim: int = -1, keepdim: bool = False) -> Pair:
    t.require(dims.less(0, k), "k counts from 1, but is {}", k)
    size = with_an_axis(x).shape[with_an_axis(x).axis(dim)]
    t.require(dims.at_most(k, size), "k is {}, but the axis has only {} elements", k, size)
    return _ranked(x, t.from_dims(k - 1), dim, keepdim)


def _numbers(x: Tensor, dim: int) -> Tensor:
    """How many elements along `dim` are not NaN."""
    return t.reduce(t.cast(~t.is_nan(with_an_axis(x)), INT64), "add", [dim], keepdims=True)


def _declare_median(name: str) -> None:
    @aten(name)
    def overall(x: Tensor) -> Tensor:
        if x.dtype in FLOATS and t.holds(dims.equal(x.size, 0)):
            return t.constant(math.nan, x.dtype)
        return along(t.reshape(x, [x.size]), 0)[0]

    @aten(name)
    def along(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
        numbers = _numbers(x, dim)
        middle = t.maximum(numbers - 1, 0) / 2
        place = middle if name == "nanmedian" else t.where(numbers < with_an_axis(x).shape[dim], numbers, middle)
        return _ranked(x, place, dim, keepdim)


_declare_median("median")
_declare_median("nanmedian")


def _declare_quantile(name: str) -> None:
    @aten(name, layout=layouts.quantiles)
    def quantile(
        x: Floating, q: Tensor | Scalar, dim: int | None = None, keepdim: bool = False, interpolation: str = "linear"
    ) -> Tensor:
        rows = t.reshape(x, [x.size]) if dim is None else t.move_axis(with_an_axis(x), dim, -1)
        q, numbers, size = convert(q, x.dtype), _numbers(rows, -1), rows.shape[-1]
        t.require_all((q >= 0) & (q <= 1), "a quantile must be between 0 and 1")
        place = with_an_axis(q) * t.cast(t.maximum(numbers - 1, 0), x.dtype)
        place = place if name == "nanquantile" else t.where(numbers < size, size - 1, place)
        rounding = {"lower": t.floor, "higher": t.ceil, "nearest": t.round_even}.get(interpolation)
        if rounding is None and interpolation not in ("linear", "midpoint"):
            raise OperandError(f"'{interpolation}' is not a way to interpolate a quantile")
        place, ordered = rounding(place) if rounding else place, selection.sort(rows)[0]
        low, high = (selection.take_along(ordered, t.cast(end(place), INT64), -1) for end in (t.floor, t.ceil))
        weight = t.constant(0.5, x.dtype) if interpolation == "midpoint" else place - t.floor(place)
        y = t.move_axis(low if rounding else lerp(low, high, weight), -1, 0)
        kept = [1 if dim is None or axis == x.axis(dim) else size for axis, size in enumerate(x.shape)]
        return t.reshape(y, [*q.shape, *(kept if keepdim else y.shape[1:])])


_declare_quantile("quantile")
_declare_quantile("nanquantile")


@aten("searchsorted")
def searchsorted(
    sorted_sequence: Compared,
    self: Compared,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    table = sorted_sequence if sorter is None else selection.take_along(sorted_sequence, sorter, -1)
    return t.cast(selection.search_sorted(table, self, right or side == "right"), INT32 if out_int32 else INT64)


@aten("bucketize")
def bucketize(x: Compared, boundaries: Compared, out_int32: bool = False, right: bool = False) -> Tensor:
    return searchsorted(boundaries, x, out_int32, right)


@aten("isin")
def isin(elements: Compared, test_elements: Compared, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = t.reduce(t.equal(elements[..., None], t.reshape(test_elements, [test_elements.size])), "max", [-1])
    return ~found if invert else found


def _distinct(x: Tensor, dim: int | None, consecutive: bool, inverse: bool, counts: bool) -> tuple[Tensor, ...]:
    found, nothing = selection.unique(x, dim, consecutive=consecutive), t.full([0], 0, INT64)
    if dim is not None:
        return found.values, found.inverse, found.counts
    return found.values, t.reshape(found.inverse, x.shape) if inverse else nothing, found.counts if counts else nothing


@aten("_unique2")
def unique(
    x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, ...]:
    return _distinct(x, None, False, return_inverse, return_counts)


@aten("_unique")
def unique_without_counts(x: Tensor, sorted: bool = True, return_inverse: bool = False) -> tuple[Tensor, ...]:
    return _distinct(x, None, False, return_inverse, False)[:2]


@aten("unique_dim", layout=layouts.unspecified)
def unique_dim(
    x: Tensor, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, ...]:
    return _distinct(x, dim, False, return_inverse, return_counts)


@aten("unique_consecutive", layout=layouts.unspecified)
def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, ...]:
    return _distinct(x, dim if x.rank else None, True, return_inverse, return_counts)


@aten("mode")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    """The least of the commonest values, and its last position."""
    ordered = selection.sort(t.move_axis(with_an_axis(x), dim, -1))[0]
    counts = selection.search_sorted(ordered, ordered, right=True) - selection.search_sorted(ordered, ordered)
    ends = t.arg_extreme(counts, "max", -1, keepdims=True) + t.reduce(counts, "max", [-1], keepdims=True) - 1
    return _ranked(x, t.move_axis(ends, -1, dim), dim, keepdim)
