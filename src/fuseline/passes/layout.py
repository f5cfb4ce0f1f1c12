"""Layout choice: tensors stay channels-last from one convolution to the next.

Lowering puts a transpose on each side of a convolution. The one after it is pushed down through every operator that
does not care for the order of axes, until it meets the one before the next convolution and the two cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuseline import trace as t
from fuseline.cpu.kernels import POINTWISE
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node, Value
from fuseline.prims.define import Axes
from fuseline.trace import Tensor

_PER_AXIS = {"fsl::pad": ("before", "after"), "fsl::slice": ("starts", "steps", "shape")}
_SINKS_THROUGH = POINTWISE | {*_PER_AXIS, "fsl::concat", "fsl::reduce", "fsl::window", "fsl::scan", "fsl::gather"}
_SINKS_THROUGH |= {"fsl::reshape"}


def choose_layouts(graph: Graph) -> None:
    sinking: set[Value] = set()  # Results of the transposes that are being pushed down.
    with t.Trace(graph) as trace:
        for node in graph.walk():
            if node.kind == "fsl::transpose" and node.inputs[0].node and node.inputs[0].node.kind == "fsl::conv":
                sinking.add(node.output)
            elif node.kind in _SINKS_THROUGH and (leader := _leader(node, sinking)) is not None:
                with trace.at(node, node.origin):
                    result = _sink(node, leader.attrs["axes"])
                node.output.replace_uses(result.value)
                node.erase()
                if result.value.node is not None and result.value.node.kind == "fsl::transpose":
                    sinking.add(result.value)


def _leader(node: Node, sinking: set[Value]) -> Node | None:
    """The transpose whose order of axes `node` should work in."""
    if node.kind == "fsl::gather" and [len(value.shape) for value in node.inputs[1:]] != [1]:
        return None
    if node.kind == "fsl::reshape" and not _only_drops_last_axes(node):
        return None
    for value in node.inputs[: None if node.kind in POINTWISE or node.kind == "fsl::concat" else 1]:
        if value in sinking and (node.kind not in POINTWISE or _has_size_of(value, node.output)):
            return value.node
    return None


def _only_drops_last_axes(reshape: Node) -> bool:
    """As a pooling does with its window, once that is reduced."""
    before, after = reshape.inputs[0].shape, reshape.output.shape
    return before == after + (1,) * (len(before) - len(after))


def _has_size_of(operand: Value, result: Value) -> bool:
    return len(operand.shape) == len(result.shape) and dims.product(operand.shape) == dims.product(result.shape)


def _stored(value: Value, axes: Axes) -> Tensor:
    """The tensor that gives `value` when it is transposed by `axes`."""
    if value.node is not None and value.node.kind == "fsl::transpose" and value.node.attrs["axes"] == axes:
        return Tensor(value.node.inputs[0])
    if not value.shape:
        return Tensor(value)
    aligned = t.reshape(Tensor(value), (1,) * (len(axes) - len(value.shape)) + value.shape)
    return t.transpose(aligned, _in_stored_order(range(len(axes)), axes))


def _in_stored_order(items: Sequence[Any], axes: Axes) -> tuple[Any, ...]:
    return tuple(items[axes.index(axis)] for axis in range(len(axes)))


def _sink(node: Node, axes: Axes) -> Tensor:
    if node.kind == "fsl::reshape":
        kept = axes[: len(node.output.shape)]
        stored = t.reshape(
            _stored(node.inputs[0], axes), [node.output.shape[kept.index(axis)] for axis in sorted(kept)]
        )
        return t.transpose(stored, [sorted(kept).index(axis) for axis in kept])
    attrs = dict(node.attrs)
    attrs.update((name, _in_stored_order(attrs[name], axes)) for name in _PER_AXIS.get(node.kind, ()))
    if "axis" in attrs:
        attrs["axis"] = axes[attrs["axis"]]
    if "axes" in attrs:
        moved = tuple(axes[axis] for axis in attrs["axes"])
        attrs["axes"] = tuple(sorted(moved)) if node.kind == "fsl::reduce" else moved
    if node.kind == "fsl::gather":
        operands = [_stored(node.inputs[0], axes), Tensor(node.inputs[1])]
    else:
        operands = [_stored(value, axes) for value in node.inputs]
    if node.kind == "fsl::gelu":
        result = Tensor(t.current().insert(node.kind, [operands[0].value], [operands[0].value.type], attrs).output)
    else:
        result = t.emit(node.kind.removeprefix("fsl::"), *operands, **attrs)
    return t.transpose(result, (*axes, *range(len(axes), result.rank)))
