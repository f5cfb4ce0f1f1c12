"""How an operator whose attributes are its weights is declared, and what the definitions share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.types import FLOAT32, FLOAT64, DType
from fuseline.ops.onnx.define import onnx
from fuseline.ops.strings.define import ML, Builder, built
from fuseline.prims.define import Array
from fuseline.trace import Tensor

Floats: TypeAlias = Sequence[float]
Transform: TypeAlias = Callable[[Tensor], Tensor]
Classify: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]

BUILDERS: dict[str, Callable[..., Any]] = {}


def ml(name: str) -> Callable[[Builder], Builder]:
    """Register a builder, which checks the attributes and gives the function of the inputs.

    A model's builders are also called when it is loaded, so that a malformed one is refused then.
    """

    def declare(build: Builder) -> Builder:
        kind = name if "::" in name else ML + name
        BUILDERS[kind] = build
        onnx(kind)(lambda *inputs, node, **attrs: built(build, node)(*inputs))
        return build

    return declare


def table(name: str, values: Floats | Array, *shape: int) -> Array:
    """An attribute as float32. One size may be -1, but it must not come to 0."""
    count, known = len(values), abs(int(np.prod(shape)))
    if count != known and (-1 not in shape or not count or not known or count % known):
        raise OperandError(f"{name} has {count} values, but needs {'a multiple of ' * (-1 in shape)}{known}")
    return np.asarray(values, FLOAT32).reshape(shape)


def as_rows(x: Tensor, dtype: DType = FLOAT32, features: int | None = None) -> Tensor:
    """A matrix, with a row for each sample. A vector is one sample."""
    if x.rank not in (1, 2):
        raise OperandError(f"its input must have rank 1 or 2, not {x.rank}")
    x = t.cast(x if x.rank == 2 else x[None], dtype)
    if features is None:
        return x
    t.require(dims.equal(x.shape[1], features), "it takes {} features, but was given {}", features, x.shape[1])
    return t.assume_shape(x, (x.shape[0], features))


def precision_of(x: Tensor) -> DType:
    return FLOAT64 if x.dtype == FLOAT64 else FLOAT32
