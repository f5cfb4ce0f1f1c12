"""How a primitive's translation to ONNX is declared, and what translations share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Block, Node
from fuseline.ir.types import DType, TensorType
from fuseline.trace import Tensor

Translation = TypeVar("Translation", bound=Callable[..., Any])

OMITTED = "omitted_inputs"  # The attribute that lists where a node leaves an optional input out.
TRANSLATIONS: dict[str, Callable[..., Any]] = {}


def translates(name: str) -> Callable[[Translation], Translation]:
    """A translation takes a `Site`, then the node's operands and attributes. It may make primitives as well as ONNX
    nodes. A composite's may give None, to have it expanded."""

    def declare(translation: Translation) -> Translation:
        TRANSLATIONS[f"fsl::{name}"] = translation
        return translation

    return declare


@dataclass(frozen=True)
class Site:
    """The node being translated."""

    node: Node
    opset: int

    def op(self, name: str, *operands: Tensor | None, **attrs: Any) -> Tensor:
        """An ONNX node whose result has this node's type."""
        return op(name, self.node.output.dtype, self.node.output.shape, *operands, **attrs)

    def need(self, opset: int, what: str) -> None:
        if self.opset < opset:
            raise UnsupportedError(f"{what} needs opset {opset} or newer")


def ops(name: str, types: Sequence[TensorType], *operands: Tensor | None, **attrs: Any) -> list[Tensor]:
    attrs[OMITTED] = [place for place, x in enumerate(operands) if x is None]
    node = t.current().insert(f"onnx::{name}", [x.value for x in operands if x is not None], types, attrs)
    return [Tensor(value) for value in node.outputs]


def op(name: str, dtype: DType, shape: Sequence[Dim], /, *operands: Tensor | None, **attrs: Any) -> Tensor:
    return ops(name, [TensorType(dtype, tuple(shape))], *operands, **attrs)[0]


def made_by(x: Tensor, *names: str) -> Node | None:
    node = x.value.node
    return node if node is not None and node.kind.removeprefix("fsl::") in names else None


def reshaped(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """A reshape that is known to fit, so it adds no check."""
    return x if x.shape == tuple(shape) else t.emit("reshape", x, shape=tuple(shape))


def are_static(*sizes: Dim) -> bool:
    return all(isinstance(size, int) for size in sizes)


def has_checks(block: Block) -> bool:
    return any(node.kind == "fsl::check" for node in block.walk())
