"""Runs a functional graph as the user's passes rewrite it for each kind of call."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline.errors import InputError, OperandError
from fuseline.formats.onnx.functions import define_operators
from fuseline.formats.source import Source
from fuseline.ir import dims
from fuseline.ir.graph import Graph
from fuseline.ir.objects import Item, map_leaves
from fuseline.runtime.function import Function
from fuseline.runtime.profiling.versions import ProfiledFunction, graph_for
from fuseline.runtime.runner import Runner
from fuseline.runtime.runners.graph import GraphRunner, subject_of, take_arguments
from fuseline.runtime.session import Session
from fuseline.runtime.tensors import to_torch
from fuseline.trace import Tensor


class _Rewritten:
    """A native version tests the graph's own guards, so it can answer the model's later calls by itself."""

    def __init__(self, runner: GraphRunner, whole_calls: Function) -> None:
        self._runner, self._whole_calls = runner, whole_calls

    def run(self, args: Sequence[Item]) -> Any:
        results = self._runner.call(tuple(args), {})
        for version in self._runner.function.versions[:1]:
            self._whole_calls.add(version, self._whole_calls.generation)
        return results

    def discard(self) -> None:
        pass


class RewrittenGraphRunner(Runner):
    def __init__(self, source: Source, session: Session) -> None:
        super().__init__(session, source.inputs, source.outputs)
        self._source, self._subject, whole_calls = source, subject_of(source, session), self.function
        self._overriding: dict[frozenset[str], RewrittenGraphRunner] = {}

        def link(graph: Graph) -> _Rewritten:
            define_operators(graph)
            return _Rewritten(GraphRunner(Source(graph, source.inputs, source.outputs), session), whole_calls)

        self._profiled = ProfiledFunction(self._subject, link, (stored[2:] for stored in source.profiles))

    def call(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any:
        if not named_inputs and (found := self.function.run(inputs)):
            return found[1]
        if overriding := self._runner_overriding(named_inputs):
            return overriding.call(inputs, named_inputs)
        args, has_torch = take_arguments(self.inputs, inputs, named_inputs)
        results = self._profiled.call(args)
        if not has_torch:
            return results
        return map_leaves(results, lambda x: to_torch(x) if isinstance(x, np.ndarray) and x.dtype != object else x)

    def _runner_overriding(self, named_inputs: dict[str, Any]) -> RewrittenGraphRunner | None:
        """For a call that gives inputs which have defaults, and so are constants in this runner's graph."""
        overridden = frozenset(port.name for port in self._source.defaults if port.name in named_inputs)
        if overridden and overridden not in self._overriding:
            if not self.session.passes:
                names = ", ".join(map(repr, sorted(overridden)))
                raise InputError(
                    f"the model was saved as its passes had rewritten it, with {names} as a constant. "
                    "Load it with those `passes`"
                )
            source = replace(self._source.overriding(overridden), profiles=())
            self._overriding[overridden] = RewrittenGraphRunner(source, self.session)
        return self._overriding.get(overridden)

    def profiled(
        self, inputs: tuple[Any, ...], named_inputs: dict[str, Any], rewritten: bool
    ) -> tuple[Graph, list[Item]]:
        if overriding := self._runner_overriding(named_inputs):
            return overriding.profiled(inputs, named_inputs, rewritten)
        args, _ = take_arguments(self.inputs, inputs, named_inputs)
        return self._profiled.rewritten(args) if rewritten else graph_for(self._subject, args), args

    def lower(self, inputs: list[Tensor]) -> list[Tensor]:
        """The graph for the traced call's types. Its guards become those of the trace."""
        shapes = [[dims.traced_value(size) for size in x.shape] for x in inputs]
        arrays = [np.empty(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True)]
        try:  # In a context of its own, since a pass must not find itself under a trace.
            graph = contextvars.Context().run(self._profiled.rewritten, arrays, may_run=False)
        except (OperandError, InputError):
            GraphRunner(self._source, self.session).lower(inputs)  # The same error, in terms of the trace's own sizes.
            raise
        return GraphRunner(replace(self._source, graph=graph), self.session).lower(inputs)

    def source(self) -> Source:
        return replace(self._source, profiles=tuple((None, None, *each) for each in self._profiled.profiles))
