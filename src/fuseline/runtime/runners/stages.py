"""Runs a graph that has strings or maps at its ends, as a converted scikit-learn pipeline does.

The host's operators on the inputs all run first, and those that lead only to outputs run last. What lies between is
one graph, and usually one native call, however the file interleaves them. No interpreter stands in the way.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from fuseline.formats.source import Port, Source
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.objects import Item
from fuseline.lower.evaluator import is_constant
from fuseline.ops.strings.define import ML, runs_on_host, string_results
from fuseline.runtime.compiler import compiling
from fuseline.runtime.host.string_call import string_call
from fuseline.runtime.runners.graph import GraphRunner, hand_out, take_arguments
from fuseline.runtime.session import Session

Step: TypeAlias = tuple[Callable[..., Sequence[Item]], Sequence[int]]  # A function, and where its operands are held.


def runner_with_stages(source: Source, session: Session) -> GraphRunner:
    graph = source.graph
    ports = zip(graph.inputs, source.inputs, strict=True)
    strings = {value for value, port in ports if port.dtype == object and port.containers in ((), ("map",))}
    hosted = []
    for node in graph.nodes:
        if not session.operators.runs(node) and runs_on_host(node, not strings.isdisjoint(node.inputs)):
            hosted.append(node)
            strings.update(string_results(node, strings))
    ready, first, last = set(graph.inputs), dict[Node, None](), {graph.end: None}
    for node in hosted:
        if all(value in ready or is_constant(value.node) for value in node.inputs):
            first[node] = None
            ready.update(node.outputs)
    for node in reversed(hosted):
        if node not in first and all(use.node in last for value in node.outputs for use in value.uses):
            last[node] = None
    if not first and len(last) == 1:
        return GraphRunner(source, session, is_whole_call=True)
    return StagedRunner(source, session, list(first), list(last)[:0:-1])


class StagedRunner(GraphRunner):
    """A call keeps its values in a list: constants, inputs, and then the results of each stage, in order."""

    def __init__(self, source: Source, session: Session, first: Sequence[Node], last: Sequence[Node]) -> None:
        super().__init__(source, session)
        graph, staged = source.graph, {*first, *last}
        inner = [node for node in graph.nodes if node not in staged and not is_constant(node)]
        made = {value for node in inner for value in node.outputs}
        used_inside = dict.fromkeys(value for node in inner for value in node.dependencies())
        used_outside = dict.fromkeys(value for node in (*first, *last, graph.end) for value in node.inputs)
        constants = {x: x.node.attrs.get("value") for x in used_outside if x.node and is_constant(x.node)}
        found, finished = ([value for node in nodes for value in node.outputs] for nodes in (first, last))
        self._inner = [node for node in graph.nodes if is_constant(node) and node.output in used_inside] + inner
        self._ports = dict(zip(graph.inputs, source.inputs, strict=True))
        self._entering = [value for value in (*graph.inputs, *found) if value in used_inside]
        self._leaving = [value for value in used_outside if value in made]
        places = {x: place for place, x in enumerate((*constants, *graph.inputs, *found, *self._leaving, *finished))}
        self._constants, self._arguments = list(constants.values()), [places[value] for value in self._entering]
        self._found = [places[value] for value in self._entering if value not in self._ports]
        self._first, self._last = (
            [(string_call(node), [places[value] for value in node.inputs]) for node in nodes] for nodes in (first, last)
        )
        # Some results are new. Any other may share memory, or be handed out twice.
        self._outputs = [
            (places[x], (x in made or _is_new(x)) and x not in graph.outputs[:place])
            for place, x in enumerate(graph.outputs)
        ]
        self._cores: dict[Hashable, GraphRunner] = {}
        # Where the native entry takes every input as it comes, that checks them too.
        is_direct = self._entering == list(graph.inputs) and not first and self._leaving
        self._direct = (
            self._core((), ()).function if is_direct and used_outside.keys().isdisjoint(graph.inputs) else None
        )

    def call(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any:
        results = self._direct.latest(*inputs) if self._direct and not named_inputs else None
        if results is not None:
            held, has_torch = [*self._constants, *inputs], False
        elif named_inputs and any(port.name in named_inputs for port in self._source.defaults):
            return super().call(inputs, named_inputs)
        else:
            taken, has_torch = take_arguments(self.inputs, inputs, named_inputs)
            held = self._constants + taken
            _run(self._first, held)
            results = self._call_core(held) if self._leaving else ()
        held += (results,) if len(self._leaving) == 1 else results
        _run(self._last, held)
        outputs = [
            held[at] if is_new and not has_torch else hand_out(held[at], has_torch) for at, is_new in self._outputs
        ]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _call_core(self, held: list[Item]) -> Any:
        args, found = [held[place] for place in self._arguments], [held[place] for place in self._found]
        key = tuple([(x.dtype, x.ndim) for x in found])
        core = self._cores.get(key) or self._core(key, found)
        results = core.function.latest(*args)
        return core.call(tuple(args), {}) if results is None else results

    def _core(self, key: Hashable, found: Sequence[Item]) -> GraphRunner:
        """The graph between the stages. It takes `found` from the first stage, whose sizes may all vary."""
        with compiling():
            graph, arrays, values = Graph(), iter(found), dict[Value, Value]()
            ports = [self._ports.get(x) or _port(f"{x.name}.{n}", next(arrays)) for n, x in enumerate(self._entering)]
            for value, port in zip(self._entering, ports, strict=True):
                values[value] = graph.add_input(value.type, port.name)
            for node in self._inner:
                graph.append(node.copy(values))
            graph.outputs = [values[value] for value in self._leaving]
            source = Source(graph, tuple(ports), tuple(Port(value.name) for value in self._leaving))
            return self._cores.setdefault(key, GraphRunner(source, self.session))


def _is_new(value: Value) -> bool:
    while value.node and value.node.kind == "onnx::Identity" and value.node.inputs[0].use_count == 1:
        value = value.node.inputs[0]
    return value.node is not None and value.node.kind in (f"{ML}ZipMap", f"{ML}LabelEncoder")


def _port(name: str, x: Item) -> Port:
    return Port(name, x.dtype, (None,) * x.ndim)


def _run(steps: Sequence[Step], held: list[Item]) -> None:
    for call, places in steps:
        held += call(held[places[0]]) if len(places) == 1 else call(*[held[place] for place in places])
