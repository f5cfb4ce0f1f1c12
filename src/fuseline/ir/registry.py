"""The one table of operators, keyed by kind (`domain::name`) and version."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from fuseline.ir.graph import Node
from fuseline.ir.types import Type

VERSION = "opset"  # The attribute in which a node of a versioned domain states its version.
TORCH_DOMAINS = ("aten::", "prim::", "prims::", "torchvision::")


@dataclass(frozen=True)
class Effects:
    """What an operator does besides computing fresh results. The default is a pure operator."""

    aliases: tuple[int, ...] = ()  # Inputs whose memory the results may share or contain.
    writes: tuple[int, ...] = ()  # Inputs that it changes in place.
    ordered: bool = False  # It raises, draws random numbers or binds a symbol, so it is neither removed nor reordered.
    stores: tuple[int, ...] = ()  # Containers whose members it changes, perhaps to its other inputs.
    keeps_types: bool = False  # Its writes change elements only, never sizes or strides.


PURE = Effects()


@dataclass(frozen=True)
class Operator:
    """All that the compiler knows of an operator.

    `infer` gives a node's result types from its inputs and attributes, or None where they do not settle them.
    `evaluate` is a primitive's NumPy reference, and `lower` a source operator's or composite's definition over
    primitives. Both take the inputs by position and the attributes by name.
    """

    kind: str
    since: int = 0
    effects: Effects = PURE
    infer: Callable[[Node], Sequence[Type] | None] | None = None
    evaluate: Callable[..., Any] | None = None
    lower: Callable[..., Any] | None = None
    commutative: bool = False
    refine: Callable[[Node], Effects] | None = None  # A node's effects, where they depend on its overload.
    members: Callable[[Node], Sequence[Type] | None] | None = None  # As `infer`, for the members of a list result.


_OPERATORS: dict[str, list[Operator]] = {}

# The modules that register each domain's operators. They lie above this package, and are imported when first needed.
_MODULES = {
    "fsl": ("fuseline.prims", "fuseline.ops.composites"),
    "aten": ("fuseline.ops.aten",),
    "prim": ("fuseline.ops.aten",),
    "torchvision": ("fuseline.ops.aten",),
    "onnx": ("fuseline.ops.onnx", "fuseline.ops.microsoft"),
    "com.microsoft": ("fuseline.ops.microsoft",),
    "caffe2": ("fuseline.ops.caffe2",),
}


@cache
def _load(module: str) -> None:
    if importlib.util.find_spec(module):
        importlib.import_module(module)


def _versions(kind: str) -> Sequence[Operator]:
    if kind not in _OPERATORS:
        for module in _MODULES.get(kind.partition("::")[0], ()):
            _load(module)
            if kind in _OPERATORS:
                break
    return _OPERATORS.get(kind, ())


def register(operator: Operator) -> Operator:
    versions = _OPERATORS.setdefault(operator.kind, [])
    if any(other.since == operator.since for other in versions):
        raise ValueError(f"{operator.kind} is already registered for version {operator.since}")
    versions.append(operator)
    versions.sort(key=lambda other: -other.since)
    return operator


def find(kind: str, version: int | None = None) -> Operator | None:
    """The definition of `kind` that holds at `version`, by default the newest."""
    for operator in _versions(kind):
        if version is None or operator.since <= version:
            return operator
    return None


def operator_of(node: Node) -> Operator | None:
    return find(node.kind, node.attrs.get(VERSION))


def operators() -> list[Operator]:
    """Every operator registered so far."""
    return [operator for versions in _OPERATORS.values() for operator in versions]
