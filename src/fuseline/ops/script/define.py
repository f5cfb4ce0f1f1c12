"""How a script operator is declared, and how a call finds its overload."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fuseline import trace as t
from fuseline.ir import registry
from fuseline.ir.dims import Dim, Expr
from fuseline.ir.types import BOOL
from fuseline.ops.script.values import Item
from fuseline.trace.views import Number, TorchTensor

Definition = TypeVar("Definition", bound=Callable[..., Any])
Condition: TypeAlias = Callable[[Sequence[Item]], bool]

TENSORS = (np.ndarray, TorchTensor)
NUMBERS = (int, float, complex, Expr, Number)


@dataclass(frozen=True)
class Overload:
    """One function of an operator, and what `script` declares of it.

    mutates: it changes its first argument.
    takes_node: the node comes before its arguments.
    host_only: it has an effect that must happen on every call, so it is never lowered.
    computes: it makes tensors, so it is always lowered.
    """

    function: Callable[..., Any]
    applies: Condition
    mutates: bool = False
    takes_node: bool = False
    host_only: bool = False
    computes: bool = False


_OVERLOADS: dict[str, list[Overload]] = {}


def first_is(*types: type) -> Condition:
    return lambda args: bool(args) and isinstance(args[0], types)


def all_numbers(args: Sequence[Item]) -> bool:
    return bool(args) and all(isinstance(x, NUMBERS) for x in args)


def script(names: str, when: Condition = lambda args: True, **declared: bool) -> Callable[[Definition], Definition]:
    """Add a function as an overload of each of the names. One without a domain is in `aten`."""

    def declare(function: Definition) -> Definition:
        for name in names.split():
            kind = name if "::" in name else f"aten::{name}"
            _OVERLOADS.setdefault(kind, []).append(Overload(function, when, **declared))
        return function

    return declare


def find(kind: str, args: Sequence[Item]) -> Overload | None:
    for overload in _OVERLOADS.get(kind, ()):
        if overload.applies(args):
            return overload
    return None


def is_defined(kind: str) -> bool:
    return kind in _OVERLOADS


def aten(name: str, *args: Item, **kwargs: Item) -> Item:
    """Lower a tensor operator."""
    operator = registry.find(f"aten::{name}")
    assert operator is not None and operator.lower is not None, name
    return operator.lower(*args, **kwargs)


def concrete(x: Item) -> Item:
    """A number's value in this call, under a guard where it is symbolic. Anything else is left as it is."""
    if isinstance(x, Expr):
        return t.specialize(x)
    return t.to_array(x).item() if isinstance(x, Number) else x


def truth(condition: Dim) -> bool | Number:
    """A condition on sizes: decided now, under a guard, unless it depends on computed data."""
    if not isinstance(condition, Expr):
        return bool(condition)
    answer = t.holds(condition)
    return Number(t.cast(t.from_dims(condition), BOOL).value) if answer is None else answer
