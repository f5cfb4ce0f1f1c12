"""Sequences and optionals on the host, as lists of arrays and None. No list is ever changed in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline.errors import OperandError
from fuseline.ops.onnx.sequences import optional_get_element, place_in
from fuseline.prims.define import Array


def _at(items: list[Array], position: Array) -> Array:
    return items[place_in(len(items), position.item())]


def _insert(items: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    if items and item.dtype != items[0].dtype:
        raise OperandError(f"a tensor of {item.dtype} cannot go in a sequence of {items[0].dtype}")
    place = len(items) if position is None else place_in(len(items), position.item(), or_end=True)
    return [*items[:place], item, *items[place:]]


def _erase(items: list[Array], position: Array | None = None) -> list[Array]:
    place = place_in(len(items), -1 if position is None else position.item())
    return items[:place] + items[place + 1 :]


def concat(items: Sequence[Array], *, axis: int, new_axis: int = 0) -> Array:
    if not items:
        raise OperandError("the sequence is empty")
    return np.stack(items, axis, casting="no") if new_axis else np.concatenate(items, axis, casting="no")


def _split(x: Array, sizes: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    length = x.shape[axis]
    if sizes is None:
        return [x.take([place] if keepdims else place, axis)[...] for place in range(length)]
    if sizes.ndim == 0:
        if sizes <= 0:
            raise OperandError(f"cannot split into parts of size {sizes}")
        return np.split(x, range(sizes.item(), length, sizes.item()), axis) if length else []
    if sizes.sum() != length or (sizes < 0).any():
        raise OperandError(f"cannot split a size of {length} into {sizes.tolist()}")
    return np.split(x, np.cumsum(sizes), axis)[:-1]


OPERATORS: dict[str, Callable[..., Any]] = {
    "onnx::ConcatFromSequence": concat,
    "onnx::Optional": lambda x=None, *, type="": x,
    "onnx::OptionalGetElement": optional_get_element,
    "onnx::OptionalHasElement": lambda x=None: np.array(x is not None),
    "onnx::SequenceAt": _at,
    "onnx::SequenceConstruct": lambda *items: list(items),
    "onnx::SequenceEmpty": lambda *, dtype=1: [],
    "onnx::SequenceErase": _erase,
    "onnx::SequenceInsert": _insert,
    "onnx::SequenceLength": lambda items: np.array(len(items), np.int64),
    "onnx::SplitToSequence": _split,
}
