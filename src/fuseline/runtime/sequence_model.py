"""An ONNX model whose inputs or outputs are sequences or optionals: lists of arrays, and None."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fuseline import trace as t
from fuseline.errors import InputError
from fuseline.formats.source import Port, Source
from fuseline.passes.lower import lower
from fuseline.runtime.graph_model import GraphModel
from fuseline.runtime.inputs import as_array, is_torch_tensor, match_arguments, row_major, to_torch
from fuseline.runtime.session import Session
from fuseline.runtime.versions import VersionTable

_MOST_STRUCTURES = 32


def _map_tensors(value: Any, change: Callable[[Any], Any], kind: type = list) -> Any:
    if isinstance(value, Sequence):
        return kind(_map_tensors(item, change, kind) for item in value)
    return None if value is None else change(value)


def _flatten(values: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The structure, with each tensor's place in its stead, and the tensors."""
    leaves: list[Any] = []
    places = itertools.count()
    _map_tensors(values, leaves.append)
    return _map_tensors(values, lambda _: next(places), tuple), leaves


class SequenceModel(GraphModel):
    """Native code takes and gives only tensors, so each structure of the inputs has versions of its own."""

    def __init__(self, source: Source, session: Session) -> None:
        super().__init__(source, session)
        self._tables: dict[Any, VersionTable] = {}

    def _call(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any:
        if overridden := {port.name for port in self._source.defaults if port.name in named_inputs}:
            return self._with_inputs(frozenset(overridden))(*inputs, **named_inputs)
        arguments, ports = match_arguments(self.inputs, inputs, named_inputs), list[Port]()
        taken = [_take(value, port, port.containers, ports) for value, port in zip(arguments, self.inputs, strict=True)]
        structure, arrays = _flatten(taken)
        table = self._tables.get(structure)
        if table is None:
            table = VersionTable(partial(self._lower, structure), ports, self._session)
            self._tables = dict([*self._tables.items(), (structure, table)][-_MOST_STRUCTURES:])
        version = table.resolve(arrays)
        results = version(*arrays)
        results = results if isinstance(results, tuple) else (results,)
        given = (x for value in arguments for x in (value if isinstance(value, (list, tuple)) else [value]))
        results = tuple(map(to_torch, results)) if any(map(is_torch_tensor, given)) else results
        outputs = _map_tensors(version.note, results.__getitem__)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _with_inputs(self, names: frozenset[str]) -> GraphModel:
        if names not in self._overriding:
            self._overriding[names] = SequenceModel(self._source.overriding(names), self._session)
        return self._overriding[names]

    def _lower(self, structure: Any, tensors: list[t.Tensor]) -> list[t.Tensor]:
        t.current().note, results = _flatten(lower(self._source.graph, _map_tensors(structure, tensors.__getitem__)))
        return results or [t.constant(0)]


def _take(value: Any, port: Port, containers: Sequence[str], ports: list[Port]) -> Any:
    if not containers:
        ports.append(port)
        return row_major(as_array(value, port))
    if containers[0] == "optional":
        return None if value is None else _take(value, port, containers[1:], ports)
    if containers[0] != "sequence" or not isinstance(value, (list, tuple)):
        raise InputError(f"input '{port.name}' is a {containers[0]}: give a list of arrays, not {type(value).__name__}")
    # A sequence's declared shape is often that of only its first tensor.
    members = (Port(f"{port.name}.{place}", port.dtype) for place in range(len(value)))
    return [_take(item, member, containers[1:], ports) for item, member in zip(value, members, strict=True)]
