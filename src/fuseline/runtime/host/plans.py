"""Which of a block's nodes the host runs itself, and which are partitions.

A partition is compiled for the structure of the containers that it is given. That suits a model, but not a search or
a decoder, whose lists and objects change at every step. The plan of such a block becomes **host-led**: the host runs
every node that touches a container, and the partitions between those nodes take only tensors and numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fuseline.ir import registry
from fuseline.ir.effects import IF, LOOP
from fuseline.ir.graph import Block, Node, Value
from fuseline.ir.objects import Device, Item, ScriptFunction, ScriptObject, members
from fuseline.lower import calling
from fuseline.lower.evaluator import CALLS, STRUCTURAL, Env, has_body, is_constant
from fuseline.lower.replan import CannotLower, KeepsChanging
from fuseline.runtime.host.forms import has_data, has_objects
from fuseline.runtime.host.partition import JOINS, Partition

_GLUE = ("prim::GetAttr", "prim::ListConstruct", "prim::ListUnpack", "aten::size")


class Plan:
    """A block's nodes, and the partition that starts at each position.

    alone: the positions of the nodes that the host runs itself.
    cuts: the other positions that no partition may cross.
    runs: how often the block has been interpreted since its plan, or that of a block inside it, last changed.
    code: the block as a Python function, once its plan has settled.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = [node for node in nodes if not is_constant(node)]
        self.alone: frozenset[int] = frozenset()
        self.cuts: frozenset[int] = frozenset()
        self.partitions: dict[int, Partition] = {}
        self.is_host_led = False
        self.runs = 0
        self.code: Callable[..., list[Item]] | None = None
        self.parameters: Sequence[Value] = ()  # Of `code`.

    def next_cut(self, start: int, stop: int) -> int:
        return min((place for place in self.alone | self.cuts if start < place < stop), default=stop)


def handles_containers(node: Node) -> bool:
    operator = registry.operator_of(node)
    return has_body(node) or (node.kind not in _GLUE and (node.kind in STRUCTURAL or bool(operator and operator.host)))


def should_lead(partition: Partition, refusal: CannotLower) -> bool:
    """Whether a partition that has failed shows already that its containers will keep changing."""
    node = partition.nodes[refusal.position]
    if has_objects(partition.latest_form) or isinstance(refusal.cause, KeepsChanging):
        return True
    if node.block is None or node.block.owner is None or node.block.owner.kind != LOOP:
        return False
    return handles_containers(node) and (has_data(partition.latest_form) or node.kind == "aten::append")


def host_led_run(nodes: Sequence[Node], env: Env) -> int:
    """How many of these nodes the next partition of a host-led plan takes. With none, the host runs the first."""
    if _needs_no_native_code(nodes[0], [_known(value, env) for value in nodes[0].inputs]):
        return 0
    made: Env = {}  # `env` may still have these from an earlier iteration.
    for place, node in enumerate(nodes):
        used = (value for value in (*node.inputs, *node.captures()) if not is_constant(value.node))
        operands = [made[value] if value in made else env.get(value) for value in used]
        made.update(dict.fromkeys(node.outputs))
        if node.kind == "prim::GetAttr" and operands and isinstance(operands[0], ScriptObject):
            made[node.output] = operands[0].attributes.get(node.attrs["name"])
        opens_operands = node.kind in _GLUE or (handles_containers(node) and node.kind not in JOINS)
        if opens_operands and any(map(_is_container, operands)):
            return place
    return len(nodes)


def bodies_of(node: Node, env: Env) -> Sequence[Block]:
    """A node's blocks, or the graph that it is about to call."""
    target = _known(node.inputs[0], env) if node.kind in CALLS else None
    if isinstance(target, ScriptObject):
        target = target.script_class.methods.get(node.attrs.get("name", ""))
    return [target.graph] if isinstance(target, ScriptFunction) else node.bodies


def _known(value: Value, env: Env) -> Item:
    return value.node.attrs.get("value") if value.node and is_constant(value.node) else env.get(value)


def _is_container(value: Item) -> bool:
    if isinstance(value, ScriptObject):
        return not value.script_class.is_module
    if isinstance(value, tuple):
        return any(map(_is_container, value))
    return isinstance(value, (list, dict, str)) and not isinstance(value, Device)


def _holds_tensors(value: Item) -> bool:
    return isinstance(value, (np.ndarray, ScriptObject)) or any(map(_holds_tensors, members(value)))


def _needs_no_native_code(node: Node, args: list[Item]) -> bool:
    if node.kind in CALLS:
        return not any(map(_holds_tensors, args))
    if node.kind in STRUCTURAL:
        return node.kind in (IF, "prim::GetAttr", "prim::SetAttr")
    operator = calling.operator_for(node, args)
    overload = operator.host_overload(args) if operator else None
    return overload is not None and not overload.computes
