"""What a compiled version assumes of its inputs. The native entry tests the same; this says why a call fails."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fuseline.ir import dims
from fuseline.ir.dims import Shape, Symbol
from fuseline.structs import frozen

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


@frozen
class Signature:
    """`aliases` has the place of each input that a call updates in place, and the shape of the result left in it."""

    inputs: tuple[tuple[str, DType, Shape], ...]
    guards: tuple[Guard, ...]
    aliases: tuple[tuple[int, Shape], ...] = ()

    @classmethod
    def of(cls, graph: Graph) -> Signature:
        from fuseline.prims.control import WRITE_BACK
        from fuseline.trace.context import is_prologue

        inputs = tuple((value.name, value.dtype, value.shape) for value in graph.inputs)
        guards = tuple(_guard(node, graph) for node in graph.nodes if is_prologue(node))
        write_backs = (node for node in graph.nodes if node.kind == WRITE_BACK)
        return cls(inputs, guards, tuple((graph.inputs.index(x.inputs[0]), x.attrs["extent"]) for x in write_backs))

    def __len__(self) -> int:
        """One guard for each input's type, and those that lowering added."""
        return len(self.inputs) + sum(guard.kind != "bind" for guard in self.guards)

    def failed_guard(self, arrays: Sequence[Array]) -> str | None:
        """The first guard that a call fails, in words. A lack of room for an alias is not one."""
        return self._bind(arrays, {})

    def extents(self, arrays: Sequence[Array]) -> dict[int, tuple[int, ...]]:
        """By place, the room that each aliased input needs in a call that passes the guards."""
        self._bind(arrays, values := dict[Any, int]())
        evaluate = functools.cache(lambda extent: tuple(dims.evaluate(size, values) for size in extent))
        return {place: evaluate(extent) for place, extent in self.aliases}

    def _bind(self, arrays: Sequence[Array], values: dict[Any, int]) -> str | None:
        if len(arrays) != len(self.inputs):
            return f"it has {len(arrays)} inputs, not {len(self.inputs)}"
        for (name, dtype, shape), array in zip(self.inputs, arrays, strict=True):
            if array.dtype != dtype or array.ndim != len(shape):
                return f"input '{name}' is {array.dtype}{array.shape}, not {dtype}{shape}"
            for size, actual in zip(shape, array.shape, strict=True):
                if isinstance(size, Symbol) and actual <= size.interval[1]:
                    values.setdefault(size, actual)
        shape_of = functools.cache(lambda shape: tuple(dims.substitute(size, values) for size in shape))
        for (name, _, shape), array in zip(self.inputs, arrays, strict=True):
            if (expected := shape_of(shape)) != array.shape:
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
