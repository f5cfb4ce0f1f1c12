"""A list of tensors held as one, so that its length can be a symbol: what a native loop appends, or `unbind` gives."""

from __future__ import annotations

from dataclasses import dataclass

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir import dims
from fuseline.ops.script.define import aten
from fuseline.ops.script.values import Item
from fuseline.trace import views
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


def operate(kind: str, args: list[Item], named: dict[str, Item]) -> Item:
    """The result of an operator that needs no list's members one by one, and otherwise NotImplemented."""
    match kind, args:
        case "aten::unbind", [TorchTensor(is_complex=False) as x, *axis]:
            return [Rows(aten("movedim", x, axis[0] if axis else named.get("dim", 0), 0))] if x.rank else NotImplemented
        case _ if kind in JOINS and "out" not in named:
            return _join(kind, *args, **named)
        case "aten::len", [items]:
            return _length(items)
        case "aten::__getitem__", [[Rows() as only], place]:
            return aten("select", only.tensor, 0, place)
        case "aten::__getitem__", [[*_, Rows() as last], -1] if t.holds(dims.less(0, last.tensor.shape[0])):
            return aten("select", last.tensor, 0, -1)
        case "aten::reverse", [items]:
            items[:] = _reversed(items)
            return None
        case "aten::slice", [list(items), None, None, -1]:
            return _reversed(items)
    return NotImplemented


def _reversed(items: list[Item]) -> list[Item]:
    def backwards(x: TorchTensor) -> Rows:
        return Rows(views.strided_slice(x, {0: (x.shape[0] - 1, -1, x.shape[0])}))

    return [backwards(item.tensor) if isinstance(item, Rows) else item for item in reversed(items)]


def _length(items: list[Item]) -> dims.Dim:
    return sum(item.tensor.shape[0] if isinstance(item, Rows) else 1 for item in items)


def _join(kind: str, items: list[Item], dim: int = 0) -> Item:
    t.require(dims.less(0, _length(items)), "there is nothing to join: the list of tensors is empty")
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
