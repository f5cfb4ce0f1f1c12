"""`fuseline.load`."""

from __future__ import annotations

from collections.abc import Mapping

from fuseline import formats
from fuseline.formats.source import TORCH_DOMAINS, Source
from fuseline.runtime.graph_model import GraphModel
from fuseline.runtime.model import Model
from fuseline.runtime.session import Session


def load(
    path_or_bytes: formats.ModelFile,
    threads: int | None = None,
    bounds: Mapping[str, int] | None = None,
    strict: bool = False,
) -> Model:
    """Read a model, whose format is told by its content.

    `threads` defaults to the cores that the process may use. `bounds` maps a dimension's name, or "batch" or "seq", to
    its largest size. `strict` refuses a model that would run any tensor arithmetic outside generated code.
    """
    session = Session(threads, bounds, strict)
    source = formats.read(path_or_bytes)
    if type(source) is not Source or any(node.kind.startswith(TORCH_DOMAINS) for node in source.graph.walk()):
        from fuseline.runtime.script.model import ScriptModel

        return ScriptModel.of(source, session)
    return GraphModel(source, session)
