"""The reference interpreter: runs a primitive graph with NumPy. It folds constants, and is generated code's oracle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline.errors import GraphError, RunError
from fuseline.ir import dims, registry
from fuseline.ir.dims import Symbol
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.prims.control import BIND, IF, LOOP
from fuseline.prims.define import Array


def interpret(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    interpreter = Interpreter()
    for value, array in zip(graph.inputs, inputs, strict=True):
        interpreter.bind_sizes([size for size in value.shape if isinstance(size, Symbol)], value, array.shape)
    return interpreter.run(graph, inputs)


def evaluate(kind: str, inputs: Sequence[Array], attrs: dict[str, Any]) -> list[Array]:
    """The results of one primitive or composite whose attributes hold no symbols."""
    operator = registry.find(kind)
    if operator is None or operator.evaluate is None:
        raise GraphError(f"{kind} is not a primitive")
    with np.errstate(all="ignore"):
        results = operator.evaluate(*inputs, **attrs)
    return [] if results is None else list(map(np.asarray, results if isinstance(results, list) else [results]))


def evaluate_spread(kind: str, attrs: dict[str, Any], *inputs: Array) -> list[Array]:
    """`evaluate`, with each array an argument of its own, as `derive` needs."""
    return evaluate(kind, inputs, attrs)


class Interpreter:
    def __init__(self) -> None:
        self.arrays: dict[Value, Array] = {}
        self.sizes: dict[Symbol, int] = {}

    def bind_sizes(self, symbols: Sequence[Symbol], value: Value, shape: Sequence[int]) -> None:
        for size, actual in zip(value.shape, shape, strict=True):
            if isinstance(size, Symbol) and size in symbols:
                self.sizes[size] = actual

    def run(self, block: Block, inputs: Sequence[Array]) -> list[Array]:
        self.arrays.update(zip(block.inputs, inputs, strict=True))
        for node in block.nodes:
            results = self._run_node(node, [self.arrays[value] for value in node.inputs])
            for value, result in zip(node.outputs, results, strict=True):
                self.bind_sizes(node.attrs.get("symbols", ()), value, result.shape)
                expected = self._resolve(value.shape)
                if (result.dtype, result.shape) != (value.dtype, expected):
                    raise GraphError(f"{node.kind} gave {result.dtype}{result.shape}, not {value.dtype}{expected}")
                self.arrays[value] = result
        return [self.arrays[value] for value in block.outputs]

    def _resolve(self, attribute: Any) -> Any:
        return dims.map_dims(attribute, lambda expression: dims.evaluate(expression, self.sizes))

    def _run_node(self, node: Node, inputs: list[Array]) -> list[Array]:
        if node.subgraph is not None:
            return self.run(node.subgraph, inputs)
        if node.kind == IF:
            return self.run(node.blocks[0 if inputs[0] else 1], [])
        if node.kind == LOOP:
            return self._run_loop(node, *inputs)
        if node.kind == BIND:
            self.sizes.update(zip(node.attrs["symbols"], map(int, inputs[0].ravel()), strict=True))
            return []
        return evaluate(node.kind, inputs, {name: self._resolve(value) for name, value in node.attrs.items()})

    def _run_loop(self, node: Node, limit: Array, proceed: Array, *initial: Array) -> list[Array]:
        body, symbols, carried = node.blocks[0], node.attrs["symbols"], list(initial)
        stacks: list[list[Array]] = [[] for _ in node.outputs[len(carried) :]]
        for iteration in range(int(limit)):
            if not proceed:
                break
            for value, array in zip(body.inputs[1:], carried, strict=True):
                self.bind_sizes(symbols, value, array.shape)
            proceed, *results = self.run(body, [np.asarray(iteration, np.int64), *carried])
            carried = results[: len(carried)]
            for stack, row in zip(stacks, results[len(carried) :], strict=True):
                if stack and stack[0].shape != row.shape:
                    raise RunError("a loop's stacked result changes shape between iterations")
                stack.append(row)
        for value, stack in zip(node.outputs[len(carried) :], stacks, strict=True):
            empty = () if stack else self._resolve(tuple(0 if size in symbols else size for size in value.shape))
            carried.append(np.stack(stack) if stack else np.zeros(empty, value.dtype))
        return carried
