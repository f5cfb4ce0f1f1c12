"""Common-subexpression elimination."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from fuseline.ir import registry
from fuseline.ir.constants import PRIMITIVE_CONSTANT
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.ir.sealed import ask, is_array, peeked
from fuseline.ir.types import INT8, INT32, UINT8
from fuseline.prims.control import is_ordered
from fuseline.prims.sources import contents_of
from fuseline.weights.questions import have_one_identity, identity

_ZERO_POINTS = INT8, UINT8, INT32


def merge_duplicates(graph: Graph) -> None:
    """Replace each pure node by an earlier one that computes the same, in its own block or one around it.

    Nothing moves up, since a node must stay after whatever binds the symbols in its attributes and types.
    A single small integer stays, and only counts as equal. Zero points agree by chance, and other weights' would not.
    """
    _merge_in(graph, {}, {})


def _merge_in(block: Block, visible: dict[Hashable, Node], equals: dict[Value, Value]) -> None:
    own = []
    for node in block.nodes:
        for inner in node.blocks:
            _merge_in(inner, visible, equals)
        if node.bodies or is_ordered(node):
            continue
        key = _key(node, equals)
        first = visible.setdefault(key, node)
        if first is node:
            own.append(key)
            continue
        if node.kind == PRIMITIVE_CONSTANT:
            if node.attrs["value"].size == 1 and node.output.dtype in _ZERO_POINTS:
                equals[node.output] = first.output
                continue
            _note_equal(node.output, first.output)
        if node.inputs != first.inputs:
            is_swapped = _operands(node, equals) != _operands(first, equals)
            for ours, theirs in zip(node.inputs, first.inputs[:: -1 if is_swapped else 1], strict=True):
                _note_equal(ours, theirs)
        for value, original in zip(node.outputs, first.outputs, strict=True):
            value.replace_uses(original)
        node.erase()
    for key in own:
        del visible[key]


def _note_equal(first: Value, second: Value) -> None:
    """Weights that take the place of these constants must be equal too."""
    if contents_of(first) is not contents_of(second):
        ask(have_one_identity, contents_of(first), contents_of(second))


def _operands(node: Node, equals: dict[Value, Value]) -> tuple[Value, ...]:
    return tuple(map(equals.get, node.inputs, node.inputs)) if equals else node.inputs


def _key(node: Node, equals: dict[Value, Value]) -> Hashable:
    operator = registry.operator_of(node) if len(node.inputs) > 1 else None
    operands = _operands(node, equals)
    inputs = frozenset(operands) if operator and operator.commutative else operands
    return node.kind, inputs, frozenset([(name, _attribute_key(value)) for name, value in node.attrs.items()])


def _attribute_key(value: Any) -> Hashable:
    if is_array(value):
        return identity(peeked(value))
    if isinstance(value, (tuple, list)):
        return tuple([item if type(item) is int else _attribute_key(item) for item in value])
    return value.hex() if isinstance(value, float) else value  # 0.0 and -0.0 differ.
