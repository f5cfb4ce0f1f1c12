"""TorchScript's values that Python has no type for. Numbers, strings, lists, tuples, dicts and None are Python's."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from fuseline.ir.graph import Graph
from fuseline.ir.types import Type

Item: TypeAlias = Any  # Whatever a value of a source graph holds, on the host or while it is lowered.


class Device(str):
    """Every device means the CPU, so a model saved on a GPU runs as it is."""


CPU = Device("cpu")


class Uninitialized:
    """What a variable holds on a path that never reads it."""


UNINITIALIZED = Uninitialized()


@dataclass(frozen=True)
class EnumMember:
    enum: str
    name: str
    value: Item

    def __str__(self) -> str:
        return f"{self.enum}.{self.name}"


@dataclass(eq=False, repr=False)
class ScriptFunction:
    """A function or method. Its graph is built when first needed, and a method's takes the object first.

    `variants` caches its copies with autocast applied, keyed by the autocast state.
    """

    name: str
    parameters: tuple[str, ...]
    build: Callable[[], Graph]
    defaults: dict[str, Item] = field(default_factory=dict)
    returns: Type | None = None
    variants: dict[tuple[str, str], ScriptFunction] = field(default_factory=dict, init=False)

    @functools.cached_property
    def graph(self) -> Graph:
        return self.build()

    def __repr__(self) -> str:
        return f"<Function {self.name}>"


@dataclass(eq=False, repr=False)
class ScriptClass:
    """`constants` are its `Final` attributes, and lists such as `__parameters__`."""

    name: str
    is_module: bool = True
    methods: dict[str, ScriptFunction] = field(default_factory=dict)
    attribute_types: dict[str, Type] = field(default_factory=dict)
    constants: dict[str, Item] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Class {self.name}>"


@dataclass(eq=False, repr=False)
class ScriptObject:
    script_class: ScriptClass
    attributes: dict[str, Item] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{self.script_class.name} object>"


@functools.cache
def named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Result", fields, rename=True)


def like(container: Item, members: list[Item]) -> Item:
    """A list, tuple or named tuple of the same kind as `container`."""
    if isinstance(container, list):
        return members
    return type(container)(*members) if hasattr(container, "_fields") else tuple(members)


def members(value: Item) -> Iterable[Item]:
    if isinstance(value, (dict, ScriptObject)):
        return (value if isinstance(value, dict) else value.attributes).values()
    return value if isinstance(value, (list, tuple)) else ()


def map_leaves(value: Item, change: Callable[[Item], Item]) -> Item:
    if isinstance(value, (list, tuple)):
        return like(value, [map_leaves(item, change) for item in value])
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    return change(value)


def memory_owner(array: Item) -> Item:
    while getattr(array, "base", None) is not None:
        array = array.base
    return array
