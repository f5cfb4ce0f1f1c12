"""How a script operator is declared, and how a call finds its overload."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

import fuseline.ops.aten  # noqa: F401  # Its operators are registered first, and the overloads here join them.
from fuseline import trace as t
from fuseline.ir import registry
from fuseline.ir.dims import Dim, Expr
from fuseline.ir.objects import Item
from fuseline.ir.types import BOOL
from fuseline.trace.views import Number, TorchTensor

Definition = TypeVar("Definition", bound=Callable[..., Any])
Condition: TypeAlias = Callable[[Sequence[Item]], bool]

TENSORS = (np.ndarray, TorchTensor)
NUMBERS = (int, float, complex, Expr, Number)


def first_is(*types: type) -> Condition:
    return lambda args: bool(args) and isinstance(args[0], types)


def all_numbers(args: Sequence[Item]) -> bool:
    return bool(args) and all(isinstance(x, NUMBERS) for x in args)


def script(names: str, when: Condition = lambda args: True, **declared: bool) -> Callable[[Definition], Definition]:
    """Add a function as an overload of each of the names. One without a domain is in `aten`.

    `declared` are the fields of `registry.HostOverload`.
    """

    def declare(function: Definition) -> Definition:
        for name in names.split():
            kind = name if "::" in name else f"aten::{name}"
            registry.add_host_overload(kind, registry.HostOverload(function, when, **declared))
        return function

    return declare


def find(kind: str, args: Sequence[Item]) -> registry.HostOverload | None:
    operator = registry.find(kind)
    return operator.host_overload(args) if operator else None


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
