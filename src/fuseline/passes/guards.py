"""Guard elimination: moves each guard up to its value's definition, then removes those that must pass."""

from __future__ import annotations

from collections import ChainMap

from fuseline.ir.alias import AliasAnalysis
from fuseline.ir.effects import GUARD, may_write
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.ir.proofs import Prover, is_lowered_gradient, unguarded
from fuseline.ir.types import Type, contradicts, refine


def eliminate_guards(graph: Graph) -> None:
    """The graph accepts and refuses the same calls afterwards, except that a gradient's guards are always tested."""
    if graph.only_primitives:
        _remove_settled_conditions(graph)
        return
    aliases = AliasAnalysis(graph)
    _hoist(graph, aliases)
    _remove_dominated(graph, aliases, ChainMap())
    prover = Prover(graph, aliases)
    for node in prover.walk():
        if node.kind == GUARD and prover.follows_from_producer(node.inputs[0], node.output.type):
            value, type = unguarded(node.output), node.output.type
            value.type = type if contradicts(type, value.type) else refine(type, value.type)
            _remove(node, node.inputs[0])


def _remove(guard: Node, replacement: Value) -> None:
    guard.output.replace_uses(replacement)
    guard.erase()


def _remove_settled_conditions(graph: Graph) -> None:
    """Lowering puts its guards at the entry, so all that is left is to drop those that are true or stated twice."""
    settled = {1}
    for node in graph.nodes:
        if node.kind == "fsl::guard":
            if node.attrs["condition"] in settled:
                node.erase()
            settled.add(node.attrs["condition"])


def _hoist(block: Block, aliases: AliasAnalysis) -> None:
    """Inner blocks go first, so that a guard that leaves one goes on up this one, and one sweep is a fixed point."""
    for node in block.nodes:
        for body in node.bodies:
            _hoist(body, aliases)
        if is_lowered_gradient(node):
            _leave_gradient(node)
    writers: list[Node] = []
    # Guards gather in runs, each after a node that is not one. `block.end` stands for the top of the block.
    head_of: dict[Node, Node] = {}
    tail_of: dict[Node, Node] = {}
    in_run: dict[tuple[Node, Value, Type], Value] = {}
    for node in block.nodes:
        if node.kind != GUARD:
            if may_write(node):
                writers.append(node)
            continue
        (value,) = node.inputs
        head = head_of.get(value.node, value.node) if value.node and value.node.block is block else block.end
        for writer in reversed(writers) if aliases.has_writers(value) else ():
            if head is not block.end and not head.is_before(writer):
                break
            if aliases.may_write(writer, value):
                head = writer
        neighbour = in_run.setdefault((head, unguarded(value), node.output.type), node.output)
        if neighbour is node.output:
            node.insert_after(tail_of.get(head, head))
            head_of[node], tail_of[head] = head, node
        else:
            _remove(node, neighbour)


def _leave_gradient(branch: Node) -> None:
    block = branch.blocks[0]
    for node in block.nodes:
        if node.kind != GUARD:
            break
        if node.inputs[0].block is not block:
            node.insert_before(branch)


def _remove_dominated(block: Block, aliases: AliasAnalysis, passed: ChainMap[tuple[Value, Type], Value]) -> None:
    for node in block.nodes:
        for body in node.bodies:
            _remove_dominated(body, aliases, passed.new_child())
        if node.kind == GUARD and not aliases.has_writers(node.inputs[0]):
            earlier = passed.setdefault((unguarded(node.output), node.output.type), node.output)
            if earlier is not node.output:
                _remove(node, earlier)
