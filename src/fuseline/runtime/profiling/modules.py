"""The profiled graphs of a module's methods. They all run on the module's one host, and so share its state."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from fuseline.formats.program import inline
from fuseline.formats.source import Port, Source
from fuseline.ir.graph import Graph, Value
from fuseline.ir.objects import Item, ScriptFunction, ScriptObject
from fuseline.ir.types import NamedType
from fuseline.runtime.function import Version
from fuseline.runtime.host.interpreter import Host
from fuseline.runtime.profiling.profiler import Subject
from fuseline.runtime.profiling.versions import ProfiledFunction, graph_for
from fuseline.runtime.session import Session

_Method = tuple[ScriptObject, ScriptFunction]


class _Rewritten:
    """The host takes a method's first argument for its object, so the graph gets one that it does not use."""

    def __init__(self, host: Host, known_ports: dict[Value, Port], ports: Sequence[Port], graph: Graph) -> None:
        host.fallback.check(graph)
        self._host, self._known_ports, self._graph = host, known_ports, Graph()
        self._graph.add_input(NamedType("NoneType"), "self")
        graph.copy_into(self._graph, {})
        known_ports.update(zip(self._graph.inputs[1:], ports, strict=True))

    def run(self, args: Sequence[Item]) -> tuple[list[Item], Version | None]:
        return self._host.call(self._graph, [None, *args])

    def discard(self) -> None:
        self._host.discard(self._graph)
        for value in self._graph.inputs[1:]:
            self._known_ports.pop(value, None)


class ModuleProfiles:
    def __init__(self, host: Host, session: Session, ports: dict[Value, Port], stored: Iterable[Sequence[Any]]) -> None:
        self._host, self._session, self._ports = host, session, ports
        self._functions: dict[_Method, ProfiledFunction] = {}
        by_method = defaultdict(list)
        for owner, function, *profile in stored:
            by_method[owner, function].append(profile)
        for method, profiles in by_method.items():
            self._function(method, profiles)

    def call(
        self, owner: ScriptObject, function: ScriptFunction, args: Sequence[Item]
    ) -> tuple[list[Item], Version | None]:
        results: tuple[list[Item], Version | None] = self._function((owner, function)).call(args)
        return results

    def graph_for(self, owner: ScriptObject, function: ScriptFunction, args: Sequence[Item], rewritten: bool) -> Graph:
        method = owner, function
        return self._function(method).rewritten(args) if rewritten else graph_for(self._subject(method), args)

    def drop_stale(self) -> None:
        for function in list(self._functions.values()):
            function.drop_stale()

    def to_store(self) -> list[tuple[Any, ...]]:
        return [(*method, *each) for method, function in list(self._functions.items()) for each in function.profiles]

    def _subject(self, method: _Method) -> Subject:
        graph = method[1].graph
        declared = zip(graph.inputs[1:], Source.from_graph(graph).inputs[1:], strict=True)
        ports = [self._ports.get(value, port) for value, port in declared]
        return Subject(partial(inline, *method), ports, self._host, self._session)

    def _function(self, method: _Method, stored: Iterable[Sequence[Any]] = ()) -> ProfiledFunction:
        if method not in self._functions:
            subject = self._subject(method)
            link = partial(_Rewritten, self._host, self._ports, subject.ports)
            self._functions.setdefault(method, ProfiledFunction(subject, link, stored))
        return self._functions[method]
