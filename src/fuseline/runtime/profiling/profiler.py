"""Profiles one call: gives every value of a source graph its type, under the guards that those types need.

Lowering the graph over stand-ins proves most types, and needs no guard beyond those at the entry. What it cannot tell,
such as a size that comes from data, is seen by running the call that far, and gets a guard in the middle. That is done
only before the call's first effect, so a call that fails such a guard can simply start again.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Hashable, Sequence
from dataclasses import field, replace
from typing import NamedTuple

import numpy as np

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.formats.program import fold_attributes
from fuseline.formats.source import Port
from fuseline.ir import dims
from fuseline.ir.alias import is_mutable
from fuseline.ir.constants import CONSTANT
from fuseline.ir.custom import assuming_pure
from fuseline.ir.dims import Dim, Expr, Symbol
from fuseline.ir.effects import GUARD
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.objects import Item, ScriptObject
from fuseline.ir.types import BOOLEAN, FLOAT, INT, TensorType
from fuseline.lower.control import is_tensor
from fuseline.lower.evaluator import Env, unknown_operators
from fuseline.lower.guards import ANYTHING
from fuseline.lower.replan import History, Replan
from fuseline.lower.state import Slot
from fuseline.passes.bounds_limits import SizeLimits
from fuseline.runtime.host.interpreter import Host
from fuseline.runtime.profiling.memory_use import MemoryUse
from fuseline.runtime.profiling.pruning import prune
from fuseline.runtime.profiling.recorder import Recorder
from fuseline.runtime.profiling.settling import Findings, settle
from fuseline.runtime.profiling.stand_ins import InputSizes, StandIns, Variation, is_plain_array
from fuseline.runtime.session import Session
from fuseline.structs import frozen

Folds = Callable[[ScriptObject, str], bool]  # Whether an attribute may be taken for a constant.
_NUMBERS = (INT, FLOAT, BOOLEAN)


@frozen
class Subject:
    """A function to profile. `flatten` gives a fresh copy of its graph, with calls inlined and no `self`."""

    flatten: Callable[[Folds], Graph]
    ports: Sequence[Port]
    host: Host
    session: Session
    variation: Variation = field(default_factory=Variation)


class Profile(NamedTuple):
    """`entry` has only the guards that `graph` starts with. `folded` are the attributes that became constants."""

    entry: Graph
    graph: Graph
    folded: tuple[tuple[ScriptObject, str], ...]


class _MoreState(Exception):
    """More of the module changes than the graph was flattened for."""


def pure_kinds(subject: Subject, graph: Graph) -> list[str]:
    """The custom operators and, in a functional graph, those that are unknown."""
    unknown = unknown_operators(graph.walk()) if subject.host.is_functional else []
    return [*subject.session.operators.functions, *unknown]


def profile(subject: Subject, args: Sequence[Item], may_run: bool = True) -> Profile:
    """Runs under `compiling`. It leaves the arguments and the module's state as they are.

    Unless it `may_run` the call, it reads only the arguments' types, and makes no guard in the middle.
    """
    history, changing, folded = History(), dict[Slot, ScriptObject](), dict[tuple[ScriptObject, str], None]()
    graph = _flatten(subject, folded)
    while True:
        try:
            with assuming_pure(pure_kinds(subject, graph)), t.Trace(Graph()):
                walk = _Walk(subject, graph, args, history, changing)
                try:
                    findings = walk.run(may_run)
                finally:
                    subject.host.discard(graph)
                entry = settle(graph, findings, walk.memory, subject.session.operators)
            break
        except _MoreState:
            folded.clear()
            graph = _flatten(subject, folded)
        except Replan:  # The history has learnt something of one of the graph's nodes.
            continue
    walk.sizes.check_bounds()
    folded |= {(owner, slot.name): None for slot, owner in walk.recorder.owners.items() if slot not in changing}
    return Profile(entry, graph, tuple(folded))


def _flatten(subject: Subject, folded: dict[tuple[ScriptObject, str], None]) -> Graph:
    state = subject.host.state

    def folds(owner: ScriptObject, name: str) -> bool:
        if is_constant := id(owner) in state.fixed and state.fold(Slot(owner.attributes, name)):
            folded[owner, name] = None
        return is_constant

    graph = subject.flatten(folds)
    while prune(graph):
        fold_attributes(graph, folds)
    return graph


class _Walk:
    """One attempt, which leaves the graph as it is."""

    def __init__(
        self, subject: Subject, graph: Graph, args: Sequence[Item], history: History, changing: dict[Slot, ScriptObject]
    ) -> None:
        self._subject, self._graph, self._changing, host = subject, graph, changing, subject.host
        self._nodes, self.memory = list(graph.nodes), MemoryUse(graph)
        self._stand_ins = stand_ins = StandIns(subject.variation, host.is_functional)
        self.recorder = Recorder(host.state, history, host.is_functional, operators=host.operators)
        self.recorder.start(stand_ins)
        self._findings = Findings(self.recorder, stand_ins.symbols)
        self._env: Env = {}
        self._unknown: set[Value] = set()
        self._follows_writes = True  # False once a tensor may have been written without the trace's knowledge.
        self._settled_sizes: dict[Dim, Dim] = {}  # What each size that comes from data is called in the types.
        self._real: Env | None = dict(zip(graph.inputs, args, strict=True))  # None from the first effect on.
        self._ran = 0
        self._find_state()
        self._take_arguments(args)
        self.recorder.at_entry.update(stand_ins.tensors)

    def _find_state(self) -> None:
        state, recorder = self._subject.host.state, self.recorder
        for node in self.memory.constants:
            state.adopt(node.attrs.get("value"))
        if [item for item in self.memory.written_constants() if state.will_write(item)]:
            raise _MoreState
        for node in self._graph.walk():
            if node.kind in ("prim::GetAttr", "prim::SetAttr") and (source := node.inputs[0].node):
                owner, name = source.attrs.get("value") if source.kind == CONSTANT else None, node.attrs["name"]
                if isinstance(owner, ScriptObject) and name in owner.attributes:
                    if node.kind == "prim::SetAttr":
                        state.will_assign(Slot(owner.attributes, name))
                    self._changing[Slot(owner.attributes, name)] = owner
        for slot, owner in self._changing.items():
            form = self._stand_ins.form_of(slot.get(), slot, may_grow=True)
            recorder.slots[slot] = self._stand_ins.make(form)
            if form == ANYTHING:
                recorder.unknown.add(slot)
            else:
                self._findings.state.append((owner, slot.name, form))
        for node in self.memory.constants:
            slot = Slot(node.attrs, "value")
            if is_plain_array(array := slot.get()) and not state.is_constant(array):
                recorder.slots[slot] = self._stand_ins.make(self._stand_ins.type_of(array, array.shape))
            elif isinstance(array, (list, tuple, dict, np.ndarray)) and id(array) not in state.fixed:
                self._unknown.add(node.output)

    def _take_arguments(self, args: Sequence[Item]) -> None:
        given, bounds = dict(zip(self._graph.inputs, args, strict=True)), self._subject.session.bounds
        arrays = {value: x for value, x in given.items() if isinstance(value.type, TensorType) and is_plain_array(x)}
        self.sizes = InputSizes(arrays, dict(zip(given, self._subject.ports, strict=True)), bounds)
        # A symbol means the size of the input that has it, which therefore must not change.
        types = self._findings.inputs = self.sizes.types(self._stand_ins, allows_symbols=not self.memory.resizes)
        for place, (value, item) in enumerate(given.items()):
            form = types.get(value) or self._stand_ins.form_of(item, place, may_grow=bool(bounds))
            self._env[value] = self._stand_ins.make(form)
            if form == ANYTHING:
                self._unknown.add(value)
            elif value not in types and value.type not in (INT, FLOAT):
                self._findings.forms[value] = form

    def run(self, may_run: bool) -> Findings:
        recorder = self.recorder
        for position, node in enumerate(self._nodes):
            if not may_run or self.memory.has_effect(node):
                self._real = None
            if self._lower(node):
                self._settle_sizes(position, node)
            else:
                self._pass_over(position, node)
            if missing := {slot: recorder.owners[slot] for slot in recorder.missing if slot in recorder.owners}:
                self._changing.update(missing)
            if missing or recorder.is_stale:
                raise _MoreState
        if self.memory.resizes:
            recorder.note_types(list(self._env), self._env)
        self._findings.assumptions = list(t.current().guards)
        return self._findings

    def _lower(self, node: Node) -> bool:
        used = node.dependencies()
        if not self._follows_writes:
            self._distrust(used)
        if not self._unknown.isdisjoint(used):
            return False
        try:
            self.recorder.run_node(node, self._env)
        except UnsupportedError:
            return False
        if node.kind == GUARD and is_tensor(x := self._env[node.output]) and None not in map(dims.hint, x.shape):
            self._findings.proved_guards.append(node)
        return True

    def _distrust(self, values: Sequence[Value]) -> None:
        """Forget the contents of whatever is written. A tensor keeps its type."""
        slots = self.recorder.slots
        slots.update({slot: self._like(item) for slot, item in slots.items() if is_tensor(item)})
        for value in values:
            if value in self._env and is_mutable(value.type) and self.memory.is_written(value):
                if is_tensor(item := self._env[value]) and not self.memory.resizes:
                    self._env[value] = self._like(item)
                elif not isinstance(item, ScriptObject) or id(item) not in self.recorder.state.fixed:
                    self._unknown.add(value)

    def _like(self, x: t.Tensor) -> Item:
        return self._stand_ins.make(self.recorder.type_of(x))

    def _pass_over(self, position: int, node: Node) -> None:
        """A node that cannot be lowered gets its results' types from a run, if it may be run."""
        self.recorder.forget(node)
        if self.memory.writes(node):
            self._follows_writes = False
            self.recorder.unknown.update(self.recorder.slots)
        for value in node.outputs:
            self._env.pop(value, None)
            if value.type in _NUMBERS:
                self._env[value] = self._stand_ins.make(value.type)
                continue
            array = self._observe(position, value)
            if not is_plain_array(array) or self._varies((position, value), (array.dtype, array.ndim)):
                self._unknown.add(value)
                continue
            shape = tuple(self._observed_size(position, value, axis, size) for axis, size in enumerate(array.shape))
            self._replace(value, self._stand_ins.type_of(array, shape), is_guarded=True)

    def _observed_size(self, position: int, value: Value, axis: int, size: int) -> Dim:
        if self._varies((position, value, axis), size):
            return self._stand_ins.symbol("size")
        # As a rule, a batch or a sequence stays on its axis. The guard finds out if it does not.
        alike = (type.shape[axis : axis + 1] for type in self._findings.inputs.values())  # type: ignore[attr-defined]
        return next((x for sizes in alike for x in sizes if isinstance(x, Symbol) and x.hint == size), size)

    def _settle_sizes(self, position: int, node: Node) -> None:
        """Give each size that comes from data its value in this call, or else a symbol that has its bound."""
        for value in node.outputs:
            if not is_tensor(x := self._env.get(value)) or not isinstance(x, t.Tensor):
                continue
            known, is_guarded = self._stand_ins.symbols, False
            open_axes = [axis for axis, size in enumerate(x.shape) if not dims.symbols_of(size) <= known]
            for axis in open_axes:
                if x.shape[axis] not in self._settled_sizes:
                    self._settled_sizes[x.shape[axis]] = size = self._size_from_data(position, value, x.shape, axis)
                    is_guarded |= not isinstance(size, Expr)
            if open_axes:
                type = self.recorder.type_of(x)
                shape = tuple(self._settled_sizes.get(size, size) for size in x.shape)
                layout = tuple(dims.substitute(stride, self._settled_sizes) for stride in type.strides or ())  # type: ignore[arg-type]
                is_known = all(dims.symbols_of(stride) <= known for stride in layout)
                self._replace(value, replace(type, shape=shape, strides=layout if is_known else None), is_guarded)

    def _size_from_data(self, position: int, value: Value, shape: dims.Shape, axis: int) -> Dim:
        array = None if self._subject.session.bounds else self._observe(position, value)
        if array is not None and not self._varies((position, value, axis), array.shape[axis]):
            return int(array.shape[axis])
        bounded = {symbol: "" for symbol in self._stand_ins.symbols if symbol.interval[1] < dims.LARGEST_SIZE}
        return self._stand_ins.symbol("size", SizeLimits(t.current().graph, bounded).largest(shape[axis]))

    def _varies(self, place: tuple[Item, ...], seen: Hashable) -> bool:
        """Among calls that pass the same guards at the entry."""
        position, value, *rest = place
        where = repr([*self._findings.inputs.values()]), position, value.node.outputs.index(value), *rest
        return self._subject.variation.keeps_changing(where, seen)

    def _replace(self, value: Value, type: TensorType, is_guarded: bool) -> None:
        self._env[value], self.recorder.types[value] = self._stand_ins.make(type), type
        self._follows_writes &= not self.memory.is_written(value)
        if is_guarded:
            self._findings.observed.append(value)

    def _observe(self, position: int, value: Value) -> Item:
        """What the value is in this call, or None if that cannot be seen."""
        if self._real is None or not value.use_count:
            return None
        try:
            if self._ran <= position:  # In a context of its own, since the host must not find itself under a trace.
                contextvars.Context().run(
                    self._subject.host.run_once, self._nodes[self._ran : position + 1], self._real
                )
                self._ran = position + 1
        except UnsupportedError:  # A pass may yet replace the operator.
            self._real = None
            return None
        return self._real.get(value)
