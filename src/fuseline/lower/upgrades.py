"""Operators whose meaning has changed, as an archive of an older format version meant them."""

from __future__ import annotations

from fuseline.ir.objects import Item
from fuseline.ir.types import BOOL, FLOAT32, INTEGERS
from fuseline.trace import Tensor

# The last version with the old meaning.
_LAST_OLD = {"aten::div": 3, "aten::div_": 3, "aten::full": 4, "aten::linspace": 7, "aten::logspace": 8}
_OLD_STEPS = 100


def is_outdated(kind: str, version: int) -> bool:
    return version <= _LAST_OLD.get(kind, -1)


def _is_integral(x: Item) -> bool:
    return x.dtype in INTEGERS or x.dtype == BOOL if isinstance(x, Tensor) else not isinstance(x, (float, complex))


def upgrade(kind: str, args: list[Item], kwargs: dict[str, Item]) -> tuple[list[Item], dict[str, Item]]:
    """The arguments that give today's operator its old meaning."""
    if kind in ("aten::div", "aten::div_"):
        if len(args) == 2 and "rounding_mode" not in kwargs and all(map(_is_integral, args)):
            return args, {**kwargs, "rounding_mode": "trunc"}
    elif kind == "aten::full":
        if len(args) == 2 and kwargs.get("dtype") is None and "out" not in kwargs:
            return args, {**kwargs, "dtype": FLOAT32}
    elif "steps" not in kwargs and (len(args) < 3 or args[2] is None):
        return [*args[:2], _OLD_STEPS, *args[3:]], kwargs
    return args, kwargs
