"""Putting contractions into the forms that their kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fuseline import trace as t
from fuseline.cpu.passes.convolution_forms import in_cheapest_form
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import FLOAT32, FLOATS, INT8, INT16, INT32, UINT8
from fuseline.passes.backend import Backend
from fuseline.prims.movement import VIEWS
from fuseline.target import Target
from fuseline.trace import Tensor

_FEW_ROWS = 2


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


def _magnitude(x: Tensor) -> float:
    """A limit on the absolute value of an integer tensor's elements."""
    node = x.value.node
    if x.array is not None:
        return max(-int(x.array.min()), int(x.array.max()))
    if node is None or x.dtype not in (INT32, INT16):
        return 1 << (8 * x.dtype.itemsize)
    operands = [Tensor(value) for value in node.inputs]
    if node.kind == "fsl::sub" and not any(y.value.node and y.value.node.kind == node.kind for y in operands):
        return sum(map(_magnitude, operands))
    if node.kind in VIEWS or (node.kind == "fsl::cast" and operands[0].dtype in (INT8, UINT8)):
        return _magnitude(operands[0])
    return math.inf


def _quantized_product(node: Node, left: Tensor, right: Tensor) -> Tensor | None:
    """Bytes less their zero points fit int16, of which one instruction multiplies and adds two pairs in each lane."""
    if left.dtype != INT32 or right.array is None or right.shape[-1] == 1:
        return None
    if max(_magnitude(left), _magnitude(right)) >= 2**15:
        return None
    odd = right.shape[-2] % 2
    left = t.pad(t.cast(left, INT16), [0] * left.rank, [*[0] * (left.rank - 1), odd])
    right = t.pad(t.cast(right, INT16), [0] * right.rank, [*[0] * (right.rank - 2), odd, 0])
    return _again(node, left, right, dtype=INT32)


def _thin_product(node: Node, left: Tensor, right: Tensor) -> Tensor | None:
    """With one column, or a row or two and no packed weights, a tile would spend its time on packing or on zeros."""
    rows = dims.product(left.shape[:-1]) if dims.product(right.shape[:-2]) == 1 else left.shape[-2]
    if right.shape[-1] != 1 and (right.array is not None or dims.interval(rows)[1] > _FEW_ROWS):
        return None
    return t.reduce(t.unsqueeze(left, -1) * t.unsqueeze(right, -3), "add", [-2])


def _steps(target: Target) -> list[tuple[Callable[[Node, Tensor, Tensor], Tensor | None], tuple[str, ...]]]:
    def choose_form(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
        return in_cheapest_form(node, target)

    return [
        (_nothing_to_sum, ("fsl::matmul", "fsl::conv")),
        (_widen, ("fsl::matmul", "fsl::conv")),
        (choose_form, ("fsl::conv",)),  # Before the products, since one form makes a product.
        (choose_form, ("fsl::conv",)),  # Some forms leave a convolution, which may take another.
        (_quantized_product, ("fsl::matmul",)),
        (_thin_product, ("fsl::matmul",)),
    ]
