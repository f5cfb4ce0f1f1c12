"""Runs one functional graph, as an ONNX file is. Each call is one native call, wherever it can be."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline import log
from fuseline.errors import UnsupportedError
from fuseline.formats.source import Port, Source
from fuseline.ir.custom import Operators
from fuseline.ir.objects import map_leaves
from fuseline.lower.evaluator import unknown_operators
from fuseline.lower.lowering import lower
from fuseline.lower.replan import History
from fuseline.runtime.arguments import ArgumentReader, as_array, as_map, check_against, match_arguments, split_examples
from fuseline.runtime.compiler import compiling
from fuseline.runtime.function import Function
from fuseline.runtime.runner import Runner
from fuseline.runtime.session import Session
from fuseline.runtime.tensors import is_torch_tensor, row_major, to_torch
from fuseline.runtime.tracer import Tracer
from fuseline.trace import Tensor

if TYPE_CHECKING:
    from fuseline.export.examples import Dynamic
    from fuseline.ir.graph import Graph
    from fuseline.prims.define import Array
    from fuseline.runtime.code_cache import VersionKey
    from fuseline.runtime.host.interpreter import Host
    from fuseline.runtime.profiling.profiler import Subject
    from fuseline.runtime.signature import Signature


class GraphRunner(Runner):
    def __init__(self, source: Source, session: Session, is_whole_call: bool = False) -> None:
        super().__init__(session, source.inputs, source.outputs)
        graph, history, operators = source.graph, History(), session.operators
        if any(node.kind.startswith(("com.microsoft", "com.ms.")) for node in graph.walk()):
            from fuseline.ops.microsoft.define import refuse_unhandled

            refuse_unhandled(graph)
        self._source, self._history = source, history
        self._lower = lower_whole = partial(_lower_whole, source, history, operators)
        tracer = Tracer(lambda inputs: (lower_whole(inputs), None), source.inputs, session.bounds)
        self.function = Function(session, tracer, is_whole_call)
        self._overriding: dict[frozenset[str], GraphRunner] = {}
        self._host: Host | None = None  # Set once the graph has proved not to be one native call.
        ports = (*source.inputs, *source.outputs)
        if unknown_operators(graph.walk(), operators) or any(port.containers or port.dtype == object for port in ports):
            self._host = self._make_host()

    def call(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any:
        if overridden := frozenset(port.name for port in self._source.defaults if port.name in named_inputs):
            if overridden not in self._overriding:
                self._overriding[overridden] = GraphRunner(self._source.overriding(overridden), self.session)
            return self._overriding[overridden].call(inputs, named_inputs)
        arguments = match_arguments(self.inputs, inputs, named_inputs)
        if self._host is not None:
            return self._call_on_host(self._host, arguments)
        try:
            _, results = self.function.call(list(map(as_array, arguments, self.inputs)))
        except UnsupportedError as error:
            log.write("partitions", f"the graph is not one native call: {error}")
        else:
            return map_leaves(results, to_torch) if any(map(is_torch_tensor, arguments)) else results
        first_calls = self.session.operators.first_calls
        learnt, results = len(first_calls), self._call_on_host(host := self._make_host(), arguments)
        if len(first_calls) == learnt:  # Otherwise a custom operator now has types, and the next call may be native.
            self._host = host  # Only now: a call that is refused must not slow down those that are not.
        return results

    def prepare(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> None:
        if self._host is None and not any(port.name in named_inputs for port in self._source.defaults):
            arguments = match_arguments(self.inputs, inputs, named_inputs)
            if self.compile([row_major(as_array(x, port)) for x, port in zip(arguments, self.inputs, strict=True)]):
                return
        super().prepare(inputs, named_inputs)

    def compile_ahead(self) -> None:
        from fuseline.runtime.guessing import compile_if_general

        if self._host is None:
            compile_if_general(self)

    def compile(self, arrays: Sequence[Array], is_wanted: Callable[[Signature], bool] | None = None) -> bool:
        """Have one native call for these inputs, and tell whether there is. Otherwise nothing is learnt from them."""
        with compiling():
            lengths, version = {node: set(seen) for node, seen in self._history.lengths.items()}, None
            try:
                version = self.function.prepare(arrays, is_wanted)
            except UnsupportedError as error:
                log.write("partitions", f"the graph is not one native call: {error}")
            finally:
                self._history.lengths = self._history.lengths if version else lengths
        return version is not None

    def _make_host(self) -> Host:
        with compiling():
            from fuseline.runtime.host.onnx_host import OnnxHost

            pairs = zip(self._source.graph.inputs, self.inputs, strict=True)
            ports = {value: port for value, port in pairs if not port.containers}
            host = OnnxHost(self.session, ports, self._history)
            host.fallback.check(self._source.graph)
            return host

    def _call_on_host(self, host: Host, arguments: Sequence[Any]) -> Any:
        taken, has_torch = take_arguments(self.inputs, arguments, {})
        outputs = hand_out(host.call(self._source.graph, taken)[0], has_torch)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def lower(self, inputs: list[Tensor]) -> list[Tensor]:
        return super().lower(inputs) if self._host else self._lower(inputs)

    def profiled(
        self, inputs: tuple[Any, ...], named_inputs: dict[str, Any], rewritten: bool
    ) -> tuple[Graph, list[Any]]:
        from fuseline.runtime.profiling.versions import graph_for

        source = self._source.overriding({port.name for port in self._source.defaults if port.name in named_inputs})
        args, _ = take_arguments(source.inputs, inputs, named_inputs)
        return graph_for(subject_of(source, self.session), args), args

    def source(self) -> Source:
        return self._source

    def whole_call_keys(self) -> Collection[VersionKey]:
        return self.session.code.whole_calls

    def trace(self, examples: Any, dynamic: Dynamic) -> tuple[Graph, list[str]]:
        from fuseline.export import trace_for_export
        from fuseline.export.examples import make_examples

        for port in (*self.inputs, *self.outputs):
            if port.containers or port.encoding is not None:
                raise UnsupportedError(f"cannot export '{port.name}': it is {port.encoding or 'not a tensor'}")
        arguments = match_arguments(self.inputs, *split_examples(examples))
        arrays = [row_major(as_array(value, port)) for value, port in zip(arguments, self.inputs, strict=True)]
        for port, array in zip(self.inputs, arrays, strict=True):
            check_against(port, array)
        inputs = make_examples(self.inputs, arrays, dynamic, [port.name for port in self.inputs])
        graph = trace_for_export(partial(_lower_whole, self._source, History(), Operators()), inputs)
        return graph, [port.name for port in self.outputs]


def hand_out(x: Any, has_torch: bool) -> Any:
    """The host's results may share memory with each other, with the inputs and with the model's constants."""
    if isinstance(x, list):
        return [hand_out(item, has_torch) for item in x]
    if x is None or isinstance(x, dict):
        return None if x is None else dict(x)
    array = np.array(x, order="C")
    return to_torch(array) if has_torch and array.dtype != object else array


def take_arguments(ports: Sequence[Port], inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[Any], bool]:
    """A call's arguments as the host takes them, and whether any was one of PyTorch's tensors."""
    reader, taken = ArgumentReader(), []
    for value, port in zip(match_arguments(ports, inputs, named), ports, strict=True):
        if "map" in port.containers:
            taken.append(as_map(value, port))
            continue
        taken.append(item := reader.take(value, port.type, port.name))
        if isinstance(item, np.ndarray):  # A sequence's declared shape is often that of only its first tensor.
            check_against(port, item)
    return taken, reader.has_torch


def subject_of(source: Source, session: Session) -> Subject:
    """A functional graph, as the profiler takes it."""
    from fuseline.runtime.host.onnx_host import OnnxHost
    from fuseline.runtime.profiling.profiler import Subject

    return Subject(lambda folds: source.graph.copy(), source.inputs, OnnxHost(session, {}), session)


def _lower_whole(source: Source, history: History, operators: Operators, inputs: list[Tensor]) -> list[Tensor]:
    """An output that declares no type may turn out to be a sequence or an empty optional."""
    results = lower(source.graph, inputs, history, operators=operators)
    for port, result in zip(source.outputs, results, strict=True):
        if not isinstance(result, Tensor):
            raise UnsupportedError(f"output '{port.name}' is not a tensor")
    return results
