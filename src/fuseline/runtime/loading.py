"""`fuseline.load`."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial

from fuseline import formats
from fuseline.errors import FormatError
from fuseline.formats.source import Source
from fuseline.ir.registry import TORCH_DOMAINS
from fuseline.runtime.model import Model
from fuseline.runtime.saved.cache import Entry
from fuseline.runtime.saved.file import SavedFile
from fuseline.runtime.saved.model import UnreadModel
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
    A saved model keeps its `bounds`, and a `threads` of 1, unless others are given.
    """
    started, saved = time.time_ns(), SavedFile.open(path_or_bytes)
    if saved:
        threads = saved.threads if threads is None else threads
    session = Session(threads, saved.bounds if saved and bounds is None else bounds, strict)
    model = _start(path_or_bytes, saved, session, started)
    if bounds:
        session.warn_of_unused_bounds(model._inputs)
    return model


def _start(path_or_bytes: formats.ModelFile, saved: SavedFile | None, session: Session, started: int) -> Model:
    """From the file's own code if that fits, or else from the disk cache, or else from the graph alone."""
    if saved and saved.stock(session):
        return _read_when_needed(saved, session, lambda: model_of(saved.source(), session))
    entry = Entry.of(path_or_bytes, session)
    if entry and (cached := entry.find()) and cached.stock(session) and cached.has_source:
        return _read_when_needed(cached, session, partial(_read_cached, cached, entry, session))
    source = saved.source() if saved else formats.read(path_or_bytes)
    if entry and entry.watch(source, started):
        entry.follow(session)
    return model_of(source, session)


def read_source(model: formats.ModelFile) -> Source:
    """The source graph in a file of any format, `.fsl` included."""
    saved = SavedFile.open(model)
    return saved.source() if saved else formats.read(model)


def _read_when_needed(saved: SavedFile, session: Session, read: Callable[[], Model]) -> Model:
    """A graph that every call needs is read at once, so that `load` refuses what it would refuse of the original."""
    return UnreadModel(saved, session, read) if session.shelf.has_whole_call else read()


def _read_cached(cached: SavedFile, entry: Entry, session: Session) -> Model:
    try:
        source = cached.source()
    except FormatError:
        entry.discard()
        if not entry.is_current():
            raise FormatError("the model's file has changed, and its cached copy is damaged. Load it again") from None
        source = read_source(entry.original)
    entry.follow(session)
    return model_of(source, session)


def _is_module(source: Source) -> bool:
    return type(source) is not Source or any(node.kind.startswith(TORCH_DOMAINS) for node in source.graph.walk())


def model_of(source: Source, session: Session) -> Model:
    if _is_module(source):
        from fuseline.formats.program import ModuleSource
        from fuseline.runtime.saved.captures import CAPTURES, CapturesModel
        from fuseline.runtime.script.model import ScriptModel

        if isinstance(source, ModuleSource) and CAPTURES in source.root.script_class.constants:
            return CapturesModel(source, session)
        return ScriptModel.of(source, session)
    from fuseline.ops.microsoft.define import refuse_unhandled
    from fuseline.runtime.graph_model import GraphModel

    refuse_unhandled(source.graph)
    session.source_to_cache = lambda: source
    return GraphModel(source, session, is_whole_call=True)
