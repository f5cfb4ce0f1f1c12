"""A model as `fuseline opt` rewrites it, with its weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from fuseline import files
from fuseline.cli.support.samples import make_inputs
from fuseline.errors import FuselineError, UnsupportedError
from fuseline.formats import Source
from fuseline.formats.program import ModuleSource, inline
from fuseline.ir import Graph, Rule, rewrite
from fuseline.ir.custom import assuming_pure
from fuseline.ir.objects import ScriptObject
from fuseline.ir.registry import ONNX_DOMAINS, TORCH_DOMAINS
from fuseline.lower.evaluator import unknown_operators
from fuseline.lower.state import Slot, State
from fuseline.runtime.loading import runner_for
from fuseline.runtime.model import model_of, ports_of
from fuseline.runtime.profiling.memory_use import MemoryUse
from fuseline.runtime.session import Session
from fuseline.runtime.store import file


def _not_here(*operands: object, **attributes: object) -> None:
    raise UnsupportedError("the operator is known only by its name")


class Rewriting:
    """An operator that nothing defines is taken for a custom one, which `load` will ask for."""

    def __init__(self, source: Source, rules: Sequence[Rule], passes: Sequence[Callable[[Graph], object]]) -> None:
        if source.profiles:
            raise FuselineError("the model has already been rewritten. Apply all the rules to the original")
        self._source, self._rules, self._passes = source, rules, passes
        self._session, self._custom, self._is_for_shapes = Session(passes=[self._apply]), list[str](), False

    def for_shapes(self, shapes: Sequence[str]) -> Graph:
        runner, self._is_for_shapes = runner_for(self._source, self._session), True
        graph, _ = runner.profiled((), make_inputs(ports_of(model_of(runner)), shapes, {}), rewritten=True)
        self._source = runner.source()
        return graph

    def for_any_call(self) -> Graph:
        source, folded = self._source, dict[tuple[ScriptObject, str], bool]()
        if not isinstance(source, ModuleSource):
            self._apply(source.graph)
            return source.graph
        if (forward := source.root.script_class.methods.get("forward")) is None or source.unrestored:
            raise FuselineError("this module can be rewritten only for a call. Give its inputs' shapes with --shape")
        state, memory = State(), MemoryUse(inline(source.root, forward))
        state.adopt(source.root)
        for item in memory.written_constants():
            state.will_write(item)

        def folds(owner: ScriptObject, name: str) -> bool:
            return state.fold(Slot(owner.attributes, name)) and folded.setdefault((owner, name), True)

        graph, entry = inline(source.root, forward, folds), Graph()
        for value in graph.inputs:
            entry.add_input(value.type, value.name)
        self._apply(graph)
        self._source = replace(source, profiles=((source.root, forward, entry, graph, tuple(folded)),))
        return graph

    def save(self, path: Path) -> str:
        with files.writing(path) as stream:
            file.write(stream, self._source, (), (), self._session, operators=self._custom)
        needs = f", and needs `operators` for {', '.join(self._custom)}" if self._custom else ""
        takes = "calls that pass the profile's guards" if self._is_for_shapes else "any call"
        return f"wrote {path}: {path.stat().st_size / 1e6:.1f} MB. It takes {takes}{needs}\n"

    def _apply(self, graph: Graph) -> None:
        """A trial finds the custom operators, since a rule must know that one stands for no write or view."""
        trial = graph.copy()
        for rule in self._rules:
            rewrite(trial, rule)
        with assuming_pure(_custom_kinds(trial)):
            for rule in self._rules:
                rewrite(graph, rule)
            for apply in self._passes:
                apply(graph)
        self._custom = _custom_kinds(graph)
        self._session.operators.functions.update(dict.fromkeys(self._custom, _not_here))


def _custom_kinds(graph: Graph) -> list[str]:
    return [kind for kind in unknown_operators(graph.walk()) if not kind.startswith((*TORCH_DOMAINS, *ONNX_DOMAINS))]
