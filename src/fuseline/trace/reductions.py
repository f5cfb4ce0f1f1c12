"""Reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import BOOL, FLOAT32, FLOATS, INT64, TensorType
from fuseline.trace.context import current
from fuseline.trace.elementwise import equal, fmod, is_nan, where
from fuseline.trace.folding import is_small
from fuseline.trace.movement import move_axis, positions, squeeze
from fuseline.trace.sizes import bind_size, require
from fuseline.trace.tensor import Tensor, cast, emit


def widen(x: Tensor) -> Tensor:
    """float32 in place of a half-precision type, for a computation of several steps."""
    if x.dtype not in FLOATS or x.dtype.itemsize >= 4:
        return x
    if not x.is_constant or is_small(x.value):
        return cast(x, FLOAT32)
    # A weight's cast is left for the simplifier to fold, so that an export keeps the weight narrow.
    return Tensor(current().insert("fsl::cast", [x.value], [TensorType(FLOAT32, x.shape)], {"dtype": FLOAT32}).output)


def _axes(x: Tensor, axes: Sequence[int] | None) -> tuple[int, ...]:
    found = tuple(range(x.rank)) if axes is None else tuple(sorted(map(x.axis, axes)))
    if len(set(found)) < len(found):
        raise OperandError(f"axes {axes} repeat")
    return found


def reduce(x: Tensor, combine: str, axes: Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """`combine` is "add", "mul", "max" or "min". None is every axis, and no axes is no reduction."""
    axes = _axes(x, axes)
    long = tuple(axis for axis in axes if x.shape[axis] != 1)
    total = emit("reduce", x, combine=combine, axes=long) if long else x
    return total if keepdims else squeeze(total, *axes)


def mean(x: Tensor, axes: Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The mean of integers is exact, and rounds towards zero."""
    count = dims.product(x.shape[axis] for axis in _axes(x, axes))
    if x.dtype in FLOATS:
        return cast(reduce(widen(x), "add", axes, keepdims) / count, x.dtype)
    count = dims.maximum(count, 1)
    if x.dtype.itemsize < 8:
        return cast(reduce(cast(x, INT64), "add", axes, keepdims) / count, x.dtype)
    # No type holds the total, so it is kept as whole * count + rest.
    whole, rest = (reduce(part, "add", axes, keepdims) for part in (x / count, fmod(x, count)))
    whole, rest = whole + rest / count, fmod(rest, count)
    return whole + cast((whole < 0) & (rest > 0), x.dtype) - cast((whole > 0) & (rest < 0), x.dtype)


def arg_extreme(x: Tensor, combine: str, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """The position of the first (or last) "max" or "min". NaN beats every number."""
    size = x.shape[x.axis(axis)]
    require(dims.less(0, size), f"an empty axis has no {combine}imum")
    found = equal(x, reduce(x, combine, [axis], keepdims=True))
    found = found | is_nan(x) if x.dtype in FLOATS else found
    return reduce(
        where(found, positions(x.shape, axis), -1 if last else size), "max" if last else "min", [axis], keepdims
    )


def scan(x: Tensor, combine: str, axis: int) -> Tensor:
    """Running totals, each including its own element."""
    return emit("scan", x, combine=combine, axis=x.axis(axis))


def argsort(x: Tensor, axis: int = -1, descending: bool = False, count: Dim | None = None) -> Tensor:
    """The stable order along `axis`, or its first `count` positions, of which there must be as many. NaN is largest."""
    limit = {} if count is None else {"count": count}
    return move_axis(emit("argsort", move_axis(x, axis, -1), descending=bool(descending), **limit), -1, axis)


def require_all(condition: Tensor, message: str) -> None:
    """Make it an error at run time unless every element of `condition` is true."""
    if condition.array is None or not condition.array.all():
        require(bind_size(reduce(cast(condition, BOOL), "min"), "valid"), message)
