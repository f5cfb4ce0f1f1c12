"""Finding loops that can run at the same time, such as the two directions of a recurrent layer."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from fuseline.ir.graph import Graph, Node, nodes_between
from fuseline.ir.sealed import is_array
from fuseline.passes.backend import Backend
from fuseline.passes.groups import BESIDE, FUSED
from fuseline.prims.control import LOOP
from fuseline.prims.sources import constant_of, contents_of

_PLAIN = FUSED, "fsl::constant", "fsl::reshape"
_USABLE_SHARE_OF_L2 = 0.85


def pair_loops(graph: Graph, backend: Backend[Any]) -> None:
    waiting: dict[Hashable, Node] = {}
    for loop in list(graph.walk()) if backend.threads > 1 else ():
        if loop.kind == LOOP and _is_plain(loop) and not _fits_only_if_shared(loop, backend):
            first = waiting.pop(likeness := _likeness(loop), None)
            if first is not None and _bring_together(first, loop):
                loop.attrs = loop.attrs | {BESIDE: True}
            else:
                waiting[likeness] = loop


def _is_plain(loop: Node) -> bool:
    """It runs to its limit, and only calls kernels."""
    body = loop.blocks[0]
    conditions = map(constant_of, (loop.inputs[1], body.outputs[0]))
    is_counted = all(condition is not None and condition.all() for condition in conditions)
    return is_counted and not loop.attrs["symbols"] and all(node.kind in _PLAIN for node in body.nodes)


def _fits_only_if_shared(loop: Node, backend: Backend[Any]) -> bool:
    """Whether a step's weights overflow one core's cache, but stay in the caches of threads that divide them."""
    arrays = filter(is_array, map(contents_of, {x for node in loop.blocks[0].nodes for x in node.inputs}))
    room = _USABLE_SHARE_OF_L2 * backend.target.l2_bytes
    return room < sum(array.nbytes for array in arrays) <= room * backend.threads


def _likeness(loop: Node) -> Hashable:
    """Loops that have this in common take about as long, so that neither thread is left waiting."""
    groups = [node for node in loop.blocks[0].nodes if node.subgraph is not None]
    operands = frozenset(x.type for group in groups for x in group.inputs if x.shape)
    limit = loop.inputs[0] if (count := constant_of(loop.inputs[0])) is None else count.item()
    return loop.block, limit, tuple(group.output.type for group in groups), operands


def _bring_together(first: Node, second: Node) -> bool:
    """Move `first` to just before `second`, and what needs it to after, unless `second` needs it too."""
    results, users = set(first.outputs), []
    for node in (*nodes_between(first, second), second):
        if not results.isdisjoint((*node.inputs, *node.captures())):
            if node.kind not in _PLAIN:
                return False
            results.update(node.outputs)
            users.append(node)
    first.insert_before(second)
    for node in reversed(users):
        node.insert_after(second)
    return True
