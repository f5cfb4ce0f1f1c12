"""`fuseline.load`."""

from __future__ import annotations

import copyreg
import io
import pickle
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fuseline import formats
from fuseline.collection import without_collection
from fuseline.errors import UnsupportedError, reporting_memory
from fuseline.formats.source import Source
from fuseline.interrupts import whole_imports
from fuseline.ir.constants import CONSTANT
from fuseline.ir.custom import Operators
from fuseline.ir.effects import GUARD, all_within
from fuseline.ir.graph import Graph
from fuseline.ir.registry import ONNX_DOMAINS, TORCH_DOMAINS
from fuseline.runtime.compiler import compiling
from fuseline.runtime.model import Model, inputs_of, model_of, session_of, source_of, to_bytes
from fuseline.runtime.runner import Runner
from fuseline.runtime.session import Session, UserPass
from fuseline.runtime.store import file
from fuseline.runtime.store.cache import CacheEntry
from fuseline.runtime.store.file import SavedFile
from fuseline.runtime.store.snapshots import open_saved

if TYPE_CHECKING:
    from fuseline.formats.onnx.parsed import ParsedModel

_TABULAR = "ai.onnx.ml::", "onnx::TfIdfVectorizer"


def load(
    path_or_bytes: formats.ModelFile | Graph,
    threads: int | None = None,
    bounds: Mapping[str, int] | None = None,
    strict: bool = False,
    *,
    precision: str | None = None,
    passes: Iterable[UserPass] = (),
    operators: Mapping[str, Any] | None = None,
) -> Model:
    """Read a model, whose format is told by its content, or take an `ir.Graph` as one.

    `threads` defaults to the physical cores that the process may use. `bounds` maps a dimension's name, or "batch" or
    "seq", to its largest size.
    `strict` refuses a model that would run any tensor arithmetic outside generated code.
    `precision="int8"` runs large products and convolutions in bytes, which is faster and less accurate.
    Each of `passes` edits a call's profiled graph before it is compiled. `operators` maps a kind, such as "my::conv",
    to the Python callable or ctypes function pointer that runs it.
    A saved model keeps its `bounds`, its `precision` and a `threads` of 1, unless others are given.
    """
    with whole_imports(), reporting_memory(), without_collection():
        started, saved = time.time_ns(), None if isinstance(path_or_bytes, Graph) else open_saved(path_or_bytes)
        if saved:
            threads = saved.threads if threads is None else threads
            precision = saved.precision if precision is None else precision
        limits = saved.bounds if saved and bounds is None else bounds
        session = Session(threads, limits, strict, precision, passes, operators)
        model = _start(path_or_bytes, saved, session, started)
    if bounds:
        session.warn_of_unused_bounds(inputs_of(model))
    return model


def _start(path_or_bytes: formats.ModelFile | Graph, saved: SavedFile | None, session: Session, started: int) -> Model:
    """From the file's own code if that fits, or else from the disk cache, or else from the graph alone."""
    if saved:
        saved.require_operators(session)
    if session.is_extended or isinstance(path_or_bytes, Graph):
        with compiling():
            return model_of(runner_for(saved.source() if saved else formats.read(path_or_bytes), session))
    if saved and saved.offer_code(session):
        return _stored_model(saved, session, None)
    entry = CacheEntry.of(path_or_bytes, session)
    if entry and (cached := entry.find()) and cached.offer_code(session):
        session.is_from_cache = True
        if cached.has_source:
            return _stored_model(cached, session, entry)
    with compiling():
        parsed = saved.source() if saved else formats.parse(path_or_bytes, session.threads)
        if entry and entry.watch(parsed.external_files, started):
            entry.follow(session)
        if isinstance(parsed, Source):
            return model_of(runner_for(parsed, session))
        label = formats.label_of(path_or_bytes)
        if entry:
            return _start_like_others(parsed, label, session, entry)
        return model_of(runner_for(formats.source_from(parsed, label), session))


class _LateSource:
    """Reads the source once, under `COMPILING`, and then lets go of the parsed file."""

    def __init__(self, parsed: ParsedModel, label: str) -> None:
        self._held: Source | ParsedModel = parsed
        self._label = label

    def __call__(self) -> Source:
        if not isinstance(self._held, Source):
            self._held = formats.source_from(self._held, self._label)
        return self._held


def _start_like_others(parsed: ParsedModel, label: str, session: Session, entry: CacheEntry) -> Model:
    """From the recipe of an ONNX model that differs only in its weights. If none serves, this model leaves one."""
    from fuseline.runtime.store import pickles
    from fuseline.runtime.store.recipes import Recipe, recipe_key
    from fuseline.runtime.store.recorder import Recorder

    source, key = _LateSource(parsed, label), recipe_key(parsed, session)
    if entry.is_followed:
        session.recorder = Recorder(source, parsed.arrays, key)
    recipe: Recipe | None = pickles.read(entry.store, key)
    if recipe is None or (version := recipe.follow(parsed.arrays, session)) is None:
        return model_of(runner_for(source(), session))
    session.code.add_stored([(version.key, not version.key.route, lambda: version)])
    session.is_from_cache, session.source_to_cache = True, source
    entry.write_unread(session)
    return Model(session, recipe.inputs, recipe.outputs, lambda: runner_for(source(), session), parsed.metadata())


def _stored_model(saved: SavedFile, session: Session, entry: CacheEntry | None) -> Model:
    def read() -> Runner:
        source = saved.source()
        if entry:
            entry.follow(session)
        return runner_for(source, session)

    # A graph that every call needs is read at once, so that `load` refuses what it would refuse of the original.
    can_wait = session.code.whole_calls or session.code.routed()
    return Model(session, saved.inputs, saved.outputs, read, saved.graph_metadata) if can_wait else model_of(read())


def read_source(model: formats.ModelFile) -> Source:
    """The source graph in a file of any format, `.fsl` included."""
    saved = SavedFile.open(model)
    return saved.source() if saved else formats.read(model)


def runner_for(source: Source, session: Session) -> Runner:
    """Each kind is imported only when it is needed, since an ONNX model starts sooner without PyTorch's operators."""
    session.is_rewritten |= bool(source.profiles)
    if type(source) is Source and _is_functional(source.graph):
        if is_tabular := prepare_tabular(source, session.operators):
            session.recorder = None  # Preparing it has read constants that were not sealed.
        if session.is_rewritten:
            from fuseline.runtime.runners.rewritten import RewrittenGraphRunner

            return RewrittenGraphRunner(source, session)
        from fuseline.runtime.runners.graph import GraphRunner

        session.source_to_cache = lambda: source
        if is_tabular:
            from fuseline.runtime.runners.stages import runner_with_stages

            return runner_with_stages(source, session)
        return GraphRunner(source, session, is_whole_call=True)
    from fuseline.formats.program import ModuleSource
    from fuseline.runtime.runners.captures import CAPTURES, SavedCaptureRunner
    from fuseline.runtime.runners.module import ModuleRunner

    if isinstance(source, ModuleSource) and CAPTURES in source.root.script_class.constants:
        return SavedCaptureRunner(source, session)
    return ModuleRunner.of(source, session)


def prepare_tabular(source: Source, operators: Operators) -> bool:
    """Whether the graph has strings or classical machine learning. If so, it is made ready to lower, in place."""
    has_strings = any(port.dtype == object for port in (*source.inputs, *source.outputs))
    if not has_strings and not any(node.kind.startswith(_TABULAR) for node in source.graph.walk()):
        return False
    from fuseline.ops.ml.loading import prepare

    prepare([node for node in source.graph.walk() if not operators.runs(node)])
    return True


def _is_functional(graph: Graph) -> bool:
    """Guards, constants and groups are PyTorch's by name, but serve an ONNX graph too."""
    kinds = {inner.kind for inner in all_within(graph.nodes) if not inner.subgraph}
    of_torch = {kind for kind in kinds if kind.startswith(TORCH_DOMAINS)}
    return not of_torch or (of_torch <= {GUARD, CONSTANT} and any(kind.startswith(ONNX_DOMAINS) for kind in kinds))


def _reduce(model: Model) -> tuple[Any, ...]:
    """Stored pickles call `load` by this module's name, with these four arguments. The bytes hold the rest."""
    session = session_of(model)
    options = session.requested_threads, None, session.strict
    if not session.is_extended:
        return load, (to_bytes(model), *options)
    functions = session.operators.functions
    if refused := [kind for kind, function in functions.items() if not _can_be_pickled(function)]:
        raise UnsupportedError(
            f"the model cannot be pickled, since {', '.join(refused)} cannot. Define each at the top level of a "
            "module, or `save` the model and give `load` the operators"
        )
    if not session.passes or not _can_be_pickled(session.passes):
        return partial(load, operators=functions), (to_bytes(model), *options)
    stream = io.BytesIO()
    file.write(stream, replace(source_of(model), profiles=()), (), (), session)
    return partial(load, operators=functions, passes=session.passes), (stream.getvalue(), *options)


def _can_be_pickled(item: object) -> bool:
    try:
        return bool(pickle.dumps(item))
    except (pickle.PicklingError, AttributeError, TypeError, ValueError):
        return False


copyreg.pickle(Model, _reduce)
