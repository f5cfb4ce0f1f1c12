"""What a compiled version assumes of its inputs. The native entry tests the same; this says why a call fails."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fuseline.ir import dims
from fuseline.ir.dims import Shape, Symbol

if TYPE_CHECKING:
    from fuseline.ir.graph import Graph, Node
    from fuseline.ir.types import DType
    from fuseline.prims.define import Array


class Guard(NamedTuple):
    """A step of the entry's tests. Its `kind` is one of:

    "bind": the symbols in `sizes` take the elements of the input at `place`.
    "guard": the condition in `sizes` must hold.
    "value": the input at `place` must have the bytes in `content`, which is hexadecimal.
    """

    kind: str
    origin: str
    place: int = 0
    sizes: Shape = ()
    content: str = ""


@dataclass(frozen=True)
class Signature:
    inputs: tuple[tuple[str, DType, Shape], ...]
    guards: tuple[Guard, ...]

    @classmethod
    def of(cls, graph: Graph) -> Signature:
        from fuseline.trace.context import is_prologue

        inputs = tuple((value.name, value.dtype, value.shape) for value in graph.inputs)
        return cls(inputs, tuple(_guard(node, graph) for node in graph.nodes if is_prologue(node)))

    def __len__(self) -> int:
        """One guard for each input's type, and those that lowering added."""
        return len(self.inputs) + sum(guard.kind != "bind" for guard in self.guards)

    def failed_guard(self, arrays: Sequence[Array]) -> str | None:
        """The first guard that a call fails, in words."""
        if len(arrays) != len(self.inputs):
            return f"it has {len(arrays)} inputs, not {len(self.inputs)}"
        values: dict[Any, int] = {}
        for (name, dtype, shape), array in zip(self.inputs, arrays, strict=True):
            if array.dtype != dtype or array.ndim != len(shape):
                return f"input '{name}' is {array.dtype}{array.shape}, not {dtype}{shape}"
            for size, actual in zip(shape, array.shape, strict=True):
                if isinstance(size, Symbol) and actual <= size.interval[1]:
                    values.setdefault(size, actual)
        for (name, _, shape), array in zip(self.inputs, arrays, strict=True):
            expected = tuple(dims.substitute(size, values) for size in shape)
            if expected != array.shape:
                return f"input '{name}' has shape {array.shape}, not {expected}"
        for kind, origin, place, sizes, content in self.guards:
            if kind == "bind":
                values.update(zip(sizes, map(int, arrays[place].flat), strict=True))
            elif kind == "guard" and not dims.evaluate(sizes[0], values):
                known = ", ".join(sorted(f"{symbol}={values[symbol]}" for symbol in dims.symbols_of(sizes[0])))
                return f"{origin} assumed {sizes[0]}, but {known}"
            elif kind == "value" and arrays[place].tobytes().hex() != content:
                return f"{origin} assumed that {self._value_of(place, content)}"
        return None

    def in_words(self) -> list[str]:
        lines = [f"'{name}' is {dtype}[{', '.join(map(str, shape))}]" for name, dtype, shape in self.inputs]
        for kind, origin, place, sizes, content in self.guards:
            if kind != "bind":
                lines.append(f"{sizes[0] if kind == 'guard' else self._value_of(place, content)}, for {origin}")
        return lines

    def _value_of(self, place: int, content: str) -> str:
        name, dtype, shape = self.inputs[place]
        elements = np.frombuffer(bytes.fromhex(content), dtype).tolist()
        return f"input '{name}' is {elements if shape else elements[0]}"


def _guard(node: Node, graph: Graph) -> Guard:
    origin = str(node.origin)
    if node.kind == "fsl::guard":
        return Guard("guard", origin, sizes=(node.attrs["condition"],))
    place = graph.inputs.index(node.inputs[0])
    if node.kind == "fsl::guard_value":
        return Guard("value", origin, place, content=node.attrs["value"].tobytes().hex())
    return Guard("bind", origin, place, tuple(node.attrs["symbols"]))
