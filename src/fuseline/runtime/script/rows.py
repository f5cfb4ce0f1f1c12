"""A list that a native loop appends to, which is one buffer for as long as it is only stacked or concatenated."""

from __future__ import annotations

from dataclasses import dataclass

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir import dims
from fuseline.ops.script.define import aten
from fuseline.ops.script.values import Item
from fuseline.trace.views import TorchTensor, wrap

JOINS = frozenset(("aten::stack", "aten::cat", "aten::concat", "aten::concatenate"))


@dataclass(eq=False)
class Rows:
    """Stands in a list for as many members as `stacked` has rows. That is None while the loop is being traced."""

    stacked: TorchTensor | None = None

    @property
    def tensor(self) -> TorchTensor:
        if self.stacked is None:
            raise t.IrregularControlFlow("a loop reads the list that it appends to")
        return self.stacked


def has_rows(value: Item) -> bool:
    return type(value) is list and any(type(item) is Rows for item in value)


def expand(items: list[Item]) -> None:
    """Give the list its members one by one, which fixes the loop's length."""
    members: list[Item] = []
    for item in items:
        members += aten("unbind", item.tensor, 0) if isinstance(item, Rows) else [item]
    items[:] = members


def length(items: list[Item]) -> dims.Dim:
    return sum(item.tensor.shape[0] if isinstance(item, Rows) else 1 for item in items)


def join(kind: str, items: list[Item], dim: int = 0) -> Item:
    t.require(dims.less(0, length(items)), "there is nothing to join: the list of tensors is empty")
    if not isinstance(dim, int):
        raise UnsupportedError("the axis to join along must be known when the model is compiled")
    parts = []
    for item in items:
        if not isinstance(item, Rows):
            parts.append(aten("unsqueeze", item, dim) if kind == "aten::stack" else item)
        elif kind == "aten::stack":
            parts.append(wrap(t.move_axis(item.tensor.content, 0, dim)))
        else:
            count, *shape = item.tensor.shape
            axis = t.normalize_axis(dim, len(shape))
            shape[axis] = shape[axis] * count
            parts.append(wrap(t.reshape(t.move_axis(item.tensor.content, 0, axis), shape)))
    return aten("cat", parts, dim)
