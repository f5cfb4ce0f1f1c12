"""Layout choice: tensors stay channels-last from one convolution to the next.

Lowering puts a transpose on each side of a convolution. The one after it is pushed down through every operator that
does not care for the order of axes, until it meets the one before the next convolution and the two cancel. So is a
model's own transpose to channels-first, as from tokens to an image, if it is on the way to a convolution.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node, Value
from fuseline.passes.groups import CONVOLUTIONS, POINTWISE
from fuseline.prims.define import Axes
from fuseline.trace import Tensor

_PER_AXIS = {"fsl::pad": ("before", "after"), "fsl::slice": ("starts", "steps", "shape")}
_SINKS_THROUGH = POINTWISE | {*_PER_AXIS, "fsl::concat", "fsl::reduce", "fsl::window", "fsl::scan", "fsl::gather"}
_SINKS_THROUGH |= {"fsl::reshape"}


def choose_layouts(graph: Graph) -> None:
    sinking: set[Value] = set()  # Results of the transposes that are being pushed down.
    feeding_conv = _feeding_convolutions(graph)
    with t.Trace(graph) as trace:
        for node in graph.walk():
            if node.kind == "fsl::transpose":
                if _is_convolved(node.inputs[0]) or (node in feeding_conv and _is_to_channels_first(node)):
                    sinking.add(node.output)
                continue
            with trace.at(node, node.origin):
                if node in feeding_conv and _regroups_pixels(node, sinking):
                    result = _regroup_pixels(node)
                elif node.kind in _SINKS_THROUGH and (transpose := _transpose_to_sink(node, sinking)) is not None:
                    result = _sink(node, transpose.attrs["axes"])
                else:
                    continue
            node.output.replace_uses(result.value)
            node.erase()
            if result.value.node is not None and result.value.node.kind == "fsl::transpose":
                sinking.add(result.value)


def _is_convolved(value: Value) -> bool:
    """Whether it is a convolution's result. One of bytes has its sums corrected and scaled before its transpose."""
    node, kinds = value.node, CONVOLUTIONS
    while node is not None and node.kind in ("fsl::mul", "fsl::cast", "fsl::sub"):
        node, kinds = node.inputs[0].node, ("fsl::byte_conv",)
    return node is not None and node.kind in kinds


def _feeding_convolutions(graph: Graph) -> set[Node]:
    """The nodes from which a transpose might be pushed down as far as the one before a convolution."""
    entries = [node.inputs[0].node for node in graph.walk() if node.kind in CONVOLUTIONS]
    pending = [node.inputs[0].node for node in entries if node is not None and node.kind == "fsl::transpose"]
    found: set[Node] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [value.node for value in node.inputs if node.kind in _SINKS_THROUGH]
    return found


def _is_to_channels_first(transpose: Node) -> bool:
    last = len(transpose.output.shape) - 1
    return bool(transpose.attrs["axes"] == (0, last, *range(1, last)))


def _regroups_pixels(node: Node, sinking: set[Value]) -> bool:
    """Whether `node` reshapes only the axes after the channels of a tensor that is stored channels-last."""
    if node.kind != "fsl::reshape" or (x := node.inputs[0]) not in sinking or x.node is None:
        return False
    return _is_to_channels_first(x.node) and len(node.output.shape) > 2 and node.output.shape[:2] == x.shape[:2]


def _regroup_pixels(reshape: Node) -> Tensor:
    (batch, channels, *pixels), transpose = reshape.output.shape, reshape.inputs[0].node
    assert transpose is not None
    return t.move_axis(t.emit("reshape", Tensor(transpose.inputs[0]), shape=(batch, *pixels, channels)), -1, 1)


def _transpose_to_sink(node: Node, sinking: set[Value]) -> Node | None:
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
    """Whether `reshape` only drops trailing axes of size 1, as after a pooling has reduced its window."""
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
