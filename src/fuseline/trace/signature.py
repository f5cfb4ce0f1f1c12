"""Lowering a function of tensors for one call: which of its inputs' sizes are symbols, and which are fixed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fuseline.errors import UnsupportedError
from fuseline.ir.dims import Dim, Symbol
from fuseline.ir.graph import Graph, Value
from fuseline.ir.types import NATIVE_DTYPES, TensorType
from fuseline.prims.define import Array
from fuseline.trace.context import Trace
from fuseline.trace.tensor import Tensor

TensorFunction: TypeAlias = Callable[[list[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Example:
    """An input of the call being compiled. `symbols` names each axis that may vary, and has None for a fixed one."""

    name: str
    array: Array
    symbols: tuple[str | None, ...]


def trace_function(function: TensorFunction, examples: Sequence[Example]) -> Graph:
    """The primitive graph of `function`, valid for every call that fits its input types and passes its guards."""
    graph = Graph()
    arrays: dict[Value, Array] = {}
    trace = Trace(graph, arrays)
    # A shared name only suggests that two sizes are equal, so it gives one symbol only where they are.
    symbols: dict[tuple[str, int], Symbol] = {}
    for example in examples:
        if example.array.dtype not in NATIVE_DTYPES:
            raise UnsupportedError(f"input '{example.name}' holds {example.array.dtype}, which is not supported")
        shape: list[Dim] = []
        for name, size in zip(example.symbols, example.array.shape, strict=True):
            if name is not None and (name, size) not in symbols:
                symbols[name, size] = trace.symbol(name, hint=size)
            shape.append(size if name is None else symbols[name, size])
        arrays[graph.add_input(TensorType(example.array.dtype, tuple(shape)), example.name)] = example.array
    with trace:
        graph.outputs = [result.value for result in function([Tensor(value) for value in graph.inputs])]
    return graph
