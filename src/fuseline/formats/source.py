"""What a reader gives: a model's source graph, and how it is called."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fuseline.ir.dims import Expr
from fuseline.ir.graph import Graph, Value
from fuseline.ir.types import DType, ListType, OptionalType, TensorType, Type

MOST_NODES = 2_000_000  # In a model, once its calls are inlined.


@dataclass(frozen=True)
class Port:
    """An input or output as the model declares it. A declared output's shape is often wrong, so nothing relies on it.

    A size is fixed (an int) or dynamic (its name, or None). `containers` are the "sequence", "optional" or "map"
    around the tensor, outermost first. A type that no primitive holds, such as float8 or int4, is passed as uint8,
    a byte for each element, and `encoding` names it. `key` is the dtype of a map's keys.
    """

    name: str
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    containers: tuple[str, ...] = ()
    encoding: DType | None = None
    key: DType | None = None

    @property
    def type(self) -> Type:
        shape = None if self.shape is None else tuple(None if isinstance(size, str) else size for size in self.shape)
        result: Type = TensorType(self.dtype, shape)
        for container in reversed(self.containers):
            result = OptionalType(result) if container == "optional" else ListType(result)
        return result


@dataclass(frozen=True)
class Source:
    """`inputs` and `outputs` match those of `graph`.

    `defaults` are further inputs that a caller may give. In `graph` each is a constant of the same name, so that it
    folds and packs like any weight.

    `profiles` are the graphs that a user's passes made of it, and that run in its place. Each is an object and its
    method, or None twice, followed by the fields of a `Profile`.
    """

    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    defaults: tuple[Port, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    external_files: tuple[str, ...] = ()  # What was read besides the model's own file, relative to its folder.
    profiles: tuple[tuple[Any, ...], ...] = ()

    @classmethod
    def from_graph(cls, graph: Graph) -> Source:
        """A bare graph, whose own names and types say how it is called."""
        inputs = tuple(_port(value, f"input{place}") for place, value in enumerate(graph.inputs))
        return cls(graph, inputs, tuple(_port(value, f"output{place}") for place, value in enumerate(graph.outputs)))

    def overriding(self, names: Collection[str]) -> Source:
        """This model with these of its `defaults` as its last inputs, in the order of `defaults`."""
        graph, ports = self.graph.copy(), tuple(port for port in self.defaults if port.name in names)
        constants = {value.name: node for node in graph.nodes for value in node.outputs if not node.inputs}
        for port in ports:
            constants[port.name].output.replace_uses(graph.add_input(port.type, port.name))
            constants[port.name].erase()
        kept = tuple(port for port in self.defaults if port.name not in names)
        return replace(self, graph=graph, inputs=self.inputs + ports, defaults=kept)


def _port(value: Value, fallback_name: str) -> Port:
    if not isinstance(value.type, TensorType):
        return Port(value.name or fallback_name)
    shape = value.type.shape
    sizes = None if shape is None else tuple(str(size) if isinstance(size, Expr) else size for size in shape)
    return Port(value.name or fallback_name, value.type.dtype, sizes)
