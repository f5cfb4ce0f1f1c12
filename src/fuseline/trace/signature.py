"""Lowering a function of tensors for one call: which of its inputs' sizes are symbols, and which are fixed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TypeAlias

from fuseline.errors import UnsupportedError
from fuseline.ir.dims import LARGEST_SIZE, Dim, Symbol
from fuseline.ir.graph import Graph, Value
from fuseline.ir.types import NATIVE_DTYPES, TensorType
from fuseline.prims.define import Array
from fuseline.structs import frozen
from fuseline.trace.context import Trace
from fuseline.trace.tensor import Tensor

TensorFunction: TypeAlias = Callable[[list[Tensor]], Sequence[Tensor]]


@frozen
class Example:
    """An input of the call being compiled. `symbols` names each axis that may vary, and has None for a fixed one."""

    name: str
    array: Array
    symbols: tuple[str | None, ...]
    bounds: tuple[int | None, ...] = ()  # The largest size of each axis that has one.


def trace_function(function: TensorFunction, examples: Sequence[Example], hinted: bool = True) -> Graph:
    """The primitive graph of `function`, valid for every call that fits its input types and passes its guards.

    Unless `hinted`, nothing is assumed of a symbol or of an input's contents, so no guard is made.
    """
    graph = Graph()
    arrays: dict[Value, Array] = {}
    trace = Trace(graph, arrays if hinted else None)
    # A shared name only suggests that two sizes are equal, so it gives one symbol only where they are.
    symbols: dict[tuple[str, int], Symbol] = {}
    for example in examples:
        if example.array.dtype not in NATIVE_DTYPES:
            raise UnsupportedError(f"input '{example.name}' holds {example.array.dtype}, which is not supported")
        shape: list[Dim] = []
        for name, size, bound in zip_longest(example.symbols, example.array.shape, example.bounds):
            if name is not None and (name, size) not in symbols:
                symbol = trace.symbol(name, high=bound or LARGEST_SIZE, hint=size if hinted else None)
                symbols[name, size] = symbol.as_input_axis(len(shape))
            shape.append(size if name is None else symbols[name, size])
        arrays[graph.add_input(TensorType(example.array.dtype, tuple(shape)), example.name)] = example.array
    with trace:
        graph.outputs = [result.value for result in function([Tensor(value) for value in graph.inputs])]
    return graph
