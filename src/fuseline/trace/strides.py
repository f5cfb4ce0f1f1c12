"""The strides that PyTorch would give a tensor. They place no data in generated code, but decide what shares memory.

Symbolic sizes and strides are compared by their values in the call being compiled. Code that addresses memory by
strides must therefore guard the conditions that `agreement` and `view_of` give.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape


def _is_one(size: Dim) -> bool:
    return size == 1 or dims.hint(size) == 1


def _same(a: Dim, b: Dim) -> bool:
    return a == b or (dims.hint(a) is not None and dims.hint(a) == dims.hint(b))


def dense(shape: Shape, order: Sequence[int]) -> Shape:
    """Strides without gaps, where `order` lists the axes from the slowest to the fastest."""
    strides: list[Dim] = [1] * len(shape)
    step: Dim = 1
    for axis in reversed(order):
        strides[axis] = step
        step = step if shape[axis] == 0 else step * shape[axis]
    return tuple(strides)


def contiguous(shape: Shape) -> Shape:
    return dense(shape, range(len(shape)))


def channels_last(shape: Shape) -> Shape:
    return dense(shape, (0, *range(2, len(shape)), 1))


def agree(shape: Shape, first: Shape, second: Shape) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return 0 in shape or all(_same(a, b) or _is_one(size) for size, a, b in zip(shape, first, second, strict=True))


def agreement(shape: Shape, first: Shape, second: Shape) -> list[Dim]:
    """The conditions under which they `agree` in any call."""
    axes = zip(shape, first, second, strict=True)
    return [] if 0 in shape else [dims.maximum(dims.equal(a, b), dims.equal(size, 1)) for size, a, b in axes]


def memory_order(strides: Shape) -> list[int]:
    """The axes from the slowest to the fastest."""
    return sorted(range(len(strides)), key=lambda axis: -dims.traced_value(strides[axis]))


def is_dense(shape: Shape, strides: Shape) -> bool:
    """Whether the elements neither overlap nor leave gaps."""
    return agree(shape, strides, dense(shape, memory_order(strides)))


def looks_channels_last(shape: Shape, strides: Shape) -> bool:
    """Whether a convolution or pooling of this tensor gives a channels-last result."""
    if len(shape) not in (4, 5) or strides[1] == 0 or 0 in shape:
        return False
    sizes, steps = [dims.traced_value(size) for size in shape], [dims.traced_value(stride) for stride in strides]
    least = steps[1]
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        if steps[axis] < least or (axis == 0 and least == steps[1]):  # A tie means that both formats fit.
            return False
        least = steps[axis] * sizes[axis]
    return True


def broadcast(shape: Shape, strides: Shape, target: Shape) -> Shape:
    added = len(target) - len(shape)
    kept = zip(shape, strides, target[added:], strict=True)
    return (0,) * added + tuple(0 if _is_one(size) and not _is_one(to) else stride for size, stride, to in kept)


def elementwise(shape: Shape, operands: Sequence[tuple[Shape, Shape]]) -> Shape:
    """The strides of an elementwise result, from each operand's shape and strides. Earlier operands decide first."""
    if all(strides == contiguous(sizes) for sizes, strides in operands) and 1 not in shape:
        return contiguous(shape)
    if all(sizes == shape for sizes, _ in operands):
        for candidate in [contiguous(shape), *([channels_last(shape)] if len(shape) == 4 else [])]:
            if all(agree(shape, strides, candidate) for _, strides in operands):
                return candidate
        if len({strides for _, strides in operands}) == 1 and is_dense(*operands[0]):
            return operands[0][1]
    return _ordered_like(shape, [broadcast(sizes, strides, shape) for sizes, strides in operands])


def preserved(shape: Shape, strides: Shape) -> Shape:
    """The strides of a copy that keeps the memory format."""
    return strides if is_dense(shape, strides) else _ordered_like(shape, [strides])


def _ordered_like(shape: Shape, operands: Sequence[Shape]) -> Shape:
    steps = [[dims.traced_value(stride) for stride in strides] for strides in operands]

    def is_slower(a: int, b: int) -> bool | None:
        for strides in steps:
            if strides[a] and strides[b]:
                if strides[a] != strides[b]:
                    return strides[a] > strides[b]
                if dims.traced_value(shape[a]) > dims.traced_value(shape[b]):
                    return True
        return None

    # An insertion sort, because a broadcast axis compares with no other and must be stepped over.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for place in reversed(range(start)):
            slower = is_slower(order[place], order[moving])
            if slower:
                order[place], order[moving], moving = order[moving], order[place], place
            elif slower is not None:
                break
    return dense(shape, order[::-1])


def view_of(shape: Shape, strides: Shape, target: Shape) -> tuple[Shape | None, list[Dim]]:
    """The `reshaped` strides, and the comparisons of this call's sizes that decided them."""
    if (always := reshaped(shape, strides, target, operator.eq)) is not None:
        return always, []
    comparisons: list[Dim] = []

    def same(a: Dim, b: Dim) -> bool:
        comparisons.append(dims.equal(a, b))
        return _same(a, b)

    return reshaped(shape, strides, target, same), comparisons


def reshaped(shape: Shape, strides: Shape, target: Shape, same: Callable[[Dim, Dim], bool] = _same) -> Shape | None:
    """The strides of a view of shape `target`, or None where only a copy can have that shape."""
    if shape == target and (0 in shape or 1 not in shape or not all(isinstance(size, int) for size in shape)):
        return strides  # Otherwise an axis of size 1 gets a new stride, as in PyTorch.
    if not shape or strides == contiguous(shape) or same(dims.product(shape), 0):
        return contiguous(target)
    result: list[Dim] = [1] * len(target)
    place, unit = len(target) - 1, strides[-1]
    run: Dim = 1  # The elements in a run of axes that are contiguous with each other.
    for axis in reversed(range(len(shape))):
        run = run * shape[axis]
        if axis and (same(shape[axis - 1], 1) or same(strides[axis - 1], run * unit)):
            continue
        covered: Dim = 1
        while place >= 0 and (not same(covered, run) or same(target[place], 1)):
            result[place] = covered * unit
            covered, place = covered * target[place], place - 1
        if not same(covered, run):
            return None
        run, unit = 1, strides[axis - 1]
    return tuple(result) if place < 0 else None
