"""The host interpreter, and the driver that finds partitions by trying to lower them.

A block starts as one partition. Where lowering fails, the block is cut before and after the node at fault. If that
node has blocks, is a call or has a host overload, the host runs it, and plans its blocks in the same way. Any other is
tried as a partition of its own, whose operands are then inputs, and failing that it falls back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from fuseline import cancellation, log
from fuseline.errors import FuselineError, RunError, UnsupportedError
from fuseline.formats.source import Port
from fuseline.ir.effects import all_within
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.ir.objects import Item, ScriptObject
from fuseline.lower import calling
from fuseline.lower.evaluator import CALLS, Body, Branch, Env, Evaluator, Stacks, has_body
from fuseline.lower.replan import CannotLower, History, NodeByNode, NothingToCompute, TooManyForms
from fuseline.lower.state import Slot, State
from fuseline.runtime.function import Version
from fuseline.runtime.host import reshapes
from fuseline.runtime.host.fallback import Fallback
from fuseline.runtime.host.partition import Context, Partition, boundary
from fuseline.runtime.host.plans import Plan, bodies_of, handles_containers, host_led_run, should_lead
from fuseline.runtime.session import Session

if TYPE_CHECKING:
    from fuseline.runtime.host.custom import CustomCall

_RUNS_TO_SETTLE = 2


class Host(Evaluator):
    """`on_change` is told whenever compiled code is dropped, because something that it folded has changed."""

    def __init__(
        self,
        session: Session,
        ports: Mapping[Value, Port],
        fallback: type[Fallback],
        on_change: Callable[[], None] = lambda: None,
        history: History | None = None,
        is_functional: bool = False,
        runs_once: bool = False,
    ) -> None:
        self.state, self.is_functional = State(self._forget), is_functional
        self.fallback, self.operators = fallback(session, self.state), session.operators
        self._context = Context(session, self.state, ports, history or History(), is_functional, runs_once)
        self._on_change = on_change
        self._plans: dict[Block, Plan] = {}
        self._calls: dict[Graph, Partition | None] = {}
        self._operators: dict[Node, Partition] = {}
        self._custom: dict[Node, CustomCall] = {}

    def _forget(self) -> None:
        planned = [partition for plan in [*self._plans.values()] for partition in [*plan.partitions.values()]]
        for partition in (*planned, *self._operators.values(), *filter(None, self._calls.values())):
            partition.forget()
        self._on_change()

    def call(self, graph: Graph, args: Sequence[Item]) -> tuple[list[Item], Version | None]:
        """A whole call's results, and a version that gives just those from `args[1:]`, if there is one."""
        try:
            whole = self._calls[graph]
        except KeyError:
            nodes = self.plan(graph).nodes
            whole = self._calls[graph] = Partition(self._context, nodes, graph.inputs, graph.outputs, True)
        env, learnt = dict(zip(graph.inputs, args, strict=True)), len(self.operators.first_calls)
        try:
            if whole:
                try:
                    version = whole.run(env)
                    return [env[value] for value in graph.outputs], version
                except NodeByNode:
                    self._step_through(whole.nodes, env)
                    return [self.value(value, env) for value in graph.outputs], None
                except (CannotLower, TooManyForms) as signal:
                    self._calls[graph] = None
                    self._cut(self.plan(graph), 0, whole, signal)
            results = self.run_block(graph, env)
            if len(self.operators.first_calls) > learnt:  # Native code can now call that operator.
                self.discard(graph)
            return results, None
        except UnsupportedError:
            self._calls[graph] = whole  # A call that is refused must not slow down those that are not.
            raise
        except RecursionError:
            raise RunError("the model's calls or containers are nested too deeply") from None

    def plan(self, block: Block) -> Plan:
        return self._plans.get(block) or self._plans.setdefault(block, Plan(block.nodes))

    def run_block(self, block: Block, env: Env) -> list[Item]:
        plan = self.plan(block)
        if plan.runs == _RUNS_TO_SETTLE and not self.is_functional:
            from fuseline.runtime.host.python_code import write_code

            write_code(self, block)
        plan.runs += 1
        if (code := plan.code) is None:
            self.run_span(plan, env, 0, len(plan.nodes))
            return [self.value(value, env) for value in block.outputs]
        earlier = len(reshapes.CHANGES.get())
        results = code(*[self.value(value, env) for value in plan.parameters])
        reshapes.apply(reshapes.CHANGES.get()[earlier:], env)
        return results

    def run_once(self, nodes: Iterable[Node], env: Env) -> None:
        """Run neighbouring nodes of a block, and keep no plan for them."""
        plan = Plan(nodes)
        self.run_span(plan, env, 0, len(plan.nodes))

    def method(self, owner: ScriptObject, name: str) -> Callable[..., list[Item]]:
        """For an operator that calls a method of its operands, as a sort does. The owner is the first argument."""
        function = owner.script_class.methods[name]
        plan = self.plan(function.graph)
        plan.is_host_led = True
        return plan.code or (lambda *args: self.invoke(function, list(args)))

    def discard(self, graph: Graph) -> None:
        """Free all that was compiled for a graph."""
        self._calls.pop(graph, None)
        self._plans.pop(graph, None)
        for node in all_within(graph.nodes):
            for table in self._operators, self._custom:
                table.pop(node, None)
            for body in node.bodies:
                self._plans.pop(body, None)

    def run_span(self, plan: Plan, env: Env, position: int, stop: int) -> None:
        """Run a plan's nodes from one cut to another."""
        while position < stop:
            if position in plan.alone:
                self.run_node(plan.nodes[position], env)
                position += 1
                continue
            partition = plan.partitions.get(position)
            if partition is None or position + len(partition.nodes) > stop:  # Threads may have planned differently.
                self._start_partition(plan, env, position, stop)
                continue
            try:
                partition.run(env)
            except NodeByNode as signal:
                is_always_so = plan.is_host_led or not any(map(has_body, partition.nodes))
                if isinstance(signal, NothingToCompute) and is_always_so and not self.is_functional:
                    self._run_alone(plan, position, range(len(partition.nodes)))
                    continue
                self._step_through(partition.nodes, env)
            except (CannotLower, TooManyForms) as signal:
                self._cut(plan, position, partition, signal)
                continue
            position += len(partition.nodes)

    def run_node(self, node: Node, env: Env) -> None:
        earlier = len(reshapes.CHANGES.get())
        if node.kind in CALLS or node.bodies:
            self._pass_on_lead(node, env)
        super().run_node(node, env)
        reshapes.apply(reshapes.CHANGES.get()[earlier:], env)

    def _pass_on_lead(self, node: Node, env: Env) -> None:
        if node.block in self._plans and self._plans[node.block].is_host_led:
            for body in bodies_of(node, env):
                self.plan(body).is_host_led = True

    def _start_partition(self, plan: Plan, env: Env, start: int, stop: int) -> None:
        nodes = plan.nodes[start : plan.next_cut(start, stop)]
        if plan.is_host_led:
            nodes = nodes[: host_led_run(nodes, env)]
        if not nodes:
            return self._run_alone(plan, start, [0])
        plan.cuts |= {start + len(nodes)}
        plan.partitions[start] = Partition(self._context, nodes, *boundary(nodes), False, plan.is_host_led)
        self._unsettle(plan)

    def _cut(self, plan: Plan, start: int, partition: Partition, signal: CannotLower | TooManyForms) -> None:
        places: Sequence[int]
        if isinstance(signal, CannotLower):
            log.write("partitions", f"{partition.nodes[signal.position].origin} runs alone: {signal.cause}")
            places = [signal.position]
            plan.is_host_led |= not self.is_functional and should_lead(partition, signal)
        elif partition.is_host_led or self.is_functional:
            handling = [place for place, node in enumerate(partition.nodes) if handles_containers(node)]
            places = handling or range(len(partition.nodes))
        else:
            log.write("partitions", f"the host leads from {partition.nodes[0].origin}: its containers keep changing")
            places, plan.is_host_led = (), True
        self._run_alone(plan, start, places)

    def _run_alone(self, plan: Plan, start: int, places: Iterable[int]) -> None:
        """Drop the partition at `start`. The host will run the nodes at these places in it."""
        plan.alone |= {start + place for place in places}
        plan.partitions.pop(start, None)
        self._unsettle(plan)

    def _unsettle(self, plan: Plan | None) -> None:
        """A plan has changed, so the Python code of its block, and of the blocks around that, is out of date."""
        while plan is not None:
            plan.code, plan.runs = None, 0
            block = plan.nodes[0].block if plan.nodes else None
            outer = block.owner.block if block and block.owner else None
            plan = self._plans.get(outer) if outer else None

    def _step_through(self, nodes: Sequence[Node], env: Env) -> None:
        for node in nodes:
            self.run_node(node, env)

    def read(self, slot: Slot, owner: ScriptObject | None) -> Item:
        value = slot.get()
        if owner is None and type(value) is list:
            return list(value)
        if owner is None:
            self.state.adopt(value)
        return value

    def assign(self, slot: Slot, owner: ScriptObject, value: Item) -> None:
        if id(owner) in self.state.fixed:
            self.state.will_assign(slot)
        slot.holder[slot.name] = value

    def call_custom(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        if (call := self._custom.get(node)) is None:
            from fuseline.runtime.host.custom import CustomCall

            call = self._custom[node] = CustomCall(self.operators, node, self.state, self.is_functional)
        return call.run(args, env)

    def onnx_constant(self, node: Node) -> Item:
        return node.attrs.get("value")

    def branch(self, node: Node, env: Env, condition: Item, if_true: Branch, if_false: Branch) -> Sequence[Item]:
        return if_true() if condition else if_false()

    def loop(
        self, node: Node, env: Env, limit: Item, proceed: Item, carried: Sequence[Item], body: Body
    ) -> tuple[Sequence[Item], Stacks]:
        stacks: Stacks = {}
        for iteration in range(limit):
            if not proceed:
                break
            cancellation.check()
            proceed, carried, rows = body(iteration, carried)
            for place, row in enumerate(rows):
                stacks.setdefault(place, []).append(row)
        return carried, stacks

    def operate(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        operator = calling.operator_for(node, args)
        overload = operator.host_overload(args) if operator else None
        try:
            if overload is None or overload.computes:
                return self._operate_on_tensors(node, args, env)
            if not calling.is_torch(node):
                return self.apply(overload.function, node, args, env)
            if overload.mutates:
                self.state.will_write(args[0])
            return calling.script_overload(overload, node, args, self.method)
        except FuselineError as error:
            calling.locate(error, node)
            raise

    def _operate_on_tensors(self, node: Node, args: list[Item], env: Env) -> Sequence[Item]:
        if (partition := self._operators.get(node)) is None:
            partition = self._operators[node] = Partition(
                self._context, [node], boundary([node])[0], node.outputs, False, can_be_cut=False
            )
        while True:
            try:
                partition.run(env)
                return [env[value] for value in node.outputs]
            except TooManyForms:
                continue
            except CannotLower as refusal:
                return self.fallback.run(node, args, refusal.cause)
            except NodeByNode:
                return self.fallback.run(node, args, UnsupportedError("it cannot be compiled"))
