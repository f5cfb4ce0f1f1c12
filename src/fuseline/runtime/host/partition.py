"""A run of neighbouring nodes that is one native call."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fuseline import trace as t
from fuseline.errors import FuselineError, UnsupportedError
from fuseline.formats.source import Port
from fuseline.ir.effects import LOOP
from fuseline.ir.graph import Node, Use, Value
from fuseline.ir.objects import Item, ScriptObject
from fuseline.ir.types import NATIVE_DTYPES
from fuseline.lower.evaluator import Env, has_body, is_constant
from fuseline.lower.lowering import Lowering
from fuseline.lower.replan import CannotLower, History, NodeByNode, NothingToCompute, Replan, TooManyForms
from fuseline.lower.state import Slot, State
from fuseline.prims.define import Array
from fuseline.runtime.function import Function, Version
from fuseline.runtime.host import reshapes
from fuseline.runtime.host.forms import ROWS, Arguments, Rebuilder, count_numbers, has_data, outline
from fuseline.runtime.host.repeats import Repeat
from fuseline.runtime.host.results import Epilogue, EpilogueBuilder, Run
from fuseline.runtime.host.variants import Family, Variant
from fuseline.runtime.session import BOUNDED_AXES, Session
from fuseline.runtime.tensors import can_write_in_place
from fuseline.runtime.tracer import Tracer
from fuseline.trace.numbers import from_tensor
from fuseline.trace.views import as_pairs

_MOST_VALUES = 2  # A number that takes more values than this becomes an input. In a host-led plan, at its second.
_MOST_FORMS = 12
_MOST_DATA_FORMS = 2  # Of forms with strings, dictionaries, objects or lists of numbers, which seldom come again.
_MOST_NUMBERS = 64
_NOTHING = np.empty(0)
JOINS = frozenset(("aten::stack", "aten::cat", "aten::concat", "aten::concatenate"))


@dataclass
class Context:
    """What the partitions of one model share. `ports` has the values that are the model's own inputs."""

    session: Session
    state: State
    ports: Mapping[Value, Port]
    history: History
    is_functional: bool
    runs_once: bool  # If so, a partition that computes nothing is never worth compiling.


class Partition:
    """`inputs` are the values that `nodes` use from outside, and `outputs` those that are used after them."""

    def __init__(
        self,
        context: Context,
        nodes: Sequence[Node],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        is_last: bool,
        is_host_led: bool = False,
        can_be_cut: bool = True,
    ) -> None:
        """`is_last` says that nothing runs after it in a call of the model."""
        self.is_host_led, self._can_be_cut = is_host_led, can_be_cut
        self.latest_form: Sequence[Hashable] = ()
        self.nodes, self.inputs, self.outputs = nodes, inputs, outputs
        self._context, self._is_last = context, is_last
        members = set(nodes)
        self._joined = {value: _only_axis(value, members) for value in inputs if _is_only_joined(value, members)}
        self._slots: tuple[Slot, ...] = ()
        self._repeat: Repeat | None = None
        self._sees_layout = self._has_met_strides = False
        self._families: dict[tuple[tuple[Hashable, ...], frozenset[int]], Family] = {}
        self._written: dict[Hashable, frozenset[int]] = {}  # By form, where any of those arguments is only patched.

    def forget(self) -> None:
        self._families = {}
        self._repeat = None

    def run(self, env: Env) -> Version | None:
        """Adds the outputs to `env`. Gives the version that ran, if calling it with the arrays would do as well."""
        if (repeat := self._repeat) and repeat.run(env):
            return None
        while True:
            slots, sees_layout, families = self._slots, self._sees_layout, self._families
            arguments, ports = self._gather(env, slots, sees_layout)
            writable = self._writable(arguments) if self._written and sees_layout == self._sees_layout else frozenset()
            variant, passed = self._variant(arguments, ports, slots, writable)
            numbers = [np.array(arguments.numbers[place]) for place in passed]
            try:
                version, result = variant.call(arguments.arrays + numbers)
            except Replan as signal:
                if type(signal) is not Replan:
                    raise
                continue
            # Otherwise another thread has found that strides matter.
            if writable or sees_layout == self._sees_layout or not arguments.hides_strides:
                break
        if not self._is_last and not slots and Repeat.suits(version, arguments):
            self._repeat = Repeat(version, arguments, passed, self.inputs, self.outputs, env)
            if families is not self._families:  # Something that the version folded has changed meanwhile.
                self._repeat = None
        epilogue: Epilogue = version.note
        run = Run(result if type(result) is tuple else (result,), arguments.shared)
        if epilogue.writes:
            if (ROWS,) in arguments.form and len(self.nodes) > 1:  # The rows were copied before the write.
                raise NodeByNode
            self._write_back(epilogue, run)
        for value, recipe in zip(self.outputs, epilogue.results, strict=True):
            env[value] = recipe(run)
        for slot, recipe in epilogue.assignments:
            slot.holder[slot.name] = recipe(run)
        if epilogue.reshapes:
            changes = [(run.shared[place], recipe(run)) for place, recipe in epilogue.reshapes]
            objects = [item for item in self._context.state.fixed.values() if isinstance(item, ScriptObject)]
            reshapes.record(changes, [env, *objects])  # A profiled graph has no `self` to reach them through.
        return version if epilogue.is_plain and not slots and not numbers and arguments.is_flat else None

    def _gather(self, env: Env, slots: Sequence[Slot], sees_layout: bool) -> tuple[Arguments, dict[int, Port]]:
        arguments, ports, declared = Arguments(self._context.state.fixed, sees_layout), {}, self._context.ports
        for value in self.inputs:
            count, item = len(arguments.arrays), env[value]
            if self._context.is_functional:
                self._require_tensor(value, item)
                arguments.add_plain(item)
            elif value in self._joined:
                arguments.add_joined(item, self._joined[value], self.is_host_led)
            else:
                arguments.add(item)
            if value in declared and type(item) is np.ndarray and len(arguments.arrays) > count:
                ports[count] = self._bounded(declared[value], item, arguments)
        for slot in slots:
            arguments.add(slot.get())
        self._has_met_strides |= arguments.hides_strides
        return arguments, ports

    def _require_tensor(self, value: Value, item: Item) -> None:
        """A functional graph's sequences, optionals and strings stay on the host, with the nodes that touch them."""
        if not (isinstance(item, (np.ndarray, t.Tensor)) and item.dtype in NATIVE_DTYPES):
            touched = ((*node.inputs, *node.captures(), *node.outputs) for node in self.nodes)
            position = next((place for place, values in enumerate(touched) if value in values), None)
            cause = UnsupportedError(f"'{value.name}' is not a tensor of numbers")
            raise NodeByNode if position is None else CannotLower(position, cause)

    def _bounded(self, port: Port, array: Array, arguments: Arguments) -> Port:
        """Where a file declares no shape, `bounds` say that the first axis is the batch and the second the sequence."""
        bounds = self._context.session.bounds
        if array.dtype.kind == "c":
            return Port(port.name)
        if not bounds or port.shape is not None:
            return port
        named = {axis: name for axis, name in enumerate(BOUNDED_AXES) if name in bounds}
        shape = tuple(None if axis else named.get(axis) for axis in range(array.ndim))  # All may vary.
        arguments.declared.append(shape)
        return replace(port, shape=shape)

    def _writable(self, given: Arguments) -> frozenset[int]:
        """The arguments that this call may write in place: all that it writes, or else none."""
        written = self._written.get((*given.form, *given.declared), frozenset())
        arrays = [item if isinstance(item, np.ndarray) else _NOTHING for item in given.shared]
        is_plain = (ROWS,) not in given.form and not any(self._context.state.is_constant(arrays[n]) for n in written)
        return written if written and is_plain and can_write_in_place(arrays, written) else frozenset()

    def _variant(
        self, given: Arguments, ports: dict[int, Port], slots: Sequence[Slot], writable: frozenset[int]
    ) -> tuple[Variant, tuple[int, ...]]:
        """The variant for a call, and the places of the numbers that it takes as inputs."""
        form = (*given.form, *given.declared)
        family = self._families.get((form, writable))
        if family is None:
            if self._is_one_form_too_many(given.form):
                self.forget()
                raise TooManyForms
            self.latest_form = given.form
            family = self._families[form, writable] = Family(
                len(given.numbers), 1 if self.is_host_led else _MOST_VALUES
            )
        variant, varying = family.find(given.numbers)
        if variant is None:
            constants = [None if place in varying else number for place, number in enumerate(given.numbers)]
            function = functools.partial(self._lower, form, constants, slots, writable)
            every = [ports.get(place) or Port(f"value{place}") for place in range(len(given.arrays) + len(varying))]
            session = self._context.session
            fresh = Variant(Function(session, Tracer(function, every, session.bounds)))
            variant = family.variants.setdefault(family.key(given.numbers, varying), fresh)
        return variant, varying

    def _is_one_form_too_many(self, form: Sequence[Hashable]) -> bool:
        if len(self._families) >= _MOST_FORMS:
            return True
        if not self._can_be_cut or not has_data(form):
            return False
        others = {outline(other) for other, _ in list(self._families)} - {outline(form)}
        return len(others) >= _MOST_DATA_FORMS or count_numbers(form) > _MOST_NUMBERS

    def _write_back(self, epilogue: Epilogue, run: Run) -> None:
        arrays = [item for item in run.shared if isinstance(item, np.ndarray)]
        for place, _ in epilogue.writes:
            target = run.shared[place]
            if len(self.nodes) > 1 or has_body(self.nodes[0]):
                # Native code took its inputs as separate, so it has missed any write that reaches a second one.
                if any(other is not target and np.may_share_memory(other, target) for other in arrays):
                    raise NodeByNode
                if self._context.state.will_write(target):
                    raise NodeByNode
            if not target.flags.writeable:
                raise UnsupportedError("the model writes to an input, but its array is read-only. Pass a copy")
        for place, output in epilogue.writes:
            self._context.state.will_write(run.shared[place])
            np.copyto(as_pairs(run.shared[place]), run.outputs[output])

    def _lower(
        self,
        form: tuple[Hashable, ...],
        constants: Sequence[Item],
        slots: Sequence[Slot],
        writable: frozenset[int],
        tensors: list[t.Tensor],
    ) -> tuple[list[t.Tensor], Epilogue]:
        context, state = self._context, self._context.state
        lowering = Lowering(state, context.history, context.is_functional, operators=context.session.operators)
        passed = iter(tensors[len(tensors) - constants.count(None) :])
        numbers = [from_tensor(next(passed)) if number is None else number for number in constants]
        rebuilder = Rebuilder(form, tensors, numbers, lambda key: lowering.lift(state.known[key]))
        env = {value: rebuilder.next() for value in self.inputs}
        lowering.slots = {slot: rebuilder.next() for slot in slots}
        lowering.homes.settle((*env.values(), *lowering.slots.values()), None)
        builder, position = EpilogueBuilder(lowering, rebuilder.shared), 0
        try:
            for position, node in enumerate(self.nodes):  # noqa: B007
                lowering.run_node(node, env)
            results = [lowering.value(value, env) for value in self.outputs]
            for value, result in zip(self.outputs, results, strict=True) if lowering.is_functional else ():
                self._require_tensor(value, result)
            epilogue = builder.build(results, self._is_last, writable)
        except FuselineError as error:
            self._learn(lowering)
            if isinstance(error, UnsupportedError):
                raise CannotLower(position, error) from None
            raise
        self._learn(lowering)
        written = frozenset((*epilogue.patched, *(place for place, _ in epilogue.writes)))
        if epilogue.patched and not written <= (known := self._written.get(form, frozenset())):
            self._written[form] = known | written
            raise Replan
        saves_calls = tensors and not self._context.runs_once and any(map(self._is_slow_on_the_host, self.nodes))
        if not lowering.computes and not saves_calls:
            raise NothingToCompute
        return builder.outputs or [t.constant(0)], epilogue

    def _is_slow_on_the_host(self, node: Node) -> bool:
        return node.kind == LOOP if self.is_host_led else has_body(node)

    def _learn(self, lowering: Lowering) -> None:
        """Raise `Replan` if the attempt folded something that changes, or lacked an attribute or an input's strides."""
        lacked_strides = t.current().sees_strides and self._has_met_strides and not self._sees_layout
        self._sees_layout |= t.current().sees_strides
        written = [array for x, array in lowering.weights if x.base.written or x.steps]
        thawed = [array for array in written if self._context.state.will_write(array)]
        if lowering.missing:
            self._slots = tuple(dict.fromkeys((*self._slots, *lowering.missing)))
            self.forget()
        if thawed or lowering.missing or lowering.is_stale or lacked_strides:
            raise Replan


def _uses_among(value: Value, nodes: set[Node]) -> list[Use]:
    block = next(iter(nodes)).block if nodes else None
    return [use for use in value.uses if block and use.node.ancestor_in(block) in nodes]


def _is_only_joined(value: Value, nodes: set[Node]) -> bool:
    uses = _uses_among(value, nodes)
    return bool(uses) and all(use.node.kind in JOINS and use.position == 0 for use in uses)


def _only_axis(value: Value, nodes: set[Node]) -> int | None:
    """The constant axis along which a list that is only joined is concatenated, if there is just one."""
    (join, _), *others = _uses_among(value, nodes)
    given = [x.node.attrs.get("value") if x.node and is_constant(x.node) else None for x in join.inputs[1:]] or [0]
    return given[0] if not others and join.kind != "aten::stack" and list(map(type, given)) == [int] else None


def boundary(nodes: Sequence[Node]) -> tuple[list[Value], list[Value]]:
    """The values that a run of a block's nodes uses from outside, and those of its own that are used outside."""
    members, made = set(nodes), {value for node in nodes for value in node.outputs}
    used = (value for node in nodes for value in (*node.inputs, *node.captures()))
    inputs = [value for value in dict.fromkeys(used) if value not in made and not is_constant(value.node)]
    outputs = [
        value
        for node in nodes
        for value in node.outputs
        if any(use.node.ancestor_in(value.block) not in members for use in value.uses)
    ]
    return inputs, outputs
