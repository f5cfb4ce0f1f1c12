"""Groups: nodes that hold a subgraph. Wrap a node as one, merge nodes into it, unmerge it, and name it.

Nodes are moved, not copied, and a value that is used outside a group stays the same object throughout.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence

from fuseline.errors import GraphError
from fuseline.ir.alias import AliasAnalysis, Footprint
from fuseline.ir.constants import PRIMITIVE_CONSTANT, is_constant
from fuseline.ir.effects import is_pure, may_write, with_contents
from fuseline.ir.graph import RETURN, Block, Graph, Node, Value, nodes_between
from fuseline.ir.printer import describe
from fuseline.ir.sealed import is_array

FUSION_GROUP = "prim::FusionGroup"
_HASH_LENGTH = 8


def wrap(node: Node, kind: str = FUSION_GROUP, aliases: AliasAnalysis | None = None) -> Node:
    """Put `node` into a new group, which takes its place, and return the group."""
    _block_of(node)
    group = Node(kind, origin=node.origin)
    group.subgraph = Graph()
    if aliases:
        aliases.absorb(node, group)
    group.insert_after(node)
    _absorb(node, group, True, aliases)
    return group


def merge(node: Node, group: Node, aliases: AliasAnalysis | None = None) -> Node:
    """Move `node`, from the same block, into `group`, and return the group. A group of its kind is dissolved.

    The earlier of the two sinks to the later, and the nodes between that depend on it move to just after the group.
    If that cannot be done, raise `GraphError` and change nothing.
    """
    subgraph = _subgraph_of(group)
    if is_constant(node) and node.block in (None, subgraph):
        return group  # The constant was cloned into the group with its last user, and then erased.
    followers = _plan_merge(node, group, aliases)
    if isinstance(followers, str):
        raise GraphError(f"cannot merge {describe(node)} into {describe(group)}: {followers}")
    if aliases:
        aliases.absorb(node, group)  # First, since it refuses an analysis that is out of date.
    is_producer = node.is_before(group)
    if not is_producer:
        group.insert_before(node)
    _absorb(node, group, is_producer, aliases)
    for follower in reversed(followers):
        follower.insert_after(group)
    if node.subgraph and node.kind == group.kind:
        unmerge(node, aliases)
    return group


def can_merge(node: Node, group: Node, aliases: AliasAnalysis | None = None) -> bool:
    """Whether `merge` would succeed."""
    return not isinstance(_plan_merge(node, group, aliases), str)


def unmerge(group: Node, aliases: AliasAnalysis | None = None) -> list[Node]:
    """Replace a group by its nodes, and return them. No value is new, so `aliases` stays up to date."""
    subgraph = _subgraph_of(group)
    _block_of(group)
    if (len(subgraph.inputs), len(subgraph.outputs)) != (len(group.inputs), len(group.outputs)):
        raise GraphError(f"cannot unmerge {describe(group)}: its inputs and results do not match its subgraph's")
    nodes = list(subgraph.nodes)
    for node in nodes:
        node.insert_before(group)
    for parameter, argument in zip(subgraph.inputs, group.inputs, strict=True):
        parameter.replace_uses(argument)
    unclaimed = {value for node in nodes for value in node.outputs}
    for position, outer in enumerate(group.outputs):
        inner = subgraph.outputs[position]
        if inner in unclaimed:
            unclaimed.remove(inner)
            _take_place(outer, inner)
            outer.name = outer.name or inner.name
            inner.replace_uses(outer)
        else:
            outer.replace_uses(inner)
    subgraph.outputs = group.outputs = ()
    group.erase()
    return nodes


def group_name(group: Node, max_length: int = 40, prefix: str = "fused") -> str:
    """An identifier such as `fused_mul_add_relu`. One that is too long is cut, and ends in a hash of the whole."""
    _subgraph_of(group)
    if max_length < 1:
        raise GraphError(f"a group's name needs a max_length of at least 1, not {max_length}")
    nodes = [node for node in with_contents(group) if not node.subgraph and not is_constant(node)]
    nodes = [node for node in nodes if not node.kind.startswith("prim::")] or nodes
    words = [re.sub(r"\W", "_", node.kind.rpartition("::")[2]) for node in nodes]
    name = "_".join([prefix, *words] if prefix else words)
    if len(name) <= max_length:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:_HASH_LENGTH]
    kept = max_length - _HASH_LENGTH - 1
    return f"{name[:kept]}_{digest}" if kept > 0 else f"_{digest}"[:max_length]


def _block_of(node: Node) -> Block:
    if node.block is None or node.kind == RETURN:
        raise GraphError(f"{describe(node)} is not a node of a graph")
    return node.block


def _subgraph_of(group: Node) -> Graph:
    if group.subgraph is None:
        raise GraphError(f"{describe(group)} is not a group; make one with wrap")
    return group.subgraph


def _plan_merge(node: Node, group: Node, aliases: AliasAnalysis | None) -> list[Node] | str:
    """The nodes between the two that must come after the merged group, or the reason why there can be no such group."""
    _subgraph_of(group)
    block = _block_of(group)
    if node is group:
        return "they are the same node"
    if node.block is not block or node is block.end:
        return "they are not in the same block"
    first, last = (node, group) if node.is_before(group) else (group, node)
    if first.next is last:
        return []
    if aliases:
        footprint = aliases.footprint(first)
        free = not footprint.ordered and not aliases.is_written(footprint)
    else:
        free = block.only_primitives and is_pure(first)
    if free and not _is_used_before(first, last, block):
        return []
    between = list(nodes_between(first, last))
    if aliases is None and any(map(may_write, (first, *between, last))):
        aliases = AliasAnalysis(block.graph)
    return _followers(first, between, last, aliases)


def _is_used_before(node: Node, limit: Node, block: Block) -> bool:
    users = (use.node.ancestor_in(block) for value in node.outputs for use in value.uses)
    return any(user and user.is_before(limit) for user in users)


def _followers(first: Node, between: Sequence[Node], last: Node, aliases: AliasAnalysis | None) -> list[Node] | str:
    footprint_of = aliases.footprint if aliases else Footprint.of_order
    followers: list[Node] = []
    results = set(first.outputs)
    own, following = footprint_of(first), Footprint()
    causes: dict[Value, str] = {}
    for node in between:
        footprint = footprint_of(node)
        used = node.dependencies()
        cause = next((causes[value] for value in used if value in causes), None)
        if not results.isdisjoint(used):
            cause = f"that would make a cycle through {describe(node)}"
        elif not cause and (conflict := own.conflict(footprint) or following.conflict(footprint)):
            cause = f"{conflict}, at {describe(node)}"
        if cause:
            followers.append(node)
            following.add(footprint)
            causes.update(dict.fromkeys(node.outputs, cause))
    for value in last.dependencies():
        if value in causes:
            return causes[value]
    footprint = footprint_of(last)
    for node in followers:
        if conflict := footprint_of(node).conflict(footprint):
            return f"{conflict}, at {describe(node)}"
    return followers


def _take_place(value: Value, old: Value) -> None:
    """Put `value` in place of `old` among the results of the node that makes `old`."""
    assert old.node
    value.node = old.node
    old.node.outputs = tuple(value if output is old else output for output in old.node.outputs)


def _copy_of(value: Value, aliases: AliasAnalysis | None, block: Block | None = None) -> Value:
    copy = block.add_input(value.type, value.name) if block else Value(value.type, value.name)
    if aliases:
        aliases.share(copy, value)
    return copy


def _absorb(node: Node, group: Node, at_start: bool, aliases: AliasAnalysis | None) -> None:
    subgraph = _subgraph_of(group)
    used = dict.fromkeys(node.dependencies())
    inside = dict(zip(group.inputs, subgraph.inputs, strict=True))
    inside.update(zip(group.outputs, subgraph.outputs, strict=True))
    arguments = list(group.inputs)
    node.insert_before(subgraph.end.next if at_start else subgraph.end)
    for value in used:
        if value not in inside:
            if _is_cloned(value.node):
                inside[value] = _clone(value, node, subgraph, aliases)
            else:
                inside[value] = _copy_of(value, aliases, subgraph)
                arguments.append(value)
    _rename_inputs(node, inside)
    for value in used:
        if value.node and _is_cloned(value.node) and not value.use_count:
            value.node.erase()

    kept = list(zip(arguments, subgraph.inputs, strict=True))
    group.set_inputs(value for value, _ in kept if value.node is not node)
    subgraph.inputs = tuple(parameter for value, parameter in kept if value.node is not node)
    fed = [(parameter, node.outputs.index(value)) for value, parameter in kept if value.node is node]

    results = [(outer, inner) for outer, inner in zip(group.outputs, subgraph.outputs, strict=True) if outer.use_count]
    for outer in node.outputs:
        if outer.use_count:
            inner = _copy_of(outer, aliases)
            _take_place(inner, outer)
            outer.node = group
            results.append((outer, inner))
    group.outputs = tuple(outer for outer, _ in results)
    subgraph.outputs = [inner for _, inner in results]
    for parameter, position in fed:
        parameter.replace_uses(node.outputs[position])
    if not subgraph.only_primitives:
        group.insert_before(group.next)  # Stays in place, but updates `only_primitives` around the group.


def _rename_inputs(node: Node, renamed: dict[Value, Value]) -> None:
    node.set_inputs([renamed.get(value, value) for value in node.inputs])
    for block in node.blocks:
        for inner in (*block.nodes, block.end):
            _rename_inputs(inner, renamed)


def _is_cloned(node: Node | None) -> bool:
    """Whether a node is a constant that groups keep a copy of. A primitive's weights are passed by pointer instead."""
    if node is None or node.kind != PRIMITIVE_CONSTANT:
        return is_constant(node)
    value = node.attrs.get("value")
    return is_array(value) and value.size == 1


def _clone(constant: Value, user: Node, subgraph: Graph, aliases: AliasAnalysis | None) -> Value:
    assert constant.node
    attrs = constant.node.attrs
    for node in subgraph.nodes:
        same = node.kind == constant.node.kind and node.attrs.keys() == attrs.keys()
        same = same and (node.output.name, node.output.type) == (constant.name, constant.type)
        if same and all(node.attrs[key] is value for key, value in attrs.items()):
            return (node if node.is_before(user) else node.insert_before(user)).output
    clone = constant.node.copy({}).insert_before(user).output
    if aliases:
        aliases.share(clone, constant)
    return clone
