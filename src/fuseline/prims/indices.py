"""Index arithmetic: which element of its operand an element of a view is."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape, Symbol
from fuseline.ir.graph import Node, Value
from fuseline.prims.movement import VIEWS

Index = tuple[Dim, ...]


def linearize(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return flat


def delinearize(flat: Dim, shape: Sequence[Dim]) -> Index:
    index: list[Dim] = [0] * len(shape)
    long = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(long[1:]):
        rest = dims.floor_divide(flat, shape[axis])
        index[axis], flat = flat - rest * shape[axis], rest
    if long:
        index[long[0]] = flat
    return tuple(index)


def reindex(index: Index, shape: Shape, other: Shape) -> Index:
    """The same row-major position in another shape. Only axes that are merged or split mix with each other."""
    result: Index = ()
    start = 0
    for end in range(1, len(shape)):
        size = dims.product(shape[start:end])
        for stop in range(len(result) + 1, len(other)):
            if size != 1 and dims.product(other[len(result) : stop]) == size:
                result += _regroup(index[start:end], shape[start:end], other[len(result) : stop])
                start = end
                break
    return result + _regroup(index[start:], shape[start:], other[len(result) :])


def _regroup(index: Index, shape: Shape, other: Shape) -> Index:
    """Where the first axis is cut into groups, as channels are, the group is found without dividing by a symbol."""
    if shape[:1] == other[:1] == (1,):
        return 0, *_regroup(index[1:], shape[1:], other[1:])
    size, groups = (axes[0] if len(axes) > 1 else None for axes in (shape, other))
    if isinstance(size, int) and isinstance(groups, int) and size > groups > 1 and size % groups == 0:
        group, member = delinearize(index[0], (groups, size // groups))
        return group, *_regroup((member, *index[1:]), (size // groups, *shape[1:]), other[1:])
    return delinearize(linearize(index, shape), other)


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The element of an operand of `shape` that broadcasting pairs with the result's `index`."""
    return tuple(0 if size == 1 else at for at, size in zip(index[len(index) - len(shape) :], shape, strict=True))


def through_view(node: Node, index: Index) -> Index:
    """The index into the operand of a view, for an index into its result."""
    attrs, shape = node.attrs, node.inputs[0].shape
    if node.kind == "fsl::reshape":
        return reindex(index, node.output.shape, shape)
    if node.kind == "fsl::transpose":
        return tuple(index[attrs["axes"].index(axis)] for axis in range(len(index)))
    if node.kind == "fsl::broadcast":
        return broadcast_index(index, shape)
    if node.kind == "fsl::slice":
        return strided_index(index, attrs["starts"], attrs["steps"])
    source = list(index[: len(shape)])
    for axis, tap, stride, gap in zip(
        attrs["axes"], index[len(shape) :], attrs["strides"], attrs["dilations"], strict=True
    ):
        source[axis] = source[axis] * stride + tap * gap
    return tuple(source)


def strided_index(index: Index, starts: Shape, steps: Shape) -> Index:
    return tuple(start + step * position for start, step, position in zip(starts, steps, index, strict=True))


def views_above(value: Value) -> list[Node]:
    """The chain of views that gives `value`, nearest first."""
    chain = []
    while value.node is not None and value.node.kind in VIEWS:
        chain.append(value.node)
        value = value.node.inputs[0]
    return chain


def locate(value: Value, index: Index, views: Sequence[Node] | None = None) -> tuple[Value, Dim]:
    """The tensor beneath `views`, by default every view above `value`, and the offset in it of an element."""
    for view in views_above(value) if views is None else views:
        value, index = view.inputs[0], through_view(view, index)
    return value, linearize(index, value.shape)


def stride_of(value: Value, axis: int, views: Sequence[Node] | None = None) -> Dim | None:
    """How far apart neighbours along `axis` lie in the tensor beneath the views, if always equally far."""
    index = tuple(Symbol(f"axis.{place}", below=size) for place, size in enumerate(value.shape))
    return dims.coefficient(locate(value, index, views)[1], index[axis])
