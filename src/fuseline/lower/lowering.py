"""Evaluates source nodes under a trace: tensors become primitives, and all else is worked out on the spot."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fuseline import trace as t
from fuseline.errors import FuselineError, UnsupportedError
from fuseline.ir import registry
from fuseline.ir.graph import Block, Node, Origin
from fuseline.ir.registry import TORCH_DOMAINS
from fuseline.lower import rows
from fuseline.lower.control import ControlFlow
from fuseline.lower.evaluator import Env, Evaluator, as_results, locate, run_overload
from fuseline.lower.state import Slot, State, members
from fuseline.ops import script
from fuseline.ops.aten.arguments import map_tensors, split_keywords, tensors_in
from fuseline.ops.script.tensors import strides_of
from fuseline.ops.script.upgrades import is_outdated, upgrade
from fuseline.ops.script.values import Item, ScriptObject, like
from fuseline.trace import views

_GROWS = ("aten::append", "aten::extend", "aten::add_")
_SEE_STRIDES = ("stride", "contiguous", "storage_offset", "Guard", "upsample_nearest")


class Lowering(Evaluator):
    """One attempt at a partition.

    slots: the value of each changing attribute that the partition was given or has assigned.
    missing: changing attributes that it read but was not given, for which it must be lowered again.
    constants: by identity, the host's array or container that each lifted constant stands for.
    is_stale: whether it folded an attribute that turned out to change.
    sees_layout: whether its inputs' strides can affect its results.
    """

    def __init__(self, state: State, not_native: set[Node]) -> None:
        self.state = state
        self.slots: dict[Slot, Item] = {}
        self.assigned: dict[Slot, None] = {}
        self.missing: dict[Slot, None] = {}
        self.constants: dict[int, Item] = {}
        self.weights: list[tuple[views.TorchTensor, Item]] = []
        self.sees_layout = self.computes = self.is_stale = False
        self.control = ControlFlow(self, not_native)
        self._trace = t.current()
        self._lifted: dict[int, Item] = {}
        self._homes: dict[int, tuple[Item, Block | None]] = {}  # Where each container was made. None is the host.

    def lift(self, value: Item) -> Item:
        """A value of the host as a constant."""
        if not isinstance(value, (np.ndarray, list, tuple, dict)):
            return value
        if id(value) not in self._lifted:
            if isinstance(value, np.ndarray):
                with self._trace.at(self._trace.graph.end):
                    strides = None if value.flags.c_contiguous else strides_of(value)
                    lifted: Item = views.wrap(t.constant(views.as_pairs(value)), strides, value.dtype.kind == "c")
                self.weights.append((lifted, value))
            elif isinstance(value, dict):
                lifted = {key: self.lift(item) for key, item in value.items()}
            else:
                lifted = like(value, [self.lift(item) for item in value])
            self._lifted[id(value)], self.constants[id(lifted)] = lifted, value
            self.settle(lifted, None)
        return self._lifted[id(value)]

    def settle(self, value: Item, home: Block | None) -> None:
        """Record where the containers in `value` were made, unless that is known."""
        if isinstance(value, (list, dict, ScriptObject)):
            if id(value) in self._homes or id(value) in self.state.fixed:
                return
            self._homes[id(value)] = value, home
        for member in members(value):
            self.settle(member, home)

    def home_of(self, container: Item) -> Block | None:
        return self._homes.get(id(container), (None, None))[1]

    def run_block(self, block: Block, env: Env) -> list[Item]:
        for node in block.nodes:
            self.run_node(node, env)
        return [self.value(value, env) for value in block.outputs]

    def read(self, slot: Slot, owner: ScriptObject | None) -> Item:
        if owner is None:
            if type(slot.get()) is list and not any(isinstance(item, np.ndarray) for item in slot.get()):
                literal = list(slot.get())
                self.settle(literal, self._trace.cursor.block)
                return literal
            self.state.adopt(slot.get())
        elif id(owner) not in self.state.fixed:
            return slot.get()
        if slot in self.slots:
            return self.slots[slot]
        if not self.state.fold(slot):
            self.missing[slot] = None
        return self.lift(slot.get())

    def assign(self, slot: Slot, owner: ScriptObject, value: Item) -> None:
        if id(owner) not in self.state.fixed:
            self._require_local(owner)
            slot.holder[slot.name] = value
            return
        if self._trace.cursor.block is not self._trace.graph:
            raise t.IrregularControlFlow("a branch or loop that depends on data assigns an attribute")
        self.is_stale |= self.state.will_assign(slot)
        self.slots[slot], self.assigned[slot] = value, None

    def branch(self, node: Node, condition: Item, env: Env) -> Sequence[Item]:
        self._trace.origin = Origin(node.kind, *_place(node))
        return self.control.branch(node, condition, env)

    def loop(self, node: Node, limit: Item, proceed: Item, carried: list[Item], env: Env) -> Sequence[Item]:
        return self.control.loop(node, limit, proceed, carried, env)

    def operate(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        self._trace.origin = node.origin if node.origin.operator else Origin(node.kind, *_place(node))
        self.sees_layout = self.sees_layout or any(word in node.kind for word in _SEE_STRIDES)
        try:
            result = self._operate(node, args)
        except FuselineError as error:
            self.control.explain(error, tensors_in(args))
            locate(error, node)
            raise
        self.settle(result, self._trace.cursor.block)
        return as_results(node, result)

    def _operate(self, node: Node, args: list[Item]) -> Item:
        if node.kind in _GROWS and type(args[0]) is list:
            if self.control.append(args[0], args[1:] if node.kind == "aten::append" else args[1]):
                return args[0]
        elif node.kind == "aten::unbind" or any(map(rows.has_rows, args)):
            if node.kind == "aten::reverse":
                self._require_local(args[0])
            result = rows.operate(node.kind, *split_keywords(node, args))
            if result is not NotImplemented:
                self.computes = True
                return result
            args = [self._expanded(item) if rows.has_rows(item) else item for item in args]
        overload = script.find(node.kind, args)
        if overload is None:
            return self._lower_tensor_operator(node, args)
        if overload.host_only:
            raise UnsupportedError("it runs on the host")
        if overload.mutates:
            self._require_local(args[0])
        self.computes |= overload.computes
        return run_overload(overload, node, args)

    def _expanded(self, items: list[Item]) -> list[Item]:
        """A list from outside this block is left as it is, since the members made here are private to the block."""
        if self.home_of(items) is not self._trace.cursor.block:
            items = list(items)
            self.settle(items, None)
        rows.expand(items)
        return items

    def _require_local(self, container: Item) -> None:
        if self.home_of(container) is not self._trace.cursor.block:
            raise t.IrregularControlFlow("it changes a container that was made elsewhere")

    def _lower_tensor_operator(self, node: Node, args: list[Item]) -> Item:
        operator = registry.operator_of(node)
        if operator is None or operator.lower is None:
            raise UnsupportedError(f"{node.kind} is not supported")
        self.computes = True
        args, kwargs = split_keywords(node, args)
        if not node.kind.startswith(TORCH_DOMAINS):
            attrs = {name: value for name, value in node.attrs.items() if name != registry.VERSION}
            results = operator.lower(*map_tensors(args, lambda x: x.content), **attrs)
            return map_tensors(results, views.wrap)
        if registry.VERSION in node.attrs and is_outdated(node.kind, node.attrs[registry.VERSION]):
            args, kwargs = upgrade(node.kind, args, kwargs)
        if node.kind == "prim::ConstantChunk":
            chunks = operator.lower(*args, **node.attrs)
            return chunks[0] if len(node.outputs) == 1 else chunks
        operands = [(x.base, x.base.content) for x in tensors_in([args, list(kwargs.values())])]
        result = operator.lower(*args, **kwargs)
        self.sees_layout |= any(base.content is not before for base, before in operands)
        return result


def _place(node: Node) -> tuple[str, str]:
    return node.origin.scope, node.origin.location
