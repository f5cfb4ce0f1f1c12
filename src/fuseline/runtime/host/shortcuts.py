"""Python's own functions for the commonest operators on the host, by kind and the exact types of the arguments.

Each gives what the operator's definition in `ops/script/` does. That also serves sizes that are symbols, which makes it
several times slower.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from fuseline.ir.objects import Item
from fuseline.ops.script.define import find
from fuseline.ops.script.numbers import wrapped
from fuseline.ops.script.string_methods import byte_at, joined, length, sliced

SHORTCUTS: dict[tuple[Any, ...], Callable[..., Item]] = {}

_KEYS = (int, str, float, bool)
_LIMITS = ((int,), (int, int), (type(None), int))
_MIXED = ((float, float), (int, float), (float, int))


def _add(kind: str, function: Callable[..., Item], signatures: Iterable[tuple[type, ...]]) -> None:
    SHORTCUTS.update({(kind if "::" in kind else f"aten::{kind}", *types): function for types in signatures})


def _add_where_defined(name: str, function: Callable[..., Item], signatures: Iterable[tuple[type, ...]]) -> None:
    """Where Python raises, the operator's own definition gives an infinity or NaN."""

    def compute(*args: Item) -> Item:
        try:
            return function(*args)
        except (ArithmeticError, ValueError):
            overload = find(f"aten::{name}", args)
            assert overload is not None
            return overload.function(*args)

    _add(name, compute, signatures)


_add_where_defined("div", operator.truediv, _MIXED)
_add_where_defined("div", lambda a, b: float(a) / b, [(int, int)])
_add_where_defined("pow", math.pow, [*_MIXED, (int, int)])
for _name in ("sqrt", "exp", "log", "log1p", "tanh"):
    _add_where_defined(_name, getattr(math, _name), [(int,), (float,)])
_add("prim::abs", abs, [(float,)])
_add("add", lambda a, b: c if -(2**63) <= (c := a + b) < 2**63 else wrapped(c), [(int, int)])
_add("sub", lambda a, b: c if -(2**63) <= (c := a - b) < 2**63 else wrapped(c), [(int, int)])
_add("mul", lambda a, b: c if -(2**63) <= (c := a * b) < 2**63 else wrapped(c), [(int, int)])
_add("add", operator.add, [*_MIXED, (list, list)])
_add("add", lambda a, b: a + b if b.isascii() else joined(a, b), [(str, str)])
_add("sub", operator.sub, _MIXED)
_add("mul", operator.mul, _MIXED)
_add("neg", operator.neg, [(float,)])
_add("remainder", operator.mod, [(int, int)])
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _add(_name, getattr(operator, _name), [(int, int), (float, float)])
_add("eq", operator.eq, [(str, str)])
_add("ne", operator.ne, [(str, str)])
_add("prim::min", lambda a, b: a if a < b else b, [(int, int), (float, float)])
_add("prim::max", lambda a, b: a if a > b else b, [(int, int), (float, float)])
_add("floordiv", lambda a, b: a // b if b != -1 else wrapped(-a), [(int, int)])
_add("__not__", operator.not_, [(bool,)])
_add("__and__", operator.and_, [(bool, bool)])
_add("__or__", operator.or_, [(bool, bool)])
_add("Float", float, [(int,), (float,)])
_add("Bool", bool, [(int,), (float,), (bool,)])
_add("__range_length", lambda *limits: len(range(*limits)), [(int, int, int)])
_add("__getitem__", operator.getitem, [(list, int), *((dict, key) for key in _KEYS)])
_add("__getitem__", lambda text, place: text[place] if text.isascii() else byte_at(text, place), [(str, int)])
_add("len", lambda text: len(text) if text.isascii() else length(text), [(str,)])
_add("prim::TupleIndex", operator.getitem, [(tuple, int)])
_add("__contains__", operator.contains, [(list, int), (list, str), *((dict, key) for key in _KEYS)])
_add("slice", lambda items, start, end=None: items[start:end], [(list, *limits) for limits in _LIMITS])
_add(
    "slice",
    lambda text, start, end=None: text[start:end] if text.isascii() else sliced(text, start, end),
    [(str, *limits) for limits in _LIMITS],
)
for _key, _default in itertools.product(_KEYS, (int, float, str, bool)):
    _add("get", dict.get, [(dict, _key), (dict, _key, _default)])

# For a node whose result is not used, whatever its last argument is.
STATEMENTS: dict[tuple[Any, ...], Callable[..., None]] = {
    ("aten::append", list): list.append,
    ("aten::_set_item", list, int): operator.setitem,
    **{("aten::_set_item", dict, key): operator.setitem for key in _KEYS},
}
