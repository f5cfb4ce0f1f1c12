"""Sequences, which are lists that are never changed in place, and optionals.

Each operator serves lowering, where a list may hold `Rows`, and the host, where it holds arrays.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape
from fuseline.ir.objects import Item
from fuseline.ops.onnx.define import on_host_too, operand, scalar
from fuseline.ops.onnx.halves import as_stored
from fuseline.ops.onnx.movement import split_by
from fuseline.trace import Tensor, rows
from fuseline.trace.rows import Rows


def integers(x: Item) -> Shape:
    return t.to_dims(x) if isinstance(x, Tensor) else tuple(x.reshape(-1).tolist())


def _place(count: int, position: Item, or_end: bool = False) -> int:
    """`position`, counted from the front of a sequence of `count`."""
    (given,) = integers(position)
    place = given if isinstance(given, int) else t.specialize(given)
    if not -count <= place < count + or_end:
        raise OperandError(f"position {place} is out of range for a sequence of {count}")
    return place + count if place < 0 else place


on_host_too("SequenceConstruct")(lambda *items: list(items))
on_host_too("SequenceEmpty")(lambda *, dtype=1: [])
on_host_too("SequenceLength")(lambda items: operand(rows.length(items)))
on_host_too("Optional")(lambda x=None, *, type="": x)
on_host_too("OptionalHasElement")(lambda x=None: operand(x is not None))


@on_host_too("OptionalGetElement")
def optional_get_element(x: Item) -> Item:
    if x is None:
        raise OperandError("the optional is empty")
    return x


@on_host_too("SequenceAt")
def at(items: list[Item], position: Item) -> Item:
    if isinstance(position, Tensor) and (not position.is_constant or rows.has_rows(items)):
        if len({x.tensor.shape[1:] if isinstance(x, Rows) else x.shape for x in items}) == 1:
            return t.gather(concat(items, axis=0, new_axis=1), [scalar(position)])
        if dims.hint(integers(position)[0]) is None:
            raise t.IrregularControlFlow("a computed position picks from tensors of different shapes")
        items = rows.expanded(items)
    return items[_place(len(items), position)]


@on_host_too("SequenceInsert")
def insert(items: list[Item], item: Item, position: Item = None) -> list[Item]:
    if items and not isinstance(items[0], Rows) and item.dtype != items[0].dtype:
        raise OperandError(f"a tensor of {item.dtype} cannot go in a sequence of {items[0].dtype}")
    if position is None:
        return [*items, item]
    result = rows.expanded(items)
    result.insert(_place(len(result), position, or_end=True), item)
    return result


@on_host_too("SequenceErase")
def erase(items: list[Item], position: Item = None) -> list[Item]:
    result = rows.expanded(items)
    del result[_place(len(result), operand(-1) if position is None else position)]
    return result


@on_host_too("ConcatFromSequence")
def concat(items: list[Item], *, axis: int, new_axis: int = 0) -> Item:
    if not items:
        raise OperandError("the sequence is empty")
    if not t.is_tracing():  # A ragged sequence would otherwise cost a compilation for each length.
        return np.stack(items, axis, casting="no") if new_axis else np.concatenate(items, axis, casting="no")
    return t.concat(
        [
            x.joined(axis, bool(new_axis)) if isinstance(x, Rows) else t.unsqueeze(x, axis) if new_axis else x
            for x in items
        ],
        axis,
    )


@on_host_too("SplitToSequence")
def split(x: Item, sizes: Item = None, *, axis: int = 0, keepdims: int = 1) -> list[Item]:
    axis = t.normalize_axis(axis, len(x.shape))
    length = x.shape[axis]
    if sizes is None and isinstance(x, Tensor):
        return [Rows(t.move_axis(t.unsqueeze(x, axis + 1) if keepdims else x, axis, 0))]
    if sizes is None:
        return [x.take([place] if keepdims else place, axis)[...] for place in range(length)]
    parts: Sequence[Dim] = integers(sizes)
    if not sizes.shape:
        t.require(dims.less(0, parts[0]), "cannot split into parts of size {}", parts[0])
        count = dims.ceil_divide(length, parts[0])
        count = count if isinstance(count, int) else t.specialize(count)
        parts = [*[parts[0]] * (count - 1), length - parts[0] * (count - 1)][:count]
    if isinstance(x, Tensor):
        return list(split_by(x, parts, axis)) if parts or sizes.shape else []
    if sum(parts) != length or (sizes < 0).any():
        raise OperandError(f"cannot split a size of {length} into {list(parts)}")
    return np.split(x, list(itertools.accumulate(parts)), axis)[:-1]  # type: ignore[arg-type]


@on_host_too("SequenceMap")
@as_stored
def map_over(items: list[Item], *others: Item, outputs: int, blocks: Sequence[Callable[..., Any]]) -> Any:
    items = rows.expanded(items)
    columns = [items, *(rows.expanded(x) if isinstance(x, list) else [x] * len(items) for x in others)]
    if len({len(column) for column in columns}) > 1:
        raise OperandError(f"the sequences differ in length: {[len(column) for column in columns]}")
    results = [blocks[0](*arguments) for arguments in zip(*columns, strict=True)]
    return tuple([result[place] for result in results] for place in range(outputs))
