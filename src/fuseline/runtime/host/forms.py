"""The way into a partition: host values as a hashable form, plus the arrays and numbers that fill it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from fuseline.ir.objects import Item, ScriptObject, like
from fuseline.ir.quantized import any_quantized
from fuseline.prims.define import Array
from fuseline.trace import Tensor, views
from fuseline.trace.rows import Rows

_FEWEST_ROWS = 4  # A list this long, which is only ever joined, goes in as one array, so its length can vary freely.

# Each token of a form is a tuple that starts with one of these.
FIXED, AGAIN, PLAIN, ARRAY, ROWS, NUMBER, LIST, TUPLE, DICT, OBJECT, OTHER = range(11)
PLAIN_ARRAY, _INT, _FLOAT = (ARRAY, False, None), (NUMBER, int), (NUMBER, float)


def _layout(array: Array) -> Hashable:
    """What decides whether a reshape of `array` is a view: the order of its axes, and which lie densely or repeat."""
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    spans = {array.itemsize, *(stride * size for stride, size in zip(array.strides, array.shape, strict=True))}
    return tuple((axis, array.strides[axis] == 0, array.strides[axis] in spans) for axis in order)


def _differ_only_along(types: set[tuple[Any, tuple[int, ...]]], axis: int) -> bool:
    if not all(-len(shape) <= axis < len(shape) for _, shape in types):
        return False
    return len({(dtype, shape[:axis], shape[axis:][1:]) for dtype, shape in types}) == 1


def has_objects(form: Sequence[Any]) -> bool:
    return any(token[0] == OBJECT for token in form)


def count_numbers(form: Sequence[Any]) -> int:
    return sum(token[0] == NUMBER for token in form)


def has_data(form: Sequence[Any]) -> bool:
    """Whether it has a string, a dictionary, an object, or a list of something other than tensors."""
    lists = (first for token, first in itertools.pairwise(form) if token[0] == LIST and token[1])
    return any(token[0] in (DICT, OBJECT) or token[:2] == (OTHER, str) for token in form) or any(
        first[0] not in (ARRAY, AGAIN, FIXED) for first in lists
    )


def outline(form: Sequence[Any]) -> Hashable:
    """A form's containers and strings, without what can change in only a few ways, such as a flag or a layout."""
    kept = (token for token in form if token and (token[0] in (LIST, DICT, OBJECT) or token[:2] == (OTHER, str)))
    return tuple(kept)


class Arguments:
    """`shared` has each array and mutable container once, in order, so that a result can refer to one by its place."""

    __slots__ = (
        "_fixed",
        "_places",
        "_with_layout",
        "arrays",
        "declared",
        "form",
        "hides_strides",
        "numbers",
        "shared",
    )

    def __init__(self, fixed: dict[int, Item], with_layout: bool) -> None:
        self.form: list[tuple[Any, ...]] = []
        self.declared: list[Hashable] = []  # Anything else that tells one compilation from another.
        self.arrays: list[Array] = []
        self.numbers: list[float] = []
        self.shared: list[Item] = []
        self.hides_strides = False  # Whether an array is not row-major, and the form does not say so.
        self._places: dict[int, int] = {}
        self._fixed, self._with_layout = fixed, with_layout

    @property
    def is_flat(self) -> bool:
        """Whether they are distinct, plain arrays, after an object that is always the same."""
        return all(token is PLAIN_ARRAY for token in self.form[1:])

    def add(self, value: Item) -> None:
        kind: Any = type(value)
        if kind is int or kind is float:
            self.form.append(_INT if kind is int else _FLOAT)
            self.numbers.append(value)
        elif id(value) in self._fixed:
            self.form.append((FIXED, id(value)))
        elif id(value) in self._places:
            self.form.append((AGAIN, self._places[id(value)]))
        elif kind is np.ndarray:
            self._add_array(value)
        elif isinstance(value, tuple):
            self._add_members((TUPLE, len(value), kind), value)
        elif kind is list:
            self._share(value)
            self._add_members((LIST, len(value)), value)
        elif kind is dict:
            self._share(value)
            self._add_members((DICT, tuple(value)), value.values())
        elif kind is ScriptObject:
            self._share(value)
            self._add_members((OBJECT, tuple(value.attributes), value.script_class), value.attributes.values())
        else:
            self.form.append((OTHER, kind, value))

    def add_plain(self, array: Array) -> None:
        """Add a tensor of a functional graph, where neither its identity nor its strides matter."""
        self.form.append((PLAIN,))
        self.arrays.append(array)

    def add_joined(self, parts: Item, axis: int | None, will_grow: bool) -> None:
        """Add the operand of a `cat` or a `stack`. With an `axis`, its only use is a `cat` along that."""
        is_long = type(parts) is list and len(parts) >= (1 if will_grow else _FEWEST_ROWS)
        if not is_long or id(parts) in self._fixed or any_quantized([parts]) or parts[0].dtype.kind == "c":
            return self.add(parts)
        types = {(x.dtype, x.shape) for x in parts}
        if axis is not None and _differ_only_along(types, axis):
            self.arrays.append(np.concatenate(parts, axis)[None])
        elif len(types) == 1:
            self.arrays.append(np.stack(parts))
        else:
            return self.add(parts)
        self.form.append((ROWS,))

    def _share(self, value: Item) -> None:
        self._places[id(value)] = len(self.shared)
        self.shared.append(value)

    def _add_members(self, token: tuple[Any, ...], items: Any) -> None:
        self.form.append(token)
        for item in items:
            self.add(item)

    def _add_array(self, array: Array) -> None:
        self._share(array)
        is_strided, is_complex = not array.flags.c_contiguous, array.dtype.kind == "c"
        if is_strided and not self._with_layout:
            is_strided, self.hides_strides = False, True
        if is_strided or is_complex:
            self.form.append((ARRAY, is_complex, _layout(array) if is_strided else None))
            self.numbers += views.array_strides(array) if is_strided else []
            self.arrays.append(views.as_pairs(array))
        else:
            self.form.append(PLAIN_ARRAY)
            self.arrays.append(array)


class Rebuilder:
    """Makes the values of a form again, over a trace's tensors. `shared` matches that of the `Arguments`."""

    def __init__(self, form: Sequence[Any], tensors: Sequence[Tensor], numbers: Sequence[Item], lift: Any) -> None:
        self._tokens: Iterator[Any] = iter(form)
        self._tensors, self._numbers, self._lift = iter(tensors), iter(numbers), lift
        self.shared: list[Item] = []

    def next(self) -> Item:
        kind, *details = next(self._tokens)
        if kind == NUMBER:
            return next(self._numbers)
        if kind == PLAIN:
            return next(self._tensors)
        if kind == FIXED:
            return self._lift(details[0])
        if kind == AGAIN:
            return self.shared[details[0]]
        if kind == ARRAY:
            is_complex, layout = details
            strides = None if layout is None else [next(self._numbers) for _ in layout]
            return self._share(views.wrap(next(self._tensors), strides, is_complex))
        if kind == ROWS:
            return [Rows(views.wrap(next(self._tensors)))]
        if kind == TUPLE:
            return like(tuple.__new__(details[1]), [self.next() for _ in range(details[0])])
        if kind == LIST:
            items = self._share([])
            items.extend(self.next() for _ in range(details[0]))
            return items
        if kind in (DICT, OBJECT):
            container = self._share({} if kind == DICT else ScriptObject(details[1]))
            (container if kind == DICT else container.attributes).update((key, self.next()) for key in details[0])
            return container
        return details[1]

    def _share(self, value: Item) -> Item:
        self.shared.append(value)
        return value
