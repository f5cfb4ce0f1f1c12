"""Writes the portable half of a `.fsl` file: a source graph, or a module's objects and methods, and the weights."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fuseline.errors import FuselineError, UnsupportedError
from fuseline.formats.fsl.container import Json, Span, Writer
from fuseline.formats.fsl.signature import TYPE_CLASSES, encode_dim, encode_dtype, encode_port
from fuseline.formats.program import ModuleSource
from fuseline.formats.source import Source
from fuseline.ir import types
from fuseline.ir.dims import Expr
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.ir.objects import Device, EnumMember, ScriptClass, ScriptFunction, ScriptObject, Uninitialized
from fuseline.prims.define import Array

_SHARED = (np.ndarray, list, dict, ScriptFunction, ScriptClass, ScriptObject)  # Stored once, and referred to.
_TYPE_TAGS = {kind: tag for tag, kind in TYPE_CLASSES.items()}


def write_source(source: Source, writer: Writer, add_storage: Callable[[Array], Json] | None = None) -> Span:
    """`add_storage` takes the place of `writer.add` for the tensors' memory."""
    encoder = _Encoder()
    document = {"defaults": list(map(encode_port, source.defaults)), "metadata": dict(source.metadata)}
    if isinstance(source, ModuleSource):
        document["module"] = encoder.value(source.root)
        document["extra_files"] = {name: writer.add_bytes(data) for name, data in source.extra_files.items()}
    else:
        document["graph"] = encoder.block(source.graph, {})
    if source.profiles:
        document["profiles"] = encoder.value(source.profiles)
    document["storages"] = encoder.write_storages(add_storage or writer.add)
    return writer.add_json({**document, "objects": encoder.objects})


def build_functions(source: Source) -> None:
    """Build each graph that `write_source` will need, so that writing changes nothing and is safe on any thread."""
    if isinstance(source, ModuleSource):
        _Encoder().value(source.root)


class _Encoder:
    def __init__(self) -> None:
        self.objects: list[Json] = []
        self._places: dict[int, tuple[int, object]] = {}  # By id. Holding the object stops its id being reused.
        self._types: dict[types.Type, Json] = {}
        self._tensors: list[tuple[Array, list[Json]]] = []

    def value(self, value: Any) -> Json:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if not isinstance(value, _SHARED):
            return self._immutable(value)
        if id(value) not in self._places:
            place = len(self.objects)
            self._places[id(value)] = place, value
            self.objects.append(None)
            self.objects[place] = self._shared(value)
        return ["ref", self._places[id(value)][0]]

    def _all(self, values: Iterable[Any]) -> list[Json]:
        return list(map(self.value, values))

    def _named(self, values: dict[str, Any]) -> Json:
        return {name: self.value(value) for name, value in values.items()}

    def _immutable(self, value: Any) -> Json:
        match value:
            case np.generic():
                return ["scalar", self.value(np.asarray(value))]
            case float():
                return ["float", repr(value)]
            case complex():
                return ["complex", *self._all((value.real, value.imag))]
            case bytes():
                return ["bytes", value.hex()]
            case Device():
                return ["device", str(value)]
            case tuple() if hasattr(value, "_fields"):
                return ["named_tuple", type(value).__name__, value._fields, *self._all(value)]
            case tuple():
                return ["tuple", *self._all(value)]
            case np.dtype():
                return ["dtype", encode_dtype(value)]
            case Expr():
                return ["size", encode_dim(value)]
            case EnumMember():
                return ["enum", value.enum, value.name, self.value(value.value)]
            case Uninitialized():
                return ["uninitialized"]
            case Graph():
                return ["graph", self.block(value, {})]
            case types.Type() if type(value) in _TYPE_TAGS:
                if value not in self._types:
                    self.objects.append([_TYPE_TAGS[type(value)], *self._all(vars(value).values())])
                    self._types[value] = ["ref", len(self.objects) - 1]
                return self._types[value]
        raise UnsupportedError(f"the model holds a {type(value).__name__}, which cannot be saved")

    def _shared(self, value: Any) -> Json:
        match value:
            case np.ndarray() if value.dtype == object:
                return ["strings", value.shape, *self._all(value.flat)]
            case np.ndarray():
                self._tensors.append((value, ["tensor", encode_dtype(value.dtype), value.shape, value.strides]))
                return self._tensors[-1][1]
            case list():
                return ["list", *self._all(value)]
            case dict():
                return ["dict", *map(self._all, value.items())]
            case ScriptObject():
                return ["object", self.value(value.script_class), self._named(value.attributes)]
            case ScriptClass():
                tables = self._named(value.methods), self._named(value.attribute_types), self._named(value.constants)
                return ["class", value.name, value.is_module, *tables]
        body = self._body(value)
        return ["function", value.name, value.parameters, self._named(value.defaults), self.value(value.returns), body]

    def _body(self, function: ScriptFunction) -> Json:
        """A function that cannot be read may never be called, so its refusal is saved in its place."""
        try:
            graph = function.graph
        except FuselineError as error:
            return str(error)
        return self.block(graph, {})

    def block(self, block: Block, numbers: dict[Value, int]) -> Json:
        inputs = self._define(block.inputs, numbers)
        nodes = [self._node(node, numbers) for node in block.nodes]
        return [inputs, nodes, [numbers[value] for value in block.outputs]]

    def _node(self, node: Node, numbers: dict[Value, int]) -> Json:
        origin = node.origin.operator, node.origin.scope, node.origin.location, *filter(None, [node.origin.layer])
        inputs, blocks = [numbers[value] for value in node.inputs], [self.block(b, numbers) for b in node.blocks]
        outputs = self._define(node.outputs, numbers)
        return [node.kind, inputs, outputs, self._named(node.attrs), origin, blocks, self.value(node.subgraph)]

    def _define(self, values: Iterable[Value], numbers: dict[Value, int]) -> Json:
        for value in values:
            numbers[value] = len(numbers)
        return [[value.name, self.value(value.type)] for value in values]

    def write_storages(self, add: Callable[[Array], Json]) -> list[Json]:
        """Tensors that overlap share a storage, so that tied weights and views stay what they are."""
        extents: list[list[int]] = []
        for array, record in sorted(self._tensors, key=lambda pair: byte_bounds(pair[0])):
            low, high = byte_bounds(array)
            if not array.size:
                record += [None, 0]
                continue
            if not extents or low >= extents[-1][1]:
                extents.append([low, high])
            extents[-1][1] = max(extents[-1][1], high)
            record += [len(extents) - 1, array.ctypes.data - extents[-1][0]]
        memory = ((ctypes.c_uint8 * (high - low)).from_address(low) for low, high in extents)
        return [add(np.ctypeslib.as_array(storage)) for storage in memory]
