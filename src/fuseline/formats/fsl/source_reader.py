"""Reads the portable half of a `.fsl` file. It builds only the values that the format lists, and runs nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline.errors import FormatError, UnsupportedError
from fuseline.formats.fsl.container import Json, Reader, reporting_damage
from fuseline.formats.fsl.signature import TYPE_CLASSES, decode_dim, decode_dtype, decode_port
from fuseline.formats.onnx.functions import define_operators
from fuseline.formats.program import ModuleSource
from fuseline.formats.source import Port, Source
from fuseline.ir import objects, types
from fuseline.ir.graph import Block, Graph, Node, Origin, Value
from fuseline.prims.define import Array


def read_source(
    reader: Reader, inputs: tuple[Port, ...], outputs: tuple[Port, ...], unpack: Callable[[Json], Array] | None = None
) -> Source:
    """`unpack` gives a storage that an entry of the disk cache has only as a packed weight."""
    with reporting_damage(reader.label):
        document = reader.json(reader.index["source"])
        if unpack is None and any(isinstance(storage, dict) for storage in document["storages"]):
            raise FormatError(f"{reader.label} is an entry of the disk cache. Load the model's own file")
        decoder = _Decoder(reader, document, unpack)
        if "module" in document:
            extra_files = {name: reader.blob(span).tobytes() for name, span in document["extra_files"].items()}
            source: Source = ModuleSource.of(decoder.value(document["module"]), extra_files=extra_files)
        else:
            source = Source.from_graph(decoder.graph(document["graph"]))
            if (len(inputs), len(outputs)) != (len(source.inputs), len(source.outputs)):
                raise ValueError("its ports are not those of its graph")
        define_operators(source.graph)
        defaults, metadata = tuple(map(decode_port, document["defaults"])), dict(document["metadata"])
        profiles = decoder.value(document.get("profiles", ["tuple"]))
        for *_, graph, _ in profiles:
            define_operators(graph)
        return replace(source, inputs=inputs, outputs=outputs, defaults=defaults, metadata=metadata, profiles=profiles)


def _names(names: Json) -> tuple[str, ...]:
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a name is not a string")
    return tuple(names)


class _Decoder:
    def __init__(self, reader: Reader, document: Json, unpack: Callable[[Json], Array] | None) -> None:
        self._label, self._records = reader.label, document["objects"]
        self._objects: dict[int, Any] = {}
        # A module may write to its tensors, so it gets copies. A graph's weights stay in the file.
        read = reader.copy if "module" in document else reader.blob
        self._storages = [unpack(x) if unpack and isinstance(x, dict) else read(x) for x in document["storages"]]

    def value(self, encoded: Json) -> Any:
        match encoded:
            case None | bool() | int() | float() | str():
                return encoded
            case ["ref", int(place)]:
                if place not in self._objects:
                    self._objects[place] = self._shared(self._records[place], place)
                return self._objects[place]
            case ["tuple", *members]:
                return self._all(members)
            case ["named_tuple", name, fields, *members]:
                return objects.named_tuple(name, tuple(fields))(*self._all(members))
            case ["scalar", array]:
                return self.value(array)[()]
            case ["float", text]:
                return float(text)
            case ["complex", *parts]:
                return complex(*self._all(parts))
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["device", name]:
                return objects.Device(name)
            case ["dtype", name]:
                return decode_dtype(name)
            case ["size", size]:
                return decode_dim(size)
            case ["enum", enum, name, value]:
                return objects.EnumMember(enum, name, self.value(value))
            case ["uninitialized"]:
                return objects.UNINITIALIZED
            case ["graph", block]:
                return self.graph(block)
        raise ValueError("a value is of no known kind")

    def _all(self, members: Sequence[Json]) -> tuple[Any, ...]:
        return tuple(map(self.value, members))

    def _named(self, table: Json) -> dict[str, Any]:
        return {name: self.value(value) for name, value in table.items()}

    def _shared(self, record: Json, place: int) -> Any:
        """A container is registered before its members are read, since a member may refer back to it."""
        made: Any
        match record:
            case ["tensor", dtype, shape, strides, storage, offset]:
                made = self._tensor(np.dtype(str(dtype)), shape, strides, storage, offset)
            case ["strings", shape, *members]:
                made = np.array(self._all(members), object).reshape(shape)
            case ["list", *members]:
                made = self._objects[place] = []
                made.extend(self._all(members))
            case ["dict", *pairs]:
                made = self._objects[place] = {}
                made.update(map(self._all, pairs))
            case ["object", script_class, attributes]:
                made = self._objects.setdefault(place, objects.ScriptObject(self.value(script_class)))
                made.attributes.update(self._named(attributes))
            case ["class", str(name), bool(is_module), methods, attribute_types, constants]:
                made = self._objects[place] = objects.ScriptClass(name, is_module)
                made.methods, made.attribute_types, made.constants = map(
                    self._named, (methods, attribute_types, constants)
                )
            case ["function", str(name), parameters, defaults, returns, body]:
                build = functools.partial(self._body, body)
                made = objects.ScriptFunction(
                    name, _names(parameters), build, self._named(defaults), self.value(returns)
                )
            case _:
                made = TYPE_CLASSES[record[0]](*self._all(record[1:]))
        return made

    def _tensor(self, dtype: types.DType, shape: Json, strides: Json, storage: int | None, offset: int) -> Array:
        if dtype.hasobject or offset < 0 or (storage is None) != (0 in shape):
            raise ValueError("a tensor does not fit its storage")
        if storage is None:
            return np.empty(shape, dtype)
        if not self._storages[storage].size:  # NumPy checks a view's bounds only in a buffer that is not empty.
            raise ValueError("a tensor's storage is empty")
        return np.ndarray(shape, dtype, self._storages[storage], offset, strides)

    def _body(self, body: Json) -> Graph:
        if isinstance(body, str):
            raise UnsupportedError(body)
        with reporting_damage(self._label):
            return self.graph(body)

    def graph(self, encoded: Json) -> Graph:
        graph = Graph()
        self._fill(graph, encoded, [])
        return graph

    def _declared(self, pair: Json) -> tuple[types.Type, str]:
        name, type = self._all(pair)
        if not isinstance(name, str) or not isinstance(type, types.Type):
            raise ValueError("a value lacks its name or its type")
        return type, name

    def _fill(self, block: Block, encoded: Json, defined: list[Value]) -> None:
        inputs, nodes, outputs = encoded
        defined += [block.add_input(*self._declared(pair)) for pair in inputs]
        for kind, operands, results, attrs, origin, blocks, subgraph in nodes:
            node = Node(kind, [defined[number] for number in operands], (), self._named(attrs), Origin(*_names(origin)))
            for inner in blocks:
                self._fill(node.add_block(), inner, defined)
            node.subgraph = self.value(subgraph)
            defined += [node.add_output(*self._declared(pair)) for pair in results]
            block.append(node)
        block.outputs = [defined[number] for number in outputs]
