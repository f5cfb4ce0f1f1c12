"""A lowering that notes what each value of the source graph turns out to be."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir.constants import same_attribute
from fuseline.ir.effects import with_contents
from fuseline.ir.graph import Block, Node, Value, nodes_between
from fuseline.ir.objects import Item, ScriptObject
from fuseline.ir.types import NATIVE_DTYPES, TENSOR, ListType, TensorType, TupleType, Type, common
from fuseline.lower.control import is_tensor
from fuseline.lower.evaluator import Branch, Env
from fuseline.lower.guards import ANYTHING, number_type
from fuseline.lower.lowering import Lowering
from fuseline.lower.state import Slot
from fuseline.prims.control import is_ordered
from fuseline.runtime.profiling.stand_ins import StandIns, tensor_type
from fuseline.trace import strides, views
from fuseline.trace.context import is_prologue
from fuseline.trace.rows import Rows

VARIES = object()  # In place of a constant.
_LAYOUT_QUERIES = ("aten::stride", "aten::sym_stride", "aten::is_contiguous")


class Recorder(Lowering):
    """A block may be traced many times, so each record is what held every time.

    types: of the tensors, and of numbers and lists that the graph does not state to be so.
    known: each value as a constant, or `VARIES`.
    taken: the blocks of each branch that were traced. A branch with only one was decided.
    idle: whether a node was only ever given plain numbers and strings, as an assertion that must hold is.
    may_fail: the nodes that check something as they run, and so must stay even if their results are known.
    owners: the object of each attribute that was read.
    unknown: changing attributes that have no stand-in.
    at_entry: by identity, the stand-ins for the arguments and the state that the call starts with.
    """

    def start(self, stand_ins: StandIns) -> Recorder:
        self.types: dict[Value, Type] = {}
        self.known: dict[Value, Item] = {}
        self.taken: dict[Node, set[Block]] = defaultdict(set)
        self.idle: dict[Node, bool] = {}
        self.may_fail: set[Node] = set()
        self.owners: dict[Slot, ScriptObject] = {}
        self.unknown: set[Slot] = set()
        self.at_entry: set[int] = set()
        self._stand_ins = stand_ins
        return self

    def type_of(self, x: t.Tensor) -> TensorType:
        layout = x.strides if isinstance(x, views.TorchTensor) else strides.contiguous(x.shape)
        return tensor_type(x.dtype, x.shape, layout, self.is_functional)

    def note_types(self, values: Iterable[Value], env: Env) -> None:
        for value in values:
            if is_tensor(x := env.get(value)) and isinstance(x, t.Tensor):
                self.types[value] = common(self.types.get(value, seen := self.type_of(x)), seen)
            elif value.type in (TENSOR, ANYTHING) and (
                kind := _kind_of(x, self.is_functional)
            ):  # A reader could not tell.
                self.types[value] = kind if self.types.get(value, kind) == kind else value.type

    def forget(self, node: Node) -> None:
        """What was seen of a node that could not be lowered to its end may not hold of all its runs."""
        for inner in with_contents(node):
            self.taken.pop(inner, None)
            self.idle.pop(inner, None)
            for value in (*inner.outputs, *(value for body in inner.bodies for value in body.inputs)):
                self.types.pop(value, None)
                self.known.pop(value, None)

    def run_node(self, node: Node, env: Env) -> None:
        cursor = t.current().cursor
        last = cursor.previous
        super().run_node(node, env)
        if any(is_ordered(added) and not is_prologue(added) for added in nodes_between(last, cursor)):
            self.may_fail.add(node)
        self.note_types(node.outputs, env)
        for value in node.outputs:
            constant = _as_constant(env[value]) if value in env else VARIES
            is_same = value not in self.known or same_attribute(self.known[value], constant)
            self.known[value] = constant if is_same else VARIES

    def run_block(self, block: Block, env: Env) -> list[Item]:
        if block.owner is not None:
            self.taken[block.owner].add(block)
        self.note_types(block.inputs, env)
        return super().run_block(block, env)

    def branch(self, node: Node, env: Env, condition: Item, if_true: Branch, if_false: Branch) -> Sequence[Item]:
        if isinstance(condition, t.Tensor) and not t.known_dims(t.cast(condition, np.dtype(bool))):
            self.taken[node].update(node.blocks)
        return super().branch(node, env, condition, if_true, if_false)

    def read(self, slot: Slot, owner: ScriptObject | None) -> Item:
        if slot in self.unknown:
            raise UnsupportedError(f"attribute '{slot.name}' is not known until run time")
        if owner is not None and id(owner) in self.state.fixed:
            self.owners[slot] = owner
        return super().read(slot, owner)

    def operate(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        compared, results = len(self.compared), super().operate(node, args, env)
        lacks_strides = node.kind in _LAYOUT_QUERIES and not self._stand_ins.knows_strides
        if lacks_strides or not all(self._knows_identity(*pair) for pair in self.compared[compared:]):
            raise UnsupportedError("the answer may differ between calls that pass the same guards")
        self.idle[node] = self.idle.get(node, True) and all(type(x) in (bool, int, float, str) for x in args)
        return results

    def _knows_identity(self, a: Item, b: Item) -> bool:
        """Two stand-ins may be one tensor in the call, and one that was made midway may be any earlier tensor."""
        stand_ins = {id(a), id(b)} & self._stand_ins.tensors.keys()
        computed = {id(a), id(b)} - stand_ins - self.constants.keys()
        return a is b or (bool(computed) and stand_ins <= self.at_entry)


def _kind_of(item: Item, is_functional: bool) -> Type | None:
    """Every list of a functional graph is one of tensors, even while it is empty."""
    if type(item) is list and (is_functional or (item and all(is_tensor(x) or isinstance(x, Rows) for x in item))):
        return ListType(TENSOR)
    return TupleType((TENSOR,) * len(item)) if type(item) is tuple and all(map(is_tensor, item)) else number_type(item)


def _as_constant(item: Item) -> Item:
    """A tensor comes with the strides that the model gives it. A list of tensors is left to be built."""
    if type(item) in (t.Tensor, views.TorchTensor):
        if item.dtype not in NATIVE_DTYPES or (array := item.array) is None:
            return VARIES
        return array if type(item) is t.Tensor else _with_strides(array, item.strides)
    members = item if type(item) is list else [item]
    is_plain = all(type(member) in (bool, int, float, str) for member in members) or item is None
    return VARIES if not is_plain or len(set(map(type, members))) > 1 else list(item) if item is members else item


def _with_strides(array: Item, layout: Item) -> Item:
    if not strides.agree(array.shape, tuple(views.array_strides(array)), layout):
        order = strides.memory_order(layout)
        array = np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))
    return array if strides.agree(array.shape, tuple(views.array_strides(array)), layout) else VARIES
