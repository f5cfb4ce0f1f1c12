"""Transposes, reshapes and broadcasts: merged, cancelled, and broadcasts moved after the work that they repeat."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ir.dims import Shape
from fuseline.ir.graph import Node
from fuseline.passes.rules import fsl, operands, producer, rebuild, rule
from fuseline.prims.define import Axes
from fuseline.prims.elementwise import ELEMENTWISE
from fuseline.trace import Tensor
from fuseline.trace.tensor import emit


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """A reshape that is known to be valid, and so needs no guard."""
    return x if x.shape == shape else emit("reshape", x, shape=shape)


def with_rank(x: Tensor, rank: int) -> Tensor:
    return reshaped(x, (1,) * (rank - x.rank) + x.shape)


def _long_sizes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


@rule("fsl::reshape", "fsl::broadcast")
def drop_view_of_same_shape(node: Node) -> Tensor | None:
    (x,) = operands(node)
    return x if x.shape == node.output.shape else None


@rule(lambda x, inner, outer: fsl.transpose(fsl.transpose(x, axes=inner), axes=outer))
def merge_transposes(x: Tensor, inner: Axes, outer: Axes) -> Tensor:
    return t.transpose(x, [inner[axis] for axis in outer])


@rule(lambda x, axes: fsl.transpose(x, axes=axes))
def transpose_of_unit_axes(x: Tensor, axes: Axes, node: Node) -> Tensor | None:
    moved = [axis for axis in axes if x.shape[axis] != 1]
    return reshaped(x, node.output.shape) if moved == sorted(moved) else None


@rule(lambda x, shape: fsl.reshape(fsl.reshape(x), shape=shape))
def merge_reshapes(x: Tensor, shape: Shape) -> Tensor:
    return reshaped(x, shape)


@rule(lambda x, flat, axes, shape: fsl.reshape(fsl.transpose(fsl.reshape(x, shape=flat), axes=axes), shape=shape))
def transpose_without_regrouping(x: Tensor, flat: Shape, axes: Axes, shape: Shape) -> Tensor | None:
    """The first reshape is needless if it regroups only the leading axes, which the transpose leaves in place."""
    kept = next((place for place, axis in enumerate(axes) if place != axis), len(axes))
    leading = x.rank - (len(axes) - kept)
    if leading < 0 or x.shape[leading:] != flat[kept:]:
        return None
    return reshaped(t.transpose(x, [*range(leading), *(axis - kept + leading for axis in axes[kept:])]), shape)


@rule(lambda x: fsl.broadcast(fsl.broadcast(x)))
def merge_broadcasts(x: Tensor) -> Tensor:
    return x


@rule(lambda x, shape: fsl.broadcast(x, shape=shape))
def broadcast_that_repeats_nothing(x: Tensor, shape: Shape) -> Tensor | None:
    return reshaped(x, shape) if _long_sizes(x.shape) == _long_sizes(shape) else None


@rule(lambda x, axes: fsl.transpose(fsl.broadcast(x), axes=axes))
def transpose_before_broadcast(x: Tensor, axes: Axes) -> Tensor:
    return t.transpose(with_rank(x, len(axes)), axes)


@rule(lambda x, spread, shape: fsl.reshape(fsl.broadcast(x, shape=spread), shape=shape))
def reshape_before_broadcast(x: Tensor, spread: Shape, shape: Shape) -> Tensor | None:
    if x.size == 1:
        return reshaped(x, ())
    if _long_sizes(spread) != _long_sizes(shape):
        return None
    sizes = (size for size, whole in zip(with_rank(x, len(spread)).shape, spread, strict=True) if whole != 1)
    return reshaped(x, tuple(1 if whole == 1 else next(sizes) for whole in shape))


@rule(*sorted(ELEMENTWISE), after=["broadcast"])
def elementwise_before_broadcast(node: Node) -> Tensor | None:
    spreads = [producer(x, "broadcast") for x in operands(node)]
    if not any(spreads):
        return None
    return rebuild(
        node, *(operands(spread)[0] if spread else x for x, spread in zip(operands(node), spreads, strict=True))
    )


RULES = (
    drop_view_of_same_shape,
    merge_transposes,
    transpose_of_unit_axes,
    merge_reshapes,
    transpose_without_regrouping,
    merge_broadcasts,
    broadcast_that_repeats_nothing,
    transpose_before_broadcast,
    reshape_before_broadcast,
    elementwise_before_broadcast,
)
