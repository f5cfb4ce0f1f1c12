"""The digest of a primitive graph. Graphs with the same one compute the same function."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.ir.dims import Symbol

if TYPE_CHECKING:
    from fuseline.ir.graph import Block, Value
    from fuseline.prims.define import Array


def fingerprint(graph: Block, with_weights: bool = True) -> str:
    """Weights are the constants outside any group, which generated code reads from memory."""
    return hashlib.sha256(ascii(list(_lines(graph, {}, with_weights))).encode()).hexdigest()


def _lines(block: Block, numbers: dict[Value, int], with_weights: bool) -> Iterator[Any]:
    def define(values: tuple[Value, ...]) -> list[Any]:
        return [(numbers.setdefault(x, len(numbers)), x.dtype.name, _describe(x.shape)) for x in values]

    yield "block", define(tuple(block.inputs))
    for node in block.nodes:
        attrs = _describe(node.attrs) if with_weights or node.kind != "fsl::constant" else None
        yield node.kind, str(node.origin), [numbers[value] for value in node.inputs], attrs
        for body in node.bodies:
            yield from _lines(body, numbers, with_weights or body is node.subgraph)
        yield define(node.outputs)
    yield "return", [numbers[value] for value in block.outputs]


def _describe(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, _content(value)
    if isinstance(value, Symbol):
        return value.name, value.interval, value.hint is None
    if isinstance(value, dict):
        return {name: _describe(member) for name, member in value.items()}
    return list(map(_describe, value)) if isinstance(value, (tuple, list)) else value


def _content(array: Array) -> Any:
    """Read in the order of memory, so that a transposed or broadcast weight costs no copy."""
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    data = np.ascontiguousarray(distinct.transpose(order)).reshape(-1).view(np.uint8)
    return order, distinct.shape, hashlib.sha256(data.data).hexdigest()
