"""How one of onnxruntime's operators is declared, and how it refuses what it does not handle."""

from __future__ import annotations

from collections.abc import Callable

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ops.aten.indexing import not_negative
from fuseline.ops.onnx.define import Definition, onnx
from fuseline.trace import Tensor


def microsoft(name: str) -> Callable[[Definition], Definition]:
    return onnx(f"com.microsoft::{name}")


def refuse(**features: object) -> None:
    """Refuse, by name, each input that is given and each attribute or output that is switched on."""
    if used := [f"'{name}'" for name, value in features.items() if isinstance(value, Tensor) or value]:
        raise UnsupportedError(f"{' and '.join(used)} {'is' if len(used) == 1 else 'are'} not supported")


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    """A negative id is out of range here. It does not count from the end, as it does in Gather."""
    return t.gather(table, [not_negative(ids)])
