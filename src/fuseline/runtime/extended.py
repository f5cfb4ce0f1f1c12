"""Saving and exporting a model in which the user's passes, operators or back ends have a part."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fuseline.errors import UnsupportedError
from fuseline.formats.source import Source
from fuseline.runtime.arguments import split_examples
from fuseline.runtime.session import Session

if TYPE_CHECKING:
    from fuseline.export.examples import Dynamic
    from fuseline.ir.graph import Graph
    from fuseline.runtime.runner import Runner


def what_load_needs(source: Source, session: Session) -> dict[str, list[str]]:
    """Entries for the index of a `.fsl` file. Refuses a model that no file could give back."""
    if session.passes and not source.profiles:
        raise UnsupportedError("a model with passes is saved as they rewrote it for the calls so far, so call it first")
    operators, graphs = session.operators, [graph for *_, graph, _ in source.profiles] or [source.graph]
    names = operators.names_in(node for graph in graphs for node in graph.nodes)
    if groups := [name for name in names if name not in operators.functions]:
        raise UnsupportedError(
            f"cannot save {', '.join(groups)}: a back end's function cannot be stored. "
            "Load the original model with the same `passes` instead"
        )
    kinds = [kind for kind in operators.functions if kind in operators.tallies]  # Other methods' are among these.
    return {"operators": kinds} if kinds else {}


def trace_for_export(runner: Runner, examples: Any, dynamic: Dynamic) -> tuple[Graph, list[str]]:
    """As `Runner.trace`, of the model as its passes rewrite it for these examples."""
    from fuseline.formats.graphs import read_graph
    from fuseline.runtime.loading import runner_for

    session, is_rewritten = runner.session, runner.session.is_rewritten
    if is_rewritten or session.operators.functions or session.operators.tallies:
        graph, args = runner.profiled(*split_examples(examples), is_rewritten)
        if names := session.operators.names_in(graph.nodes):
            raise UnsupportedError(f"cannot export {', '.join(names)}: ONNX cannot hold your own code")
        if is_rewritten:
            source = read_graph(graph)
            if len(source.outputs) == len(runner.outputs):
                source = replace(source, outputs=runner.outputs)
            runner, examples = runner_for(source, Session(1)), tuple(args)
    return runner.trace(examples, dynamic)
