"""Dead-code removal."""

from __future__ import annotations

from fuseline.ir import dims
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.prims.control import IF, LOOP, is_ordered


def remove_dead_code(graph: Graph) -> None:
    """Remove what neither a result nor an ordered node needs, down to single results of an `if` or a `loop`."""
    _sweep(graph, _find_live(graph))


def _find_live(graph: Graph) -> set[Node | Value]:
    live: set[Node | Value] = set()
    pending: list[Node | Value] = [*graph.outputs]
    # Ordered nodes are looked for last, when few nodes are left to ask.
    unreached = (node for node in graph.walk() if node not in live and is_ordered(node))
    while item := pending.pop() if pending else next(unreached, None):
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Node):
            pending += _needs_of_node(item)
        elif (node := item.node) is None or node.blocks:
            pending += _needs_of_value(item)
        elif node not in live:
            live.add(node)
            pending += node.inputs
    return live


def _needs_of_node(node: Node) -> list[Value]:
    if node.kind not in (IF, LOOP):
        return [*node.inputs, *(value for block in node.blocks for value in block.outputs)]
    steering = [*node.inputs[:2], node.blocks[0].outputs[0]] if node.kind == LOOP else [*node.inputs]
    # The node binds its symbols from its results' shapes, and a symbol has no use list.
    bound = set(node.attrs["symbols"])
    return steering + [x for x in node.outputs if any(dims.symbols_of(size) & bound for size in x.shape)]


def _needs_of_value(value: Value) -> list[Node | Value]:
    node = value.node
    if node is None:
        owner = value.block.owner
        is_carried = owner is not None and owner.kind == LOOP and value is not value.block.inputs[0]
        return [owner.outputs[value.block.inputs.index(value) - 1]] if owner and is_carried else []
    place = node.outputs.index(value)
    if node.kind == IF:
        return [node, *(block.outputs[place] for block in node.blocks)]
    if node.kind == LOOP:
        return [node, node.blocks[0].outputs[1 + place], *node.inputs[2 + place : 3 + place]]
    return [node]


def _sweep(block: Block, live: set[Node | Value]) -> None:
    for node in reversed(block.nodes):
        if node not in live:
            node.erase()
            node.attrs.clear()  # A node is in a cycle, so a folded weight would live until the next collection.
        elif node.kind in (IF, LOOP):
            _sweep_results(node, live)


def _sweep_results(node: Node, live: set[Node | Value]) -> None:
    dead = {place for place, value in enumerate(node.outputs) if value not in live}
    first_result = 1 if node.kind == LOOP else 0
    for block in node.blocks:
        block.outputs = [x for place, x in enumerate(block.outputs, -first_result) if place not in dead]
        _sweep(block, live)
    for place in sorted(dead, reverse=True):
        node.remove_output(place)
        if node.kind == LOOP and 2 + place < len(node.inputs):
            node.blocks[0].remove_input(1 + place)
            node.set_inputs(node.inputs[: 2 + place] + node.inputs[3 + place :])
