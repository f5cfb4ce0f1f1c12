"""Common-subexpression elimination."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from fuseline.ir import registry
from fuseline.ir.constants import PRIMITIVE_CONSTANT
from fuseline.ir.graph import Block, Graph, Node
from fuseline.ir.sealed import ask, is_array, peeked
from fuseline.prims.control import is_ordered
from fuseline.weights.questions import have_one_identity, identity


def merge_duplicates(graph: Graph) -> None:
    """Replace each pure node by an earlier one that computes the same, in its own block or one around it.

    Nothing moves up, since a node must stay after whatever binds the symbols in its attributes and types.
    """
    _merge_in(graph, {})


def _merge_in(block: Block, visible: dict[Hashable, Node]) -> None:
    own = []
    for node in block.nodes:
        for inner in node.blocks:
            _merge_in(inner, visible)
        if node.bodies or is_ordered(node):
            continue
        key = _key(node)
        first = visible.setdefault(key, node)
        if first is node:
            own.append(key)
            continue
        if node.kind == PRIMITIVE_CONSTANT and node.attrs["value"] is not first.attrs["value"]:
            ask(have_one_identity, node.attrs["value"], first.attrs["value"])  # Other weights must be equal too.
        for value, original in zip(node.outputs, first.outputs, strict=True):
            value.replace_uses(original)
        node.erase()
    for key in own:
        del visible[key]


def _key(node: Node) -> Hashable:
    operator = registry.operator_of(node) if len(node.inputs) > 1 else None
    inputs = frozenset(node.inputs) if operator and operator.commutative else node.inputs
    return node.kind, inputs, frozenset([(name, _attribute_key(value)) for name, value in node.attrs.items()])


def _attribute_key(value: Any) -> Hashable:
    if is_array(value):
        return identity(peeked(value))
    if isinstance(value, (tuple, list)):
        return tuple([item if type(item) is int else _attribute_key(item) for item in value])
    return value.hex() if isinstance(value, float) else value  # 0.0 and -0.0 differ.
