"""Putting contractions into the forms that their kernels take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fuseline import trace as t
from fuseline.cpu.passes.convolution_forms import in_cheapest_form
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import FLOAT32, FLOATS, INT32
from fuseline.passes.backend import Backend
from fuseline.prims import indices
from fuseline.target import Target
from fuseline.trace import Tensor

_FEW_ROWS = 2
_FEW_CHANNELS = 8
_LONG_DOT, _MANY_DOTS, _WIDE_ROW = 32, 32, 128


def legalize(graph: Graph, backend: Backend[Any]) -> None:
    with t.Trace(graph) as trace:
        for step, kinds in _steps(backend.target):
            for node in graph.walk():
                if node.kind in kinds:
                    with trace.at(node, node.origin):
                        result = step(node, *map(Tensor, node.inputs))
                    if result is not None:
                        node.output.replace_uses(result.value)
                        node.erase()


def _again(node: Node, left: Tensor, right: Tensor, **changes: Any) -> Tensor:
    return t.emit(node.kind.removeprefix("fsl::"), left, right, **node.attrs | changes)


def _nothing_to_sum(node: Node, left: Tensor, right: Tensor) -> Tensor | None:
    return t.full(node.output.shape, 0, left.dtype) if 0 in left.shape + right.shape else None


def _widen(node: Node, left: Tensor, right: Tensor) -> Tensor | None:
    if left.dtype.itemsize >= 4:
        return None
    wide = FLOAT32 if left.dtype in FLOATS else INT32
    return t.cast(_again(node, t.cast(left, wide), t.cast(right, wide)), left.dtype)


def _padded_bytes(node: Node, x: Tensor, weight: Tensor, zero: Tensor) -> Tensor | None:
    """With few channels, as in a picture, a padded copy lets each row of taps be packed as one run of memory."""
    before, after, none = node.attrs["before"], node.attrs["after"], (0,) * (x.rank - 2)
    if node.attrs["groups"] > 1 or dims.nominal(x.shape[-1]) > _FEW_CHANNELS or before[-1] == after[-1] == 0:
        return None
    padded = t.pad(x, (0, *before, 0), (0, *after, 0), zero)
    return t.emit("byte_conv", padded, weight, zero, **node.attrs | {"before": none, "after": none})


def _thin_product(node: Node, left: Tensor, right: Tensor) -> Tensor | None:
    """With one column, or a row or two and no packed weights, a tile would spend its time on packing or on zeros."""
    rows = dims.product(left.shape[:-1]) if dims.product(right.shape[:-2]) == 1 else left.shape[-2]
    if right.shape[-1] != 1 and (right.is_constant or dims.interval(rows)[1] > _FEW_ROWS):
        return None
    if left.dtype == FLOAT32 and dims.nominal(left.shape[-1]) >= _LONG_DOT:  # Many dot products at once.
        columns = dims.nominal(right.shape[-1])
        if columns >= (_MANY_DOTS if indices.stride_of(right.value, -2) == 1 else _WIDE_ROW):
            return None
        has_many_rows = dims.for_one_sample(left.shape[-2]) >= _MANY_DOTS
        if right.shape[-1] == 1 and indices.stride_of(left.value, -1) == 1 and has_many_rows:
            row = t.emit("reshape", right, shape=(*right.shape[:-2], 1, right.shape[-2]))
            return t.emit("reshape", _again(node, row, t.swap_axes(left, -1, -2)), shape=node.output.shape)
    return t.reduce(t.unsqueeze(left, -1) * t.unsqueeze(right, -3), "add", [-2])


def _steps(target: Target) -> list[tuple[Callable[..., Tensor | None], tuple[str, ...]]]:
    def choose_form(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
        return in_cheapest_form(node, target)

    return [
        (_nothing_to_sum, ("fsl::matmul", "fsl::conv")),
        (_widen, ("fsl::matmul", "fsl::conv")),
        (choose_form, ("fsl::conv",)),  # Before the products, since one form makes a product.
        (choose_form, ("fsl::conv",)),  # Some forms leave a convolution, which may take another.
        (_padded_bytes, ("fsl::byte_conv",)),
        (_thin_product, ("fsl::matmul",)),
    ]
