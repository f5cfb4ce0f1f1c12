"""The interpreter that calls partitions, and finds them by trying to lower them.

Operators on containers, unknown operators and the control flow around either run on the host from the start. Any other
node joins them when it fails to lower. Its operands are then inputs of a native call, which is often all that it needs.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fuseline import log
from fuseline.errors import FuselineError, OperandError, UnsupportedError
from fuseline.formats.source import Port, Source
from fuseline.ir import registry
from fuseline.ir.graph import Block, Node, Value
from fuseline.ops.onnx.dtypes import code_of
from fuseline.runtime.onnx_host import containers, control
from fuseline.runtime.onnx_host.fallback import Fallback
from fuseline.runtime.onnx_host.partition import NotNative, Partition, is_constant
from fuseline.runtime.session import Session

Env = dict[Value, Any]

_IDENTITY = "onnx::Identity"
_FIRST_UNBATCHED_SCAN = 9


def uses_containers(block: Block) -> bool:
    return any(node.kind in containers.OPERATORS and not is_constant(node) for node in block.walk())


def _starts_on_host(node: Node) -> bool:
    if node.kind in containers.OPERATORS or registry.operator_of(node) is None:
        return True
    return any(_starts_on_host(inner) for block in node.blocks for inner in block.nodes if not is_constant(inner))


def _handles_strings(node: Node, args: Sequence[Any]) -> bool:
    if node.kind == "onnx::Cast" and node.attrs.get("to") == code_of(np.dtype(object)):
        return True
    arrays = [x for x in (*args, node.attrs.get("value")) if isinstance(x, np.ndarray)]
    return any(x.dtype == object for x in arrays) or bool(node.attrs.keys() & {"value_string", "value_strings"})


class _Plan:
    """A block's nodes, those that run alone, and the partition that starts at each other position."""

    def __init__(self, block: Block) -> None:
        self.nodes = [node for node in block.nodes if not is_constant(node)]
        self.alone = {place for place, node in enumerate(self.nodes) if _starts_on_host(node)}
        self.partitions: dict[int, Partition] = {}


class Host:
    def __init__(self, source: Source, session: Session) -> None:
        self._graph, self._session = source.graph, session
        pairs = zip(source.graph.inputs, source.inputs, strict=True)
        self._ports: Mapping[Value, Port] = {value: port for value, port in pairs if not port.containers}
        self._fallback = Fallback(session)
        self._fallback.check(source.graph)
        self._plans: dict[Block, _Plan] = {}
        self._operators: dict[Node, Partition] = {}

    def __call__(self, *inputs: Any) -> list[Any]:
        """The results may share memory with each other, with `inputs` and with the model's constants."""
        return self._run_block(self._graph, {}, *inputs)

    def _run_block(self, block: Block, env: Env, *inputs: Any) -> list[Any]:
        if len(inputs) != len(block.inputs):
            raise OperandError(f"a graph that takes {len(block.inputs)} inputs was given {len(inputs)}")
        env.update(zip(block.inputs, inputs, strict=True))
        plan, position = self._plans.get(block) or self._plans.setdefault(block, _Plan(block)), 0
        while position < len(plan.nodes):
            if position in plan.alone:
                self._run_alone(plan.nodes[position], env)
                position += 1
            else:
                position += self._run_partition(plan, position, env)
        return [_look_up(value, env) for value in block.outputs]

    def _run_partition(self, plan: _Plan, start: int, env: Env) -> int:
        """How many nodes ran. It is none if the partition had to be cut."""
        if (partition := plan.partitions.get(start)) is None:
            nodes = plan.nodes[start : min((place for place in plan.alone if place > start), default=None)]
            if all(node.kind == _IDENTITY for node in nodes):
                plan.alone = plan.alone | {start}
                return 0
            partition = plan.partitions[start] = Partition(nodes, self._ports, self._session)
        try:
            partition.run(env)
        except NotNative as signal:
            if signal.node not in partition.nodes:
                raise signal.cause from None
            log.write("partitions", f"{signal.node.origin} runs alone: {signal.cause}")
            plan.alone = plan.alone | {start + partition.nodes.index(signal.node)}
            plan.partitions.pop(start, None)
            return 0
        return len(partition.nodes)

    def _run_alone(self, node: Node, env: Env) -> None:
        args = [_look_up(value, env) for value in node.inputs]
        is_ordinary = node.kind not in (_IDENTITY, *containers.OPERATORS, *control.OPERATORS)
        if is_ordinary and registry.operator_of(node) and not _handles_strings(node, args):
            if node not in self._operators:
                self._operators[node] = Partition([node], self._ports, self._session)
            try:
                return self._operators[node].run(env)
            except NotNative as signal:
                raise signal.cause from None
        try:
            env.update(zip(node.outputs, self._interpret(node, args, env)[: len(node.outputs)], strict=True))
        except FuselineError as error:
            error.args = (f"{node.origin}: {error}",)
            raise
        except (TypeError, ValueError, AttributeError, LookupError) as error:
            raise OperandError(f"{node.origin}: its operands do not fit: {error}") from error

    def _interpret(self, node: Node, args: list[Any], env: Env) -> list[Any]:
        attrs = dict(node.attrs)
        opset = attrs.pop(registry.VERSION, _FIRST_UNBATCHED_SCAN)
        if node.kind == _IDENTITY:
            return args
        if node.kind in containers.OPERATORS:
            return [containers.OPERATORS[node.kind](*args, **attrs)]
        if node.kind == "onnx::Scan" and opset < _FIRST_UNBATCHED_SCAN:
            raise UnsupportedError(f"its body cannot be compiled, and before opset {_FIRST_UNBATCHED_SCAN} it must be")
        if node.kind in control.OPERATORS:
            blocks = [functools.partial(self._run_block, block, env) for block in node.blocks]
            return control.OPERATORS[node.kind](node, blocks, *args)
        reason = "tensors of strings cannot be compiled" if registry.operator_of(node) else "it has no definition"
        return self._fallback.run(node, args, reason)


def _look_up(value: Value, env: Env) -> Any:
    return value.node.attrs.get("value") if value.node and is_constant(value.node) else env[value]
