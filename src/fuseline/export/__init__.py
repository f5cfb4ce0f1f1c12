"""Writing a model as ONNX, from its primitives and composites."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import FuselineError, UnsupportedError
from fuseline.export import guards
from fuseline.export.files import save
from fuseline.export.protos import GraphWriter
from fuseline.export.translate import translate
from fuseline.ir.graph import Graph
from fuseline.ir.registry import NEWEST_OPSET
from fuseline.trace.signature import TensorFunction

OLDEST_OPSET, DEFAULT_OPSET = 9, 18


def trace_for_export(function: TensorFunction, examples: Sequence[t.Example]) -> Graph:
    """As `trace_function`, but a branch on a dynamic size stays a branch wherever both sides can be lowered."""

    def for_export(inputs: list[t.Tensor]) -> Sequence[t.Tensor]:
        t.current().for_export = True
        return function(inputs)

    graph = t.trace_function(for_export, examples)
    if guards.narrows_the_model(graph):
        with contextlib.suppress(FuselineError):
            general = t.trace_function(for_export, examples, hinted=False)
            if not guards.checks_fix_a_size(general, graph):
                return general
    return graph


def write_onnx(graph: Graph, path: str | os.PathLike[str], opset: int | None, output_names: Sequence[str]) -> None:
    """Write a primitive graph. Its inputs keep their names, and its symbols are the dynamic dimensions."""
    opset = DEFAULT_OPSET if opset is None else opset
    if not isinstance(opset, int) or not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise UnsupportedError(f"cannot export to opset {opset!r}: choose one from {OLDEST_OPSET} to {NEWEST_OPSET}")
    graph = graph.copy()
    guards.turn_into_checks(graph)
    translate(graph, opset)
    writer = GraphWriter(opset)
    save(writer.write(graph, output_names), writer.weights, opset, path)
