"""A model that is one graph without state, as an ONNX file is. Each call is one native call, wherever it can be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline import log
from fuseline.errors import InputError, UnsupportedError
from fuseline.formats.source import Port, Source
from fuseline.lower.onnx import lower, unsupported
from fuseline.runtime.inputs import as_array, check_against, is_torch_tensor, match_arguments, row_major, to_torch
from fuseline.runtime.model import Model
from fuseline.runtime.session import Session
from fuseline.runtime.shelf import Compiled
from fuseline.runtime.versions import VersionTable

if TYPE_CHECKING:
    from fuseline.runtime.onnx_host.driver import Host

_MOST_RECOMPILES = 2  # Past this, a graph with sequences is taken to have been unrolled anew for each length.


class GraphModel(Model):
    def __init__(self, source: Source, session: Session, is_whole_call: bool = False) -> None:
        super().__init__(session, source.inputs, source.outputs)
        self._source = source
        self._table = VersionTable(partial(lower, source.graph), source.inputs, session, is_whole_call)
        self._overriding: dict[frozenset[str], GraphModel] = {}
        self._host: Host | None = None
        ports = (*source.inputs, *source.outputs)
        if unsupported(source.graph) or any(port.containers or port.dtype == object for port in ports):
            self._host = self._make_host()

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        version = self._table.latest
        if version is not None and not named_inputs:
            result = version.entry(*inputs)
            if result.__class__ is not bytes:
                return result
            if result:
                version.executable.fail(result)
        return self._call(inputs, named_inputs)

    def _to_export(self, examples: Any, dynamic: Any) -> Any:
        from fuseline.runtime.export import trace_source

        return trace_source(self._source, examples, dynamic)

    def _to_save(self) -> tuple[Source, list[Compiled]]:
        return self._source, self._session.shelf.everything()

    def _call(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any:
        if overridden := frozenset(port.name for port in self._source.defaults if port.name in named_inputs):
            if overridden not in self._overriding:
                self._overriding[overridden] = GraphModel(self._source.overriding(overridden), self._session)
            return self._overriding[overridden](*inputs, **named_inputs)
        arguments = match_arguments(self._inputs, inputs, named_inputs)
        if self._host is None and self.stats.guard_failures >= _MOST_RECOMPILES and self._uses_containers:
            self._host = self._make_host()
        if self._host is not None:
            return self._call_on_host(self._host, arguments)
        try:
            results = self._table(*map(as_array, arguments, self._inputs))
        except UnsupportedError as error:
            log.write("partitions", f"the graph is not one native call: {error}")
        else:
            if not any(map(is_torch_tensor, arguments)):
                return results
            return tuple(map(to_torch, results)) if isinstance(results, tuple) else to_torch(results)
        results = self._call_on_host(host := self._make_host(), arguments)
        self._host = host  # Only now: a call that is refused must not slow down those that are not.
        return results

    @cached_property
    def _uses_containers(self) -> bool:
        from fuseline.runtime.onnx_host.driver import uses_containers

        return uses_containers(self._source.graph)

    def _make_host(self) -> Host:
        from fuseline.runtime.onnx_host.driver import Host

        return Host(self._source, self._session)

    def _call_on_host(self, host: Host, arguments: Sequence[Any]) -> Any:
        taken = [_take(value, port, port.containers) for value, port in zip(arguments, self._inputs, strict=True)]
        outputs = _map_arrays(host(*taken), np.ndarray.copy)
        given = (x for value in arguments for x in (value if isinstance(value, (list, tuple)) else [value]))
        if any(map(is_torch_tensor, given)):
            outputs = _map_arrays(outputs, lambda x: x if x.dtype == object else to_torch(x))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_map_arrays(item, change) for item in value]
    return None if value is None else change(np.asarray(value))


def _take(value: Any, port: Port, containers: Sequence[str]) -> Any:
    if not containers:
        array = np.asarray(value, object) if port.dtype == object else row_major(as_array(value, port))
        if array.dtype == object and not all(isinstance(item, (str, bytes)) for item in array.flat):
            raise InputError(f"input '{port.name}' must be an array of strings")
        check_against(port, array)
        return array
    if containers[0] == "optional":
        return None if value is None else _take(value, port, containers[1:])
    if containers[0] != "sequence":
        raise UnsupportedError(f"input '{port.name}' is a {containers[0]}, which is not supported")
    if not isinstance(value, (list, tuple)):
        raise InputError(f"input '{port.name}' is a sequence: give a list of arrays, not {type(value).__name__}")
    # A sequence's declared shape is often that of only its first tensor.
    return [_take(item, Port(f"{port.name}.{place}", port.dtype), containers[1:]) for place, item in enumerate(value)]
