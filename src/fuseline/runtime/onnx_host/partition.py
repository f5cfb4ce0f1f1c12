"""A run of neighbouring nodes, from tensors to tensors, that is one native call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.formats.source import Port
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.types import NATIVE_DTYPES
from fuseline.lower.onnx import lower
from fuseline.runtime.session import Session
from fuseline.runtime.versions import VersionTable


class NotNative(Exception):
    """`node` cannot be part of the partition."""

    def __init__(self, node: Node, cause: UnsupportedError) -> None:
        self.node, self.cause = node, cause


def is_constant(node: Node | None) -> bool:
    """A constant belongs to no partition: each that uses it lowers it, so that it folds and packs as a weight."""
    if node is None or node.inputs:
        return False
    return node.kind == "onnx::Optional" or (node.kind == "onnx::Constant" and _is_native(node.attrs.get("value")))


def _is_native(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype.kind not in "OUc"


def _operands(node: Node) -> list[Value]:
    return list(dict.fromkeys((*node.inputs, *node.captures())))


def _alone(node: Node) -> Graph:
    graph = Graph()
    graph.outputs = graph.append(node.copy({value: graph.add_input() for value in _operands(node)})).outputs
    return graph


class Partition:
    """`ports` has the values that are the model's own inputs."""

    def __init__(self, nodes: Sequence[Node], ports: Mapping[Value, Port], session: Session) -> None:
        self.nodes, members = nodes, set(nodes)
        used = dict.fromkeys(value for node in nodes for value in _operands(node) if value.node not in members)
        constants = [value.node for value in used if value.node and is_constant(value.node)]
        self._inputs = [value for value in used if not is_constant(value.node)]
        self._outputs = [
            value
            for node in nodes
            for value in node.outputs
            if any(use.node.ancestor_in(value.block) not in members for use in value.uses)
        ]
        self._steps = {node: _alone(node) for node in (*constants, *nodes)}
        declared = [ports.get(value) or Port(f"value{place}") for place, value in enumerate(self._inputs)]
        self._table = VersionTable(self._lower, declared, session)

    def run(self, env: dict[Value, Any]) -> None:
        """Adds the outputs to `env`."""
        arrays = [env[value] for value in self._inputs]
        for value, item in zip(self._inputs, arrays, strict=True):
            if not isinstance(item, np.ndarray) or item.dtype not in NATIVE_DTYPES:
                user = next(node for node in self.nodes if value in _operands(node))
                raise NotNative(user, UnsupportedError(f"{user.origin}: '{value.name}' is not a tensor of numbers"))
        if self._outputs:
            results = self._table(*arrays)
            env.update(zip(self._outputs, results if isinstance(results, tuple) else (results,), strict=True))

    def _lower(self, tensors: list[t.Tensor]) -> list[t.Tensor]:
        env: dict[Value, Any] = dict(zip(self._inputs, tensors, strict=True))
        for node, graph in self._steps.items():
            try:
                env.update(zip(node.outputs, lower(graph, [env[value] for value in _operands(node)]), strict=True))
            except UnsupportedError as error:
                raise NotNative(node, error) from None
        for value in self._outputs:
            if value.node and not isinstance(env[value], t.Tensor):
                raise NotNative(value.node, UnsupportedError(f"{value.node.origin}: its result cannot reach the host"))
        return [env[value] for value in self._outputs]
