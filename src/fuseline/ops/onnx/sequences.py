"""Sequences and optionals, which exist only while a graph is lowered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ops.onnx.define import onnx, scalar, size_of
from fuseline.ops.onnx.halves import as_stored
from fuseline.ops.onnx.movement import split_by
from fuseline.prims.define import replace_axes
from fuseline.trace import Tensor


class Stacked(Sequence[Tensor]):
    """A sequence of tensors of one shape, kept as one tensor so that its length may vary. `len` fixes that length."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return t.specialize(self.rows.shape[0])

    def __getitem__(self, index: Any) -> Any:
        return [self.rows[place] for place in range(len(self))][index]

    def __iter__(self) -> Any:
        return iter(self[:])


@dataclass(frozen=True)
class Appended:
    """A sequence inside a native loop, of which only what this iteration has added is known."""

    owner: object
    items: tuple[Tensor, ...] = ()

    def __iter__(self) -> Any:
        raise t.IrregularControlFlow("a loop reads a sequence that it carries")

    def __len__(self) -> int:
        return len([*self.__iter__()])


def place_in(count: int, position: int, or_end: bool = False) -> int:
    """`position`, counted from the front of a sequence of `count`."""
    if not -count <= position < count + or_end:
        raise OperandError(f"position {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position


onnx("SequenceConstruct")(lambda *items: list(items))
onnx("SequenceEmpty")(lambda *, dtype=1: [])
onnx("Optional")(lambda x=None, *, type="": x)
onnx("OptionalHasElement")(lambda x=None: t.constant(x is not None))


@onnx("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    if x is None:
        raise OperandError("the optional is empty")
    return x


@onnx("SequenceLength")
def length(items: Sequence[Tensor]) -> Tensor:
    return t.from_dims(items.rows.shape[0] if isinstance(items, Stacked) else len(items))


@onnx("SequenceAt")
def at(items: Sequence[Tensor], position: Tensor) -> Tensor:
    if isinstance(items, Stacked):
        return t.gather(items.rows, [scalar(position)])
    if position.array is None and len({item.shape for item in items}) == 1:
        return t.gather(t.stack(items), [scalar(position)])
    if dims.hint(size_of(position)) is None:
        raise t.IrregularControlFlow("a computed position picks from tensors of different shapes")
    return items[place_in(len(items), t.to_ints(position)[0])]


@onnx("SequenceInsert")
def insert(items: Sequence[Tensor] | Appended, item: Tensor, position: Tensor | None = None) -> Any:
    if isinstance(items, Appended) and position is None:
        return Appended(items.owner, (*items.items, item))
    if isinstance(items, Stacked) and position is None and item.shape == items.rows.shape[1:]:
        return Stacked(t.concat([items.rows, item[None]], 0))
    result = list(items)
    result.insert(len(result) if position is None else place_in(len(result), t.to_ints(position)[0], or_end=True), item)
    return result


@onnx("SequenceErase")
def erase(items: Sequence[Tensor], position: Tensor | None = None) -> list[Tensor]:
    result = list(items)
    del result[place_in(len(result), -1 if position is None else t.to_ints(position)[0])]
    return result


@onnx("ConcatFromSequence")
def concat(items: Sequence[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    if not isinstance(items, Stacked):
        return t.stack(list(items), axis) if new_axis else t.concat(list(items), axis)
    if new_axis:
        return t.move_axis(items.rows, 0, axis)
    count, *shape = items.rows.shape
    axis = t.normalize_axis(axis, len(shape))
    return t.reshape(t.move_axis(items.rows, 0, axis), replace_axes(tuple(shape), {axis: count * shape[axis]}))


@onnx("SplitToSequence")
def split(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Sequence[Tensor]:
    axis = x.axis(axis)
    if sizes is None:
        return Stacked(t.move_axis(t.unsqueeze(x, axis + 1) if keepdims else x, axis, 0))
    if sizes.rank:
        return split_by(x, t.to_dims(sizes), axis)
    chunk = size_of(sizes)
    t.require(dims.less(0, chunk), "cannot split into parts of size {}", chunk)
    whole: list[Dim] = [chunk] * (t.specialize(dims.ceil_divide(x.shape[axis], chunk)) - 1)
    return split_by(x, [*whole, x.shape[axis] - sum(whole)], axis)


@onnx("SequenceMap")
@as_stored
def map_over(items: Sequence[Tensor], *others: Any, outputs: int, blocks: Sequence[Callable[..., Any]]) -> Any:
    columns = [[x] * len(items) if isinstance(x, Tensor) else list(x) for x in (items, *others)]
    if len({len(column) for column in columns}) > 1:
        raise OperandError(f"the sequences differ in length: {[len(column) for column in columns]}")
    results = [blocks[0](*arguments) for arguments in zip(*columns, strict=True)]
    return tuple([result[place] for result in results] for place in range(outputs))
