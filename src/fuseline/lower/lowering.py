"""Evaluates source nodes under a trace: tensors become primitives, and all else is worked out on the spot."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from fuseline import trace as t
from fuseline.errors import FuselineError, UnsupportedError
from fuseline.ir import registry
from fuseline.ir.custom import Operators
from fuseline.ir.dims import Dim, Symbol
from fuseline.ir.graph import Block, Node, nodes_between
from fuseline.ir.objects import Item, ScriptObject, like
from fuseline.ir.quantized import any_quantized
from fuseline.ir.types import TensorType
from fuseline.lower import calling, loops
from fuseline.lower.control import ControlFlow
from fuseline.lower.evaluator import Body, Branch, Env, Evaluator, Stacks
from fuseline.lower.homes import Homes
from fuseline.lower.layers import in_layer
from fuseline.lower.primitives import is_plain_primitive, lower_primitive, resolve_sizes
from fuseline.lower.replan import History
from fuseline.lower.state import Slot, State
from fuseline.trace import rows, views
from fuseline.trace.views import map_tensors, tensors_in

_GROWS = ("aten::append", "aten::extend", "aten::add_")
_IDENTITY_TESTS = ("aten::__is__", "aten::__isnot__")
_COMPARISONS = ("aten::eq", "aten::ne", "aten::__contains__")
_TO_TEXT = ("aten::str", "aten::chr", "aten::bin", "aten::oct", "aten::hex")


def lower(
    graph: Block,
    inputs: Sequence[Item],
    history: History | None = None,
    keep_origin: bool = False,
    operators: Operators | None = None,
) -> list[Item]:
    """The results of a functional graph. With `keep_origin`, it is the body of the operator being lowered."""
    return Lowering(State(), history or History(), True, keep_origin, operators).enter(graph, inputs, {})


class Lowering(Evaluator):
    """One attempt at a graph or a partition.

    slots: the value of each changing attribute that the partition was given or has assigned.
    missing: changing attributes that it read but was not given, for which it must be lowered again.
    constants: by identity, the host's array or container that each lifted constant stands for.
    weights: each lifted array, as its tensor and itself.
    compared: the pairs of tensors that `is` has compared.
    computes: whether it has met any work for native code.
    is_stale: whether it folded an attribute that turned out to change.
    """

    def __init__(
        self,
        state: State,
        history: History,
        is_functional: bool = False,
        keep_origin: bool = False,
        operators: Operators | None = None,
    ) -> None:
        self.state, self.is_functional, self.operators = state, is_functional, operators or Operators()
        self.slots: dict[Slot, Item] = {}
        self.assigned: dict[Slot, None] = {}
        self.missing: dict[Slot, None] = {}
        self.constants: dict[int, Item] = {}
        self.weights: list[tuple[views.TorchTensor, Item]] = []
        self.compared: list[Sequence[Item]] = []
        self.computes = self.is_stale = False
        self.homes = Homes(state)
        self.control = ControlFlow(self.homes, history, is_functional)
        self._history, self._keep_origin = history, keep_origin
        self._trace = t.current()
        self._lifted: dict[int, Item] = {}
        self._fixing: set[Node] = set()
        self._stated_sizes: dict[Symbol, Dim] = {}  # What the symbols in IR text's types are in this call.

    def lift(self, value: Item) -> Item:
        """A value of the host as a constant."""
        if not isinstance(value, (np.ndarray, list, tuple, dict)):
            return value
        if id(value) not in self._lifted:
            if isinstance(value, np.ndarray):
                with self._trace.at(self._trace.graph.end):
                    strides = None if value.flags.c_contiguous else views.array_strides(value)
                    lifted: Item = views.wrap(t.constant(views.as_pairs(value)), strides, value.dtype.kind == "c")
                self.weights.append((lifted, value))
            elif isinstance(value, dict):
                lifted = {key: self.lift(item) for key, item in value.items()}
            else:
                lifted = like(value, [self.lift(item) for item in value])
            self._lifted[id(value)], self.constants[id(lifted)] = lifted, value
            self.homes.settle(lifted, None)
        return self._lifted[id(value)]

    def enter(self, block: Block, args: Sequence[Item], env: Env) -> list[Item]:
        for value, x in zip(block.inputs, args, strict=False):
            if isinstance(value.type, TensorType) and isinstance(x, t.Tensor):
                pairs = zip(value.type.shape or (), x.shape, strict=False)
                self._stated_sizes.update((stated, size) for stated, size in pairs if isinstance(stated, Symbol))
        return super().enter(block, args, env)

    def run_block(self, block: Block, env: Env) -> list[Item]:
        for node in block.nodes:
            self.run_node(node, env)
        return [self.value(value, env) for value in block.outputs]

    def run_node(self, node: Node, env: Env) -> None:
        origin = None if self._keep_origin else calling.origin_of(node)
        if origin and self.state.layers:
            origin = in_layer(origin, node, env, self.state.layers, self._trace.origin)
        with self._trace.at(origin=origin):
            super().run_node(node, env)

    def call_custom(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        from fuseline.lower.custom import lower_call

        args = [self._expanded(item) if rows.has_rows(item) else item for item in args]
        results = lower_call(self.operators, node, args, env, self.is_functional)
        self.computes = True
        return results

    def onnx_constant(self, node: Node) -> Item:
        return self.operate(node, [], {})[0]

    def has_attribute(self, owner: ScriptObject, name: str) -> bool:
        """A `__setstate__` may read what it has just assigned, which the object gains only after the partition."""
        return name in owner.attributes or Slot(owner.attributes, name) in self.slots

    def read(self, slot: Slot, owner: ScriptObject | None) -> Item:
        if owner is None:
            if type(slot.get()) is list and not any(isinstance(item, np.ndarray) for item in slot.get()):
                literal = list(slot.get())
                self.homes.settle(literal, self._trace.cursor.block)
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
            self.homes.require_local(owner)
            slot.holder[slot.name] = value
            return
        if self._trace.cursor.block is not self._trace.graph:
            raise t.IrregularControlFlow("a branch or loop that depends on data assigns an attribute")
        self.is_stale |= self.state.will_assign(slot)
        self.slots[slot], self.assigned[slot] = value, None

    def branch(self, node: Node, env: Env, condition: Item, if_true: Branch, if_false: Branch) -> Sequence[Item]:
        return self.control.branch(node, env, condition, if_true, if_false)

    def loop(
        self, node: Node, env: Env, limit: Item, proceed: Item, carried: Sequence[Item], body: Body
    ) -> tuple[Sequence[Item], Stacks]:
        return loops.lower_loop(self.control, node, env, limit, proceed, carried, body)

    def operate(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        try:
            results = self._torch_operator(node, args) if calling.is_torch(node) else self._operator(node, args, env)
        except FuselineError as error:
            if isinstance(error, t.IrregularControlFlow) and not self.is_functional:
                self.control.give_up_sealed(tensors_in(args))
            if not self._keep_origin:
                calling.locate(error, node)
            raise
        for result in results:
            self.homes.settle(result, self._trace.cursor.block)
        return results

    def _operator(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        """An operator on plain tensors: one of ONNX's, a composite or a primitive."""
        operator = registry.operator_of(node)
        if operator is None or not (operator.lower or is_plain_primitive(node)):
            raise UnsupportedError("the operator is not supported")
        if not self.is_functional:
            args = map_tensors(args, lambda x: x.content)
        last, guards = self._trace.cursor.previous, len(self._trace.guards)
        stated = resolve_sizes(node, self._stated_sizes) if node.kind.startswith("fsl::") else node
        results = self.apply(operator.lower or lower_primitive, stated, args, env)
        self.computes |= not operator.host or self._trace.cursor.previous is not last
        takes_sequences = node.kind == "onnx::SequenceMap" or (operator.host and not node.blocks)
        if takes_sequences and len(self._trace.guards) > guards and any(type(x) is list for x in (*args, *results)):
            self._history.fix_length(node, tuple(itertools.islice(self._trace.guards, guards, None)))
        return results if self.is_functional else map_tensors(results, views.wrap)

    def _torch_operator(self, node: Node, args: list[Item]) -> Sequence[Item]:
        operator = calling.operator_for(node, args)
        if operator is None:
            remedy = " on quantised operands. Leave this layer in float" if any_quantized(args) else ""
            raise UnsupportedError(f"{node.kind} is not supported{remedy}")
        if node.kind in _IDENTITY_TESTS and all(isinstance(x, views.TorchTensor) for x in args):
            self.compared.append(args)
        if node.kind in _GROWS and type(args[0]) is list:
            if self.control.append(args[0], args[1:] if node.kind == "aten::append" else args[1]):
                return calling.as_results(node, args[0])
        elif any(map(rows.has_rows, args)) and not ((found := operator.host_overload(args)) and found.takes_rows):
            args = [self._expanded(item) if rows.has_rows(item) else item for item in args]
        if overload := operator.host_overload(args):
            if overload.host_only:
                raise UnsupportedError("it runs on the host")
            if overload.mutates:
                self.homes.require_local(args[0])
            self.computes |= overload.computes
            last = self._trace.prologue_end
            results = calling.script_overload(overload, node, args)
            if self._trace.prologue_end is not last and not overload.computes:
                self._note_fixed_values(node, args, last)
            return results
        if operator.lower is None:
            raise UnsupportedError(f"{node.kind} is not supported")
        self.computes = True
        operands = [(x.base, x.base.content) for x in tensors_in(args)]
        results = calling.torch_operator(operator.lower, node, args)
        # A write may or may not reach other tensors, as the strides made a reshape a view or a copy.
        self._trace.sees_strides |= any(base.content is not before for base, before in operands)
        return results

    def _note_fixed_values(self, node: Node, args: list[Item], last_guard: Node) -> None:
        """An index, a key or a number to sort or format has been compiled in. A node counts once in each lowering."""
        is_on_container = type(args[0]) in (list, dict, str) or node.kind in _TO_TEXT
        guards_only_its_answer = node.kind in _COMPARISONS and type(args[0]) is list
        if is_on_container and not guards_only_its_answer and node not in self._fixing:
            self._fixing.add(node)
            added = nodes_between(last_guard, self._trace.prologue_end.next)
            self._history.fix_length(node, tuple(str(guard.attrs) for guard in added))

    def _expanded(self, items: list[Item]) -> list[Item]:
        """A list from outside this block is left as it is, since the members made here are private to the block."""
        if not self.homes.is_local(items):
            items = list(items)
            self.homes.settle(items, None)
        items[:] = rows.expanded(items)
        return items
