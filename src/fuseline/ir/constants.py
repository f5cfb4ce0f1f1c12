"""Constant nodes, and the values that attributes hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fuseline.errors import GraphError
from fuseline.ir.graph import Node
from fuseline.ir.sealed import is_array, opened
from fuseline.ir.types import BOOLEAN, FLOAT, INT, NONE, STRING, ListType, NamedType, TensorType, TupleType, Type

CONSTANT = "prim::Constant"
ONNX_CONSTANT = "onnx::Constant"
PRIMITIVE_CONSTANT = "fsl::constant"

_SCALAR_TYPES = {bool: BOOLEAN, int: INT, float: FLOAT, complex: NamedType("complex"), str: STRING, type(None): NONE}


@dataclass(frozen=True, eq=False)
class Opaque:
    """An attribute that IR text names but does not give, such as `<Tensor>`. It equals only itself."""

    text: str


def is_constant(node: Node | None) -> bool:
    if node is not None and node.kind == ONNX_CONSTANT:
        return "value" in node.attrs
    return node is not None and node.kind in (CONSTANT, PRIMITIVE_CONSTANT)


def is_elided(node: Node) -> bool:
    """Whether `node` is a constant whose value the text left out."""
    return is_constant(node) and isinstance(node.attrs.get("value"), Opaque)


def type_of_constant(value: Any) -> Type | None:
    if is_array(value):
        return TensorType(value.dtype, value.shape)
    if isinstance(value, list):
        element = type_of_constant(value[0]) if value else INT
        return ListType(TensorType() if isinstance(element, TensorType) else element) if element else None
    if isinstance(value, tuple):
        elements = [type_of_constant(item) for item in value]
        return TupleType(tuple(filter(None, elements))) if all(elements) else None
    return _SCALAR_TYPES.get(type(value))


def make_constant(value: Any) -> Node:
    """A `prim::Constant` that is in no block yet."""
    type = type_of_constant(value)
    if type is None:
        raise GraphError(f"{value!r} is neither a value of the graph nor a constant that the IR can hold")
    return Node(CONSTANT, (), [type], {} if value is None else {"value": value})


def same_attribute(a: Any, b: Any) -> bool:
    """Whether two attributes mean the same. NaN equals NaN, a list equals a tuple, and 1 is not 1.0."""
    if a is b:
        return True
    a, b = opened(a), opened(b)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(same_attribute, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return a.hex() == b.hex()
    if any(isinstance(a, kind) != isinstance(b, kind) for kind in (float, np.ndarray, np.dtype)):
        return False
    return bool(a == b)
