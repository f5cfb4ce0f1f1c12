"""Operators that work along axes."""

from __future__ import annotations

from collections.abc import Callable

from fuseline import trace as t
from fuseline.ir.types import FLOAT64, FLOATS
from fuseline.ops.composites import normalization, selection
from fuseline.ops.onnx.define import Ints, ints, onnx, size_of
from fuseline.trace import Tensor

Reduction = Callable[[Tensor, Ints], Tensor]


def _total(x: Tensor, axes: Ints) -> Tensor:
    return t.reduce(x, "add", axes, keepdims=True)


def _define_reduction(name: str, reduction: Reduction, in_floats: bool = False) -> None:
    @onnx(name)
    def reduce(
        x: Tensor,
        given: Tensor | None = None,
        *,
        axes: Ints | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        axes = ints(axes if given is None else given) or (() if noop_with_empty_axes else range(x.rank))
        axes = sorted(set(map(x.axis, axes)))
        result = t.cast(reduction(t.cast(x, FLOAT64) if in_floats and x.dtype not in FLOATS else x, axes), x.dtype)
        return result if keepdims else t.squeeze(result, *axes)


_define_reduction("ReduceSum", _total)
_define_reduction("ReduceMean", lambda x, axes: t.mean(x, axes, keepdims=True))
_define_reduction("ReduceProd", lambda x, axes: t.reduce(x, "mul", axes, keepdims=True))
_define_reduction("ReduceMax", lambda x, axes: t.reduce(x, "max", axes, keepdims=True))
_define_reduction("ReduceMin", lambda x, axes: t.reduce(x, "min", axes, keepdims=True))
_define_reduction("ReduceSumSquare", lambda x, axes: _total(x * x, axes))
_define_reduction("ReduceL1", lambda x, axes: _total(abs(x), axes))
_define_reduction("ReduceL2", lambda x, axes: t.sqrt(_total(x * x, axes)), in_floats=True)
_define_reduction("ReduceLogSum", lambda x, axes: t.log(_total(x, axes)), in_floats=True)
_define_reduction("ReduceLogSumExp", normalization.log_sum_exp, in_floats=True)


@onnx("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return t.arg_extreme(x, "max", axis, bool(keepdims), bool(select_last_index))


@onnx("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return t.arg_extreme(x, "min", axis, bool(keepdims), bool(select_last_index))


def _define_scan(name: str, combine: str, identity: int) -> None:
    @onnx(name)
    def scan(x: Tensor, given_axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = x.axis(t.to_ints(given_axis)[0])
        x = t.flip(x, axis) if reverse else x
        if exclusive:
            shift = [int(other == axis) for other in range(x.rank)]
            x = t.pad(x, shift, [-amount for amount in shift], identity)
        totals = t.scan(x, combine, axis)
        return t.flip(totals, axis) if reverse else totals


_define_scan("CumSum", "add", 0)
_define_scan("CumProd", "mul", 1)


@onnx("TopK")
def top_k(
    x: Tensor, count: Tensor | None = None, *, k: int = 0, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    return selection.topk(x, k if count is None else size_of(count), axis, bool(largest))


@onnx("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    return tuple(selection.unique(x, axis, bool(sorted)))
