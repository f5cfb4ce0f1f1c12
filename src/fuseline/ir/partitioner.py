"""Carves a graph into groups for a backend."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from fuseline.ir.alias import AliasAnalysis
from fuseline.ir.constants import is_constant
from fuseline.ir.custom import RUN
from fuseline.ir.effects import GUARD
from fuseline.ir.graph import Block, Node, in_order
from fuseline.ir.isolation import visible_sharing
from fuseline.ir.surgery import FUSION_GROUP, can_merge, group_name, merge, wrap

_ATTRIBUTES = ("prim::GetAttr", "prim::SetAttr")


def partition(
    graph: Block,
    supported: Callable[[Node], bool],
    backend: Callable[[Node], object] | None = None,
    kind: str = FUSION_GROUP,
) -> list[Node]:
    """Gather connected nodes that `supported` accepts into groups, call `backend` on each group, and return them.

    Where `backend` returns a callable, that runs the group. An accepted If or Loop goes in whole; the blocks of a
    refused one are partitioned on their own. Constants are cloned into the groups that use them, and are not asked
    about. Nor are guards and a module's state, which stay outside.
    """
    aliases = None if graph.graph.only_primitives else AliasAnalysis(graph.graph)
    groups = _partition_block(graph, supported, kind, aliases)
    obstacles = [aliases and backend and visible_sharing([group], group.outputs, aliases) for group in groups]
    for group, obstacle in zip(groups, obstacles, strict=True):
        if backend is None or not callable(function := backend(group)):
            continue
        if obstacle:
            warnings.warn(f"Fuseline runs {group_name(group)} in place of the back end: {obstacle}", stacklevel=2)
        else:
            group.attrs[RUN] = function
    return groups


def _stays_outside(node: Node) -> bool:
    """A back end would test no guard, and would take a module's state for a constant."""
    touches_state = (inner.kind in _ATTRIBUTES and is_constant(inner.inputs[0].node) for inner in node.walk())
    return is_constant(node) or node.kind == GUARD or any(touches_state)


def _partition_block(
    block: Block, supported: Callable[[Node], bool], kind: str, aliases: AliasAnalysis | None
) -> list[Node]:
    accepted = [node for node in block.nodes if not _stays_outside(node) and supported(node)]
    groups: set[Node] = set()
    for node in accepted:
        producers = {value.node for value in node.dependencies() if value.node and value.node in groups}
        group = None
        for producer in reversed(in_order(producers)):
            if group is None:
                group = merge(node, producer, aliases) if can_merge(node, producer, aliases) else None
            elif can_merge(producer, group, aliases):
                # Moving the smaller into the larger keeps any one node from being moved many times.
                smaller, group = sorted((producer, group), key=_size)
                merge(smaller, group, aliases)
                groups.remove(smaller)
        groups.add(group or wrap(node, kind, aliases))
    found = []
    for node in block.nodes:
        if node in groups:
            found.append(node)
        for inner in node.blocks:
            found += _partition_block(inner, supported, kind, aliases)
    return found


def _size(group: Node) -> int:
    return sum(len(body.nodes) for body in group.bodies)
