"""A node's result types, from its operator's rule or from the structure of the graph."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir.constants import CONSTANT, is_elided, make_constant
from fuseline.ir.graph import PRIMITIVE, Node, Value
from fuseline.ir.registry import operator_of
from fuseline.ir.types import (
    BOOL,
    BOOLEAN,
    FLOAT,
    FLOAT64,
    INT,
    INT64,
    NONE,
    TENSOR,
    DType,
    ListType,
    NamedType,
    TensorType,
    TupleType,
    Type,
)

UNDEFINED = TensorType(undefined=True)
_DTYPES: dict[Type, DType] = {INT: INT64, FLOAT: FLOAT64, BOOLEAN: BOOL}
_QUERIES = {
    **dict.fromkeys(("aten::size", "aten::stride", "aten::dim", "aten::numel", "aten::len", "aten::Int"), INT),
    "aten::Float": FLOAT,
    "aten::Bool": BOOLEAN,
    "prim::dtype": INT,
    "prim::device": NamedType("Device"),
}


def infer_types(node: Node) -> Sequence[Type] | None:
    """The types that follow from a node's inputs and attributes, or None where they do not settle them."""
    match node.kind, [value.type for value in node.inputs]:
        case "prim::TupleConstruct", elements:
            return [TupleType(tuple(elements))]
        case "prim::TupleUnpack", [TupleType(members)]:
            return members
        case "prim::ListConstruct", [first, *_] if node.outputs and node.outputs[0].type == TENSOR:
            return [ListType(TENSOR if isinstance(first, TensorType) else first)]
        case "prim::ListUnpack", [ListType(element)]:
            return _unpacked(node) or [element] * len(node.outputs)
        case "prim::NumToTensor", [number] if number in _DTYPES:
            return [TensorType(_DTYPES[number], (), (), False, "cpu")]
        case "prim::AutogradZero", []:
            return [UNDEFINED]
        case "prim::AutogradAdd", [TensorType() as a, TensorType() as b]:
            if a.undefined or b.undefined:
                return [b if a.undefined else a]
            return infer_types(Node("aten::add", [Value(a), Value(b), make_constant(1).output], [TENSOR]))
        case "aten::_grad_sum_to_size", [TensorType() as gradient, sizes]:
            return [gradient] if sizes == NONE else _summed_to_size(gradient, node.inputs[1].node)
    operator = None if node.kind == CONSTANT or node.subgraph else operator_of(node)
    if operator is None or operator.infer is None:
        return None
    if node.kind.startswith(PRIMITIVE):
        return None if is_elided(node) else _primitive_types(node, operator.infer)
    try:
        return operator.infer(node)
    except UnsupportedError:
        return None


def _unpacked(node: Node) -> Sequence[Type] | None:
    """The members of a list that only `node` uses, so that nothing can have changed it."""
    (items,) = node.inputs
    operator = operator_of(items.node) if items.node and items.use_count == 1 else None
    members = operator.members(items.node) if items.node and operator and operator.members else None
    return members if members and len(members) == len(node.outputs) else None


def query_type(node: Node) -> Type | None:
    """The result type of an operator that gives no tensor, such as `aten::size`."""
    match node.kind, [value.type for value in node.inputs]:
        case "aten::size" | "aten::stride", [_]:
            return ListType(INT)
        case "aten::__getitem__", [ListType(element), _]:
            return element
        case "aten::add" | "aten::sub" | "aten::mul" | "aten::floordiv", [a, b] if {a, b} <= {INT, FLOAT}:
            return FLOAT if FLOAT in (a, b) else INT
    return _QUERIES.get(node.kind)


def _primitive_types(node: Node, rule: Callable[[Node], Sequence[Type] | None]) -> Sequence[Type] | None:
    """A primitive's type rule assumes well-formed inputs, which a node in hand-written IR text may not have."""
    for value in node.inputs:
        type = value.type
        if not isinstance(type, TensorType) or type.dtype is None or type.shape is None or None in type.shape:
            raise OperandError(f"a primitive's input needs a complete tensor type, and {value} has none")
    try:
        return rule(node)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise OperandError(f"its inputs or attributes do not fit the primitive: {error}") from error


def _summed_to_size(gradient: TensorType, sizes: Node | None) -> list[Type] | None:
    if sizes and sizes.kind == "prim::ListConstruct":
        parts = [value.node for value in sizes.inputs]
        shape = [part.attrs.get("value") if part and part.kind == CONSTANT else None for part in parts]
    elif sizes and sizes.kind == CONSTANT:
        if "value" not in sizes.attrs:
            return [gradient]
        shape = sizes.attrs["value"]
    else:
        return None
    known = [size for size in shape if isinstance(size, int)]
    if len(known) < len(shape) or gradient.shape is None or None in gradient.shape:
        return None
    if gradient.shape == tuple(known):
        return [gradient]
    strides = tuple(math.prod(max(size, 1) for size in known[axis + 1 :]) for axis in range(len(known)))
    dtype = None if gradient.dtype is None or gradient.dtype.kind in "biu" else gradient.dtype  # A sum widens those.
    return [dataclasses.replace(gradient, dtype=dtype, shape=tuple(known), strides=strides)]
