"""The one table of operators, keyed by kind (`domain::name`) and version."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from fuseline.ir.graph import Node
from fuseline.ir.types import Type
from fuseline.structs import frozen

VERSION = "opset"  # The attribute in which a node of a versioned domain states its version.
KEYWORDS = "keywords"  # The attribute that names a node's last inputs, where they were passed by keyword.
NEWEST_OPSET = 29
ONNX_DOMAINS = ("onnx::", "com.microsoft::", "ai.onnx")
TORCH_DOMAINS = ("aten::", "prim::", "prims::", "profiler::", "quantized::", "torchvision::")


@frozen
class Effects:
    """What an operator does besides computing fresh results. The default is a pure operator."""

    aliases: tuple[int, ...] = ()  # Inputs whose memory the results may share or contain.
    writes: tuple[int, ...] = ()  # Inputs that it changes in place.
    ordered: bool = False  # It raises, draws random numbers or binds a symbol, so it is neither removed nor reordered.
    stores: tuple[int, ...] = ()  # Containers whose members it changes, perhaps to its other inputs.
    keeps_types: bool = False  # Its writes change elements only, never sizes or strides.


PURE = Effects()


@frozen
class HostOverload:
    """A function that runs an operator on numbers, strings or containers, wherever its arguments are such.

    It serves the host interpreter, where a tensor is an array, and lowering, where it is a traced tensor. The host
    remembers what `applies` said of the arguments' types, so nothing else about its values may decide that.

    mutates: it changes its first argument.
    takes_node: the node comes before its arguments.
    takes_methods: the host's way to find an object's method comes before its arguments. Lowering gives None.
    takes_rows: a list that it is given may hold `Rows`. Any other overload gets the members one by one.
    host_only: it has an effect that must happen on every call, so it is never lowered.
    computes: it makes tensors, so it is always lowered.
    """

    function: Callable[..., Any]
    applies: Callable[[Sequence[Any]], bool] = lambda args: True
    mutates: bool = False
    takes_node: bool = False
    takes_methods: bool = False
    takes_rows: bool = False
    host_only: bool = False
    computes: bool = False


@frozen
class Operator:
    """All that the compiler knows of an operator.

    `infer` gives a node's result types from its inputs and attributes, or None where they do not settle them.
    `evaluate` is a primitive's NumPy reference, and `lower` a source operator's or composite's definition over
    primitives. Both take the inputs by position and the attributes by name. The first of `host` that applies to a
    call's arguments is used in place of `lower`.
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
    host: tuple[HostOverload, ...] = ()

    def host_overload(self, args: Sequence[Any]) -> HostOverload | None:
        for overload in self.host:
            if overload.applies(args):
                return overload
        return None


_OPERATORS: dict[str, list[Operator]] = {}

# The modules that register each domain's operators. They lie above this package, and are imported when first needed.
_MODULES = {
    "fsl": ("fuseline.prims", "fuseline.ops.composites"),
    **dict.fromkeys(("ai.onnx.preview", "ai.onnx.preview.training"), ("fuseline.ops.onnx.preview",)),
    **dict.fromkeys(("prim", "profiler", "torchvision"), ("fuseline.ops.script",)),  # It imports ops.aten.
    "aten": ("fuseline.ops.script", "fuseline.ops.quantized"),
    "quantized": ("fuseline.ops.quantized",),
    "onnx": ("fuseline.ops.onnx", "fuseline.ops.microsoft", "fuseline.ops.ml"),  # The last imports ops.strings.
    "com.microsoft": ("fuseline.ops.microsoft", "fuseline.ops.strings"),
    "ai.onnx.ml": ("fuseline.ops.ml",),
    "caffe2": ("fuseline.ops.caffe2",),
}


_import = cache(importlib.import_module)
_SETTLED: dict[str, Sequence[Operator]] = {}  # Primitives, which passes look up all the time and nothing redefines.


def _versions(kind: str) -> Sequence[Operator]:
    if (settled := _SETTLED.get(kind)) is not None:
        return settled
    for module in _MODULES.get(kind.partition("::")[0], ()):
        _import(module)
        if kind in _OPERATORS:
            break
    if kind.startswith("fsl::") and kind in _OPERATORS:
        _SETTLED[kind] = _OPERATORS[kind]
    return _OPERATORS.get(kind, ())


def register(operator: Operator) -> Operator:
    versions = _OPERATORS.setdefault(operator.kind, [])
    if any(other.since == operator.since for other in versions):
        raise ValueError(f"{operator.kind} is already registered for version {operator.since}")
    versions.append(operator)
    versions.sort(key=lambda other: -other.since)
    return operator


def add_host_overload(kind: str, overload: HostOverload) -> None:
    """Overloads with `takes_rows` are tried first, and the rest in the order of their declaration."""
    (operator,) = _OPERATORS.get(kind) or [Operator(kind)]
    overloads = (overload, *operator.host) if overload.takes_rows else (*operator.host, overload)
    _OPERATORS[kind] = [replace(operator, host=overloads)]


def find(kind: str, version: int | None = None) -> Operator | None:
    """The definition of `kind` that holds at `version`, by default the newest."""
    for operator in _versions(kind):
        if version is None or operator.since <= version:
            return operator
    return None


def operator_of(node: Node) -> Operator | None:
    return find(node.kind, node.attrs.get(VERSION))


def split_keywords(node: Node, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """One item for each input of `node`, as the arguments by position and those by name."""
    names = node.attrs.get(KEYWORDS, ())
    first = len(operands) - len(names)
    return list(operands[:first]), dict(zip(names, operands[first:], strict=True))
