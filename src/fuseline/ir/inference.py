"""A node's result types, from its operator's rule or from the structure of the graph."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.errors import UnsupportedError
from fuseline.ir.constants import CONSTANT
from fuseline.ir.graph import Node
from fuseline.ir.registry import operator_of
from fuseline.ir.types import TENSOR, ListType, TensorType, TupleType, Type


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
            return [element] * len(node.outputs)
    operator = None if node.kind == CONSTANT or node.subgraph else operator_of(node)
    try:
        return operator.infer(node) if operator and operator.infer else None
    except UnsupportedError:
        return None
