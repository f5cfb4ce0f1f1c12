"""How an ONNX operator is declared, and what the definitions share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import registry
from fuseline.ir.dims import Dim, Expr
from fuseline.ops.onnx.halves import in_float32
from fuseline.trace import Tensor

BLOCK_NAMES = "block_names"  # The attribute that names a node's blocks, unless they are If's branches or a `body`.

Ints: TypeAlias = Sequence[int]
Definition = TypeVar("Definition", bound=Callable[..., Any])
Choice = TypeVar("Choice")


def onnx(name: str, since: int = 0, effects: registry.Effects = registry.PURE) -> Callable[[Definition], Definition]:
    """Register an operator from opset `since` on. Its keyword parameters are its attributes, under ONNX's names."""

    def declare(definition: Definition) -> Definition:
        kind = name if "::" in name else f"onnx::{name}"
        lower = in_float32(definition) if effects == registry.PURE else definition  # A draw must be traced only once.
        registry.register(registry.Operator(kind, since, effects, lower=lower))
        return definition

    return declare


def on_host_too(name: str, since: int = 0) -> Callable[[Definition], Definition]:
    """As `onnx`, for an operator that the host interpreter can also run, with arrays for tensors."""

    def declare(definition: Definition) -> Definition:
        lower = in_float32(definition)
        host = (registry.HostOverload(lower, takes_rows=True),)
        registry.register(registry.Operator(f"onnx::{name}", since, lower=lower, host=host))
        return definition

    return declare


def operand(value: Any) -> Any:
    """A size, a bool or an array, as a tensor under a trace and as an array on the host."""
    if not t.is_tracing():
        return np.asarray(value)
    return t.from_dims(value) if isinstance(value, Expr) else t.constant(value)


def pick(attribute: str, value: str, choices: Mapping[str, Choice]) -> Choice:
    if value not in choices:
        raise OperandError(f"{attribute} is '{value}', but must be one of {', '.join(choices)}")
    return choices[value]


def ints(given: Tensor | Ints | None) -> tuple[int, ...] | None:
    """Axes or the like, which older opsets give as an attribute and newer ones as an input."""
    return None if given is None else t.to_ints(given) if isinstance(given, Tensor) else tuple(given)


def scalar(x: Tensor) -> Tensor:
    """Exporters write a scalar operand with shape () or (1,)."""
    return t.reshape(x, ())


def size_of(x: Tensor) -> Dim:
    return t.to_dims(scalar(x))[0]


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A scalar or vector, shaped to broadcast along `axis` of a tensor of `rank`."""
    return t.reshape(x, [x.size, *[1] * (rank - 1 - t.normalize_axis(axis, rank))])
