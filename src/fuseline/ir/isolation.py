"""Whether nodes can be replaced by a function that writes nothing and gives fresh results, as a custom operator is."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from fuseline.ir.alias import AliasAnalysis, is_mutable
from fuseline.ir.constants import is_constant
from fuseline.ir.effects import all_within, may_write
from fuseline.ir.graph import Block, Node, Value, nodes_between


def visible_sharing(
    nodes: Sequence[Node], results: Sequence[Value], aliases: AliasAnalysis, replacement: Sequence[Node] = ()
) -> str | None:
    """How the rest of the graph would notice such a replacement, if it would.

    `nodes` are of one block, in order. The nodes of the `replacement` may already stand among them.
    """
    block, made = nodes[-1].block, {value for node in nodes for value in node.outputs}
    assert block is not None

    def is_written_later(value: Value) -> bool:
        if not aliases.has_writers(value) or block is not block.graph:  # In a loop, earlier is also later.
            return aliases.has_writers(value)
        return any(may_write(node) and aliases.may_write(node, value) for node in nodes_between(nodes[-1], block.end))

    constants = (inner.output for inner in all_within(nodes) if is_constant(inner))
    operands = dict.fromkeys(value for node in nodes for value in node.dependencies() if value not in made)
    for value in filter(aliases.has_writers, (*operands, *constants)):
        if any(aliases.may_write(node, value) for node in nodes):
            problem = f"it writes to {value}"
        elif any(aliases.may_alias(result, value) for result in results) and is_written_later(value):
            problem = f"it gives a view of {value}, which is then written"
        elif value not in operands:
            return f"it holds {value}, which the model writes to"
        else:
            continue
        if not _is_spent(value, nodes, {*nodes, *replacement}, aliases):
            return f"{problem}, and that memory is used elsewhere"
    for first, second in itertools.combinations(results, 2):
        if aliases.may_alias(first, second) and is_written_later(first):
            return f"{first} and {second} share memory, which is then written"
    return None


def _is_spent(value: Value, nodes: Sequence[Node], inside: set[Node], aliases: AliasAnalysis) -> bool:
    """Whether the block made the memory of `value`, and only `nodes` still have a use for it."""
    block = nodes[0].block
    assert block is not None
    if is_constant(value.node):
        return False
    for other in _defined_before(nodes[-1]):
        if other.node in inside or not is_mutable(other.type) or not aliases.may_alias(other, value):
            continue
        if other.node is None or other.block is not block or is_constant(other.node):
            return False
        users = (use.node.ancestor_in(block) for use in other.uses)
        if not all(user in inside or (user is not None and user.is_before(nodes[0])) for user in users):
            return False
    return True


def _defined_before(node: Node) -> Iterator[Value]:
    block: Block | None = node.block
    assert block is not None
    yield from block.inputs
    for earlier in nodes_between(block.end, node):
        yield from earlier.outputs
    if block.owner is not None:
        yield from _defined_before(block.owner)
