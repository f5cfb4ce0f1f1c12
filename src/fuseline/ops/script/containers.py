"""Lists, tuples and dictionaries."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from fuseline.errors import RunError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Expr
from fuseline.ir.graph import Node
from fuseline.ir.objects import EnumMember, Item, ScriptObject, named_tuple
from fuseline.ir.types import FLOAT, ListType, TupleType
from fuseline.ops.script.define import TENSORS, concrete, find, first_is, script, truth
from fuseline.ops.script.tensors import only_element
from fuseline.trace.views import TorchTensor

_LIST, _DICT = first_is(list), first_is(dict)
_SEQUENCE = first_is(list, tuple)
_LONGEST_REPEAT = 1 << 28


def _key(key: Item) -> Item:
    if isinstance(key, TENSORS):
        raise UnsupportedError("a dictionary whose keys are tensors is not supported. Key it by a name or a number")
    return concrete(key)


def _equality(a: Item, b: Item) -> Dim:
    """1 or 0, or an expression that is one of them."""
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return dims.product(map(_equality, a, b)) if len(a) == len(b) else 0
    if isinstance(a, TorchTensor) or isinstance(b, TorchTensor):
        raise UnsupportedError("containers of tensors are compared on the host")
    if isinstance(a, np.ndarray):
        return int(only_element(a) == only_element(b))
    if isinstance(a, (int, Expr)) and isinstance(b, (int, Expr)):
        return dims.equal(a, b)
    return int(concrete(a) == concrete(b))


def _matches(items: Sequence[Item], wanted: Item) -> list[int]:
    return [place for place, item in enumerate(items) if concrete(_equality(item, wanted))]


def _fold(kind: str, items: Sequence[Item]) -> Item:
    def combine(a: Item, b: Item) -> Item:
        overload = find(kind, (a, b))
        if overload is None:
            raise UnsupportedError(f"{kind} is not supported on a list of {type(a).__name__}")
        return overload.function(a, b)

    return functools.reduce(combine, items)


script("prim::ListConstruct")(lambda *items: list(items))
script("prim::DictConstruct")(lambda *items: dict(zip(map(_key, items[::2]), items[1::2], strict=True)))


@script("prim::TupleConstruct", takes_node=True)
def construct_tuple(node: Node, *items: Item) -> Item:
    type = node.output.type
    if isinstance(type, TupleType) and type.fields:
        return named_tuple(node.attrs.get("name", ""), type.fields)(*items)
    return items


@script("prim::ListUnpack prim::TupleUnpack", takes_node=True)
def unpack(node: Node, items: Sequence[Item]) -> Item:
    if len(items) != len(node.outputs):
        raise RunError(f"expected {len(node.outputs)} elements to unpack, but found {len(items)}")
    return items[0] if len(items) == 1 else tuple(items)


@script("prim::TupleSlice", takes_node=True)
def slice_tuple(node: Node, items: tuple[Item, ...]) -> Item:
    return items[node.attrs["beg"] : node.attrs["end"]]


@script("slice", _SEQUENCE)
def slice_sequence(items: Sequence[Item], start: Item = None, end: Item = None, step: Item = 1) -> Item:
    return items[concrete(start) : concrete(end) : concrete(step)]


@script("mul", lambda args: len(args) == 2 and any(isinstance(x, (list, str)) for x in args))
def repeat(a: Item, b: Item) -> Item:
    items, count = (a, concrete(b)) if isinstance(a, (list, str)) else (b, concrete(a))
    if len(items) * count > _LONGEST_REPEAT:
        raise RunError(f"cannot make a list of {len(items) * count} elements")
    return items * count


@script("extend add_", _LIST, mutates=True)
def extend(items: list[Item], more: list[Item]) -> list[Item]:
    items.extend(more)
    return items


@script("append", _LIST, mutates=True)
def append(items: list[Item], item: Item) -> list[Item]:
    items.append(item)
    return items


@script("mul_", _LIST, mutates=True)
def repeat_in_place(items: list[Item], count: Item) -> list[Item]:
    items[:] = repeat(items, count)
    return items


@script("_set_item", mutates=True)
def set_item(container: Item, key: Item, item: Item) -> Item:
    container[_key(key)] = item
    return container


def _sort_key(method: Item, sample: Item) -> Callable[[Item], Item]:
    """The key for the members of a list, which are all of one type."""
    if method is not None and isinstance(sample, tuple) and all(isinstance(x, (int, float, str)) for x in sample):
        return tuple  # On the host, these are already Python's own.
    if isinstance(sample, tuple):
        keys = [_sort_key(method, member) for member in sample]
        return lambda item: [key(member) for key, member in zip(keys, item, strict=True)]
    if isinstance(sample, (ScriptObject, TorchTensor)) and method is None:
        raise UnsupportedError("objects and tensors are sorted on the host")
    if isinstance(sample, ScriptObject):
        less = method(sample, "__lt__")
        # As members of tuples, two objects tie only if they are one.
        return functools.cmp_to_key(lambda a, b: -less(a, b)[0] or a is not b)
    return only_element if isinstance(sample, TENSORS) else concrete


@script("sorted", _LIST, takes_methods=True)
def in_order(method: Item, items: list[Item], reverse: Item = False) -> list[Item]:
    return sorted(items, key=_sort_key(method, items[0]), reverse=bool(concrete(reverse))) if items else []


@script("sort", _LIST, mutates=True, takes_methods=True)
def sort(method: Item, items: list[Item], reverse: Item = False) -> None:
    items[:] = in_order(method, items, reverse)


@script("pop", first_is(list, dict), mutates=True)
def pop(container: Item, key: Item = -1, *default: Item) -> Item:
    return container.pop(_key(key), *default)


@script("popitem", _DICT, mutates=True)
def pop_item(table: dict[Item, Item]) -> tuple[Item, Item]:
    """TorchScript takes the oldest, where Python takes the newest."""
    if not table:
        raise KeyError("popitem(): dictionary is empty")
    key = next(iter(table))
    return key, table.pop(key)


@script("sum", _LIST, takes_node=True)
def total(node: Node, items: list[Item]) -> Item:
    return _fold("aten::add", [0.0 if node.inputs[0].type == ListType(FLOAT) and not items else 0, *items])


@script("__contains__", first_is(list, tuple))
def contains(items: Sequence[Item], wanted: Item) -> Item:
    return truth(1 - dims.product(1 - _equality(item, wanted) for item in items))


_COMPARABLE = first_is(list, tuple, dict, str, EnumMember, type(None))
script("eq", _COMPARABLE)(lambda a, b: truth(_equality(a, b)))
script("ne", _COMPARABLE)(lambda a, b: truth(1 - _equality(a, b)))
script("len", first_is(list, tuple, dict))(len)
script("add", _SEQUENCE)(operator.add)
script("__getitem__ prim::TupleIndex", first_is(list, tuple, dict))(lambda items, key: items[_key(key)])
script("select", _LIST)(lambda items, place: items[_key(place)])
script("list", _SEQUENCE)(list)
script("copy", first_is(list, dict))(lambda container: container.copy())
script("index", _LIST)(lambda items, wanted: _matches(items, wanted)[0])
script("count", _LIST)(lambda items, wanted: len(_matches(items, wanted)))
script("any", _LIST)(lambda items: any(map(concrete, items)))
script("all", _LIST)(lambda items: all(map(concrete, items)))
script("prim::min", _LIST)(lambda a, b=None: _fold("prim::min", a) if b is None else min(a, b))
script("prim::max", _LIST)(lambda a, b=None: _fold("prim::max", a) if b is None else max(a, b))
script("insert", _LIST, mutates=True)(lambda items, place, item: items.insert(_key(place), item))
script("remove", _LIST, mutates=True)(lambda items, item: items.__delitem__(_matches(items, item)[0]))
script("reverse", _LIST, mutates=True)(list.reverse)
script("clear", first_is(list, dict), mutates=True)(lambda container: container.clear())
script("Delete", mutates=True)(lambda container, key: container.__delitem__(_key(key)))
script("dict")(lambda pairs=(): dict(pairs))
script("keys", _DICT)(list)
script("values", _DICT)(lambda table: list(table.values()))
script("items", _DICT)(lambda table: list(table.items()))
script("get", _DICT)(lambda table, key, default=None: table.get(_key(key), default))
script("__contains__", _DICT)(lambda container, key: _key(key) in container)
script("setdefault", _DICT, mutates=True)(lambda table, key, default: table.setdefault(_key(key), default))
script("update", _DICT, mutates=True)(dict.update)
script("prim::rangelist")(lambda count: list(range(concrete(count))))
script("_size_if_not_equal")(lambda size, other: None if concrete(_equality(size, other)) else size)
