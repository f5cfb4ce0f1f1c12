"""Branches and loops on the host, whose values may change in rank, dtype and kind."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import TensorType
from fuseline.ops.onnx.control import Blocks
from fuseline.prims.define import Array
from fuseline.runtime.onnx_host.containers import concat


def _branch(node: Node, blocks: Blocks, condition: Array) -> list[Any]:
    return blocks[0 if condition.item() else 1]()


def _loop(node: Node, blocks: Blocks, limit: Any = None, proceed: Any = None, *initial: Any) -> list[Any]:
    carried, steps = list(initial), []
    proceed = np.array(True) if proceed is None else proceed
    for iteration in itertools.count() if limit is None else range(limit.item()):
        if not proceed.item():
            break
        proceed, *results = blocks[0](np.array(iteration, np.int64), proceed, *carried)
        carried = results[: len(initial)]
        steps.append(results[len(initial) :])
    return carried + _stack(steps, node.outputs[len(initial) :])


def _scan(node: Node, blocks: Blocks, *operands: Array) -> list[Any]:
    def settings(name: str) -> Any:
        return itertools.chain(node.attrs.get(name, ()), itertools.repeat(0))

    count = len(operands) - node.attrs["num_scan_inputs"]
    carried, steps = list(operands[:count]), []
    inputs = zip(operands[count:], settings("scan_input_axes"), settings("scan_input_directions"), strict=False)
    columns = [np.moveaxis(x, axis, 0)[:: -1 if backwards else 1] for x, axis, backwards in inputs]
    for rows in zip(*columns, strict=True):
        results = blocks[0](*carried, *map(np.asarray, rows))
        carried = results[:count]
        steps.append(results[count:])
    stacks = _stack(steps, node.outputs[count:])
    outputs = zip(stacks, settings("scan_output_axes"), settings("scan_output_directions"), strict=False)
    return carried + [np.moveaxis(x[:: -1 if backwards else 1], 0, axis) for x, axis, backwards in outputs]


def _stack(steps: Sequence[Sequence[Array]], outputs: Sequence[Value]) -> list[Array]:
    return [
        concat([step[place] for step in steps], axis=0, new_axis=1) if steps else _no_rows(value)
        for place, value in enumerate(outputs)
    ]


def _no_rows(value: Value) -> Array:
    if not isinstance(value.type, TensorType) or value.type.dtype is None:
        raise UnsupportedError(f"there are no iterations, and the body declares no type for '{value.name}'")
    return np.empty([size if isinstance(size, int) else 0 for size in value.type.shape or (0,)], value.type.dtype)


def _map_over(node: Node, blocks: Blocks, items: list[Array], *others: Any) -> list[Any]:
    columns = [x if isinstance(x, list) else [x] * len(items) for x in (items, *others)]
    if len({len(column) for column in columns}) > 1:
        raise OperandError(f"the sequences differ in length: {[len(column) for column in columns]}")
    results = [blocks[0](*arguments) for arguments in zip(*columns, strict=True)]
    return [[result[place] for result in results] for place in range(len(node.outputs))]


OPERATORS: dict[str, Callable[..., list[Any]]] = {
    "onnx::If": _branch,
    "onnx::Loop": _loop,
    "onnx::Scan": _scan,
    "onnx::SequenceMap": _map_over,
}
