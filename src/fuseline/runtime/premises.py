"""What a compiled version assumes of its inputs. The native entry tests the same; this says why a call fails."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline.ir import dims
from fuseline.ir.dims import Symbol
from fuseline.ir.graph import Graph
from fuseline.prims.control import BIND
from fuseline.prims.define import Array
from fuseline.trace.context import is_prologue


class Premises:
    def __init__(self, graph: Graph) -> None:
        self._inputs = [(value.name, value.dtype, value.shape) for value in graph.inputs]
        self._prologue = [
            (node.kind, node.attrs, [graph.inputs.index(value) for value in node.inputs], node.origin)
            for node in filter(is_prologue, graph.nodes)
        ]

    def __len__(self) -> int:
        """One guard for each input's type, and those that lowering added."""
        return len(self._inputs) + sum(kind != BIND for kind, *_ in self._prologue)

    def objection(self, arrays: Sequence[Array]) -> str | None:
        """The first guard that a call fails, in words."""
        if len(arrays) != len(self._inputs):
            return f"it has {len(arrays)} inputs, not {len(self._inputs)}"
        values: dict[Symbol, int] = {}
        for (name, dtype, shape), array in zip(self._inputs, arrays, strict=True):
            if array.dtype != dtype or array.ndim != len(shape):
                return f"input '{name}' is {array.dtype}{array.shape}, not {dtype}{shape}"
            for size, actual in zip(shape, array.shape, strict=True):
                if isinstance(size, Symbol) and actual <= size.interval[1]:
                    values.setdefault(size, actual)
        for (name, _, shape), array in zip(self._inputs, arrays, strict=True):
            expected = tuple(dims.substitute(size, values) for size in shape)
            if expected != array.shape:
                return f"input '{name}' has shape {array.shape}, not {expected}"
        for kind, attrs, places, origin in self._prologue:
            if kind == BIND:
                values.update(zip(attrs["symbols"], map(int, arrays[places[0]].flat), strict=True))
            elif kind == "fsl::guard" and not dims.evaluate(attrs["condition"], values):
                known = ", ".join(
                    sorted(f"{symbol}={values[symbol]}" for symbol in dims.symbols_of(attrs["condition"]))
                )
                return f"{origin} assumed {attrs['condition']}, but {known}"
            elif kind == "fsl::guard_value" and arrays[places[0]].tobytes() != attrs["value"].tobytes():
                return f"{origin} assumed that input '{self._inputs[places[0]][0]}' is {attrs['value'].tolist()}"
        return None
