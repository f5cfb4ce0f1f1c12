"""The list operators that can do without a list's members one by one, and so leave its length a symbol."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir import dims
from fuseline.ir.objects import Item
from fuseline.ops.script.define import Condition, aten, script
from fuseline.trace import rows
from fuseline.trace.rows import Rows, has_rows
from fuseline.trace.views import TorchTensor, wrap

_ON_ROWS = {"takes_rows": True, "computes": True}


def _rows_and(rest: Condition = lambda args: True) -> Condition:
    return lambda args: bool(args) and has_rows(args[0]) and rest(args)


def _has_no_out(args: Sequence[Item]) -> bool:
    return not any(isinstance(x, TorchTensor) for x in args[1:])


def _is_in_last_rows(args: Sequence[Item]) -> bool:
    items, place = args
    last = items[-1]
    return isinstance(last, Rows) and (len(items) == 1 or (place == -1 and bool(t.holds(dims.less(0, last.count)))))


@script(
    "unbind", lambda args: isinstance(args[0], TorchTensor) and args[0].rank > 0 and not args[0].is_complex, **_ON_ROWS
)
def unbind(x: TorchTensor, dim: int = 0) -> list[Item]:
    return [Rows(aten("movedim", x, dim, 0))]


def _parts(items: list[Item], dim: int, is_new_axis: bool) -> list[Item]:
    t.require(dims.less(0, rows.length(items)), "there is nothing to join: the list of tensors is empty")
    if not isinstance(dim, int):
        raise UnsupportedError("the axis to join along must be known when the model is compiled")
    return [
        wrap(item.joined(dim, is_new_axis))
        if isinstance(item, Rows)
        else aten("unsqueeze", item, dim)
        if is_new_axis
        else item
        for item in items
    ]


@script("stack", _rows_and(_has_no_out), **_ON_ROWS)
def stack(items: list[Item], dim: int = 0) -> Item:
    return aten("cat", _parts(items, dim, is_new_axis=True), dim)


@script("cat concat concatenate", _rows_and(_has_no_out), **_ON_ROWS)
def cat(items: list[Item], dim: int = 0) -> Item:
    return aten("cat", _parts(items, dim, is_new_axis=False), dim)


@script("reverse", _rows_and(), mutates=True, **_ON_ROWS)
def reverse(items: list[Item]) -> None:
    items[:] = rows.reverse(items)


script("len", _rows_and(), **_ON_ROWS)(rows.length)
script("__getitem__", _rows_and(_is_in_last_rows), **_ON_ROWS)(
    lambda items, place: aten("select", items[-1].tensor, 0, place)
)
script("slice", _rows_and(lambda args: list(args[1:]) == [None, None, -1]), **_ON_ROWS)(
    lambda items, *_: rows.reverse(items)
)
