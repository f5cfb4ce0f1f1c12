"""Members of a list that are held as one tensor, so that the list's length can be a symbol.

A native loop appends such members, and `unbind` or `SplitToSequence` gives them. A script's are views of a
`TorchTensor`, and an ONNX graph's are plain tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fuseline.ir.dims import Dim
from fuseline.ir.objects import Item
from fuseline.prims.define import replace_axes
from fuseline.trace import movement, views
from fuseline.trace.control import IrregularControlFlow
from fuseline.trace.sizes import specialize
from fuseline.trace.tensor import Tensor, normalize_axis
from fuseline.trace.views import TorchTensor


@dataclass(eq=False)
class Rows:
    """Stands in a list for as many members as `stacked` has rows. That is None while the loop is being traced."""

    stacked: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        if self.stacked is None:
            raise IrregularControlFlow("a loop reads the list that it appends to")
        return self.stacked

    @property
    def count(self) -> Dim:
        return self.tensor.shape[0]

    def member(self, place: int) -> Tensor:
        row = self._slice(place, 1, 1)
        if isinstance(row, TorchTensor):
            return views.reshape_with_strides(row, row.shape[1:], row.strides[1:])
        return movement.reshape(row, row.shape[1:])

    def reversed(self) -> Rows:
        return Rows(self._slice(self.count - 1, -1, self.count))

    def joined(self, axis: int, is_new_axis: bool) -> Tensor:
        """The members stacked along a new axis, or else concatenated."""
        x, (count, *shape) = Tensor(self.tensor.value), self.tensor.shape
        if is_new_axis:
            return movement.move_axis(x, 0, axis)
        axis = normalize_axis(axis, len(shape))
        return movement.reshape(movement.move_axis(x, 0, axis), replace_axes(tuple(shape), {axis: count * shape[axis]}))

    def _slice(self, start: Dim, step: int, count: Dim) -> Tensor:
        x, region = self.tensor, {0: (start, step, count)}
        return views.strided_slice(x, region) if isinstance(x, TorchTensor) else movement.strided_slice(x, region)


def has_rows(value: Item) -> bool:
    return type(value) is list and any(type(item) is Rows for item in value)


def length(items: Sequence[Item]) -> Dim:
    return sum(item.count if isinstance(item, Rows) else 1 for item in items)


def expanded(items: Sequence[Item]) -> list[Item]:
    """The members one by one, under a guard on their number."""
    return [
        x for item in items for x in (map(item.member, range(specialize(item.count))) if type(item) is Rows else [item])
    ]


def reverse(items: Sequence[Item]) -> list[Item]:
    return [item.reversed() if isinstance(item, Rows) else item for item in reversed(items)]
