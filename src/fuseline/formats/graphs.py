"""A graph in memory as a model's source."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fuseline.formats.source import Port, Source
from fuseline.ir.call_sites import read_only
from fuseline.ir.effects import all_within
from fuseline.ir.graph import Graph, Value
from fuseline.ir.objects import Item, ScriptObject, like
from fuseline.ir.printer import value_names
from fuseline.ir.types import ListType, TensorType
from fuseline.ir.verifier import verify


def read_graph(graph: Graph) -> Source:
    verify(graph, types=False)
    copy = detached(graph, lambda array: False)
    names = value_names(copy)
    for value in (*copy.inputs, *copy.outputs):  # A call tells its inputs apart by name.
        value.name = value.name and names[value]
    source = Source.from_graph(copy)
    return replace(source, inputs=tuple(map(_with_containers, source.inputs, copy.inputs)))


def _with_containers(port: Port, value: Value) -> Port:
    """A group of an ONNX graph may take a sequence, which must not be read as one array."""
    is_sequence = isinstance(value.type, ListType) and isinstance(value.type.element, TensorType)
    return replace(port, containers=("sequence",)) if is_sequence else port


def detached(graph: Graph, is_constant: Callable[[Item], bool]) -> Graph:
    """A copy that shares nothing that can change. Arrays that are read-only or constant are not copied."""
    copies: dict[int, Item] = {}

    def own(item: Item) -> Item:
        if id(item) in copies:
            return copies[id(item)]
        if isinstance(item, np.ndarray):
            copies[id(item)] = read_only(item) if not item.flags.writeable or is_constant(item) else own_array(item)
        elif isinstance(item, ScriptObject):
            copies[id(item)] = ScriptObject(item.script_class)
            copies[id(item)].attributes.update(own(item.attributes))
        elif isinstance(item, (list, tuple)):
            copies[id(item)] = like(item, list(map(own, item)))
        elif isinstance(item, dict):
            copies[id(item)] = {key: own(member) for key, member in item.items()}
        return copies.get(id(item), item)

    def own_array(array: Item) -> Item:
        """Views of one array stay so."""
        base = array.base
        if (
            not isinstance(base, np.ndarray)
            or not base.flags.c_contiguous
            or not base.flags.writeable
            or not array.size
        ):
            return array.copy(order="K")
        if id(base) not in copies:
            copies[id(base)] = base.copy()
        memory = copies[id(base)].reshape(-1).view(np.uint8)
        return np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - base.ctypes.data, array.strides)

    copy = graph.copy()
    for node in all_within(copy.nodes):
        node.attrs = {name: own(value) for name, value in node.attrs.items()}
    return copy
