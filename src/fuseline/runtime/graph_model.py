"""A model that is one graph from tensors to tensors, as an ONNX file is: each call is one native call."""

from __future__ import annotations

from functools import partial
from typing import Any

from fuseline.errors import UnsupportedError
from fuseline.formats.source import Source
from fuseline.passes.lower import lower, unsupported
from fuseline.runtime.inputs import as_array, is_torch_tensor, match_arguments, to_torch
from fuseline.runtime.model import Model
from fuseline.runtime.session import Session
from fuseline.runtime.shelf import Compiled
from fuseline.runtime.versions import VersionTable


class GraphModel(Model):
    def __init__(self, source: Source, session: Session, is_whole_call: bool = False) -> None:
        super().__init__(session, source.inputs, source.outputs)
        if missing := unsupported(source.graph):
            raise UnsupportedError(f"the model uses operators that Fuseline cannot run: {', '.join(missing)}")
        self._source = source
        self._table = VersionTable(partial(lower, source.graph), source.inputs, session, is_whole_call)
        self._overriding: dict[frozenset[str], GraphModel] = {}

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
        arguments = match_arguments(self.inputs, inputs, named_inputs)
        results = self._table(*map(as_array, arguments, self.inputs))
        if not any(map(is_torch_tensor, arguments)):
            return results
        return tuple(map(to_torch, results)) if isinstance(results, tuple) else to_torch(results)
