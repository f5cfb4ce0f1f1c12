"""A function of arrays, as a guarded table of compiled versions."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from fuseline import log
from fuseline.cpu.launch.pool import shared_pool
from fuseline.errors import InputError
from fuseline.runtime.arguments import check_against
from fuseline.runtime.compiler import compile_graph, compiling, linking
from fuseline.runtime.fingerprint import fingerprint
from fuseline.runtime.signature import Signature
from fuseline.runtime.store import partitions
from fuseline.runtime.store.cache import store_for
from fuseline.runtime.tensors import row_major

if TYPE_CHECKING:
    from fuseline.prims.define import Array
    from fuseline.runtime.code_cache import Symbols, VersionData, VersionKey
    from fuseline.runtime.session import Session
    from fuseline.runtime.tracer import Tracer

MOST_VERSIONS = 16  # Past this, the one that was used longest ago is dropped.
_numbers = itertools.count()


class Version:
    """One compilation, linked into this process. `entry(*arrays)` gives the results, or None if a guard fails.

    `note` is what the traced function left with its results: for a partition, its epilogue.
    """

    def __init__(self, data: VersionData, session: Session, note: Any = None) -> None:
        self.key, self.note, self.number = data.key, note, next(_numbers)
        self.entry = session.backend.load(data.program, data.weights, session.streams)
        stats = session.stats
        stats.guards, stats.kernels, stats.arena_bytes = len(data.key.signature), data.launches, data.arena_bytes


def _no_entry(*arguments: Any) -> None:
    return None


def _results_of(function: Function, *arguments: Any) -> Any:
    found = function.run(arguments)
    return found and found[1]


class Function:
    """A call tries the versions in memory. Then it looks among the stored ones, and then it compiles.

    The oldest that fits takes it: a later one may fit too, but sum in another order, and so change a result's bits.
    `is_whole_call` says that the function is the session's whole model, and a `route` that it is the whole model
    working in place. One without a `tracer` never compiles.
    `versions` has the one used last first. `latest` is its own entry if it is also the oldest, and else `run`.
    `generation` counts the calls of `clear`, so that a call that was under way then cannot put its version back.
    """

    def __init__(
        self, session: Session, tracer: Tracer | None = None, is_whole_call: bool = False, route: str = ""
    ) -> None:
        self._session, self._tracer, self._is_whole_call = session, tracer, is_whole_call
        self._route = route
        self.versions: tuple[Version, ...] = ()
        self._by_age: list[Version] = []
        self.latest: Callable[..., Any] = _no_entry
        self.generation = 0

    def run(self, arrays: Sequence[Any]) -> tuple[Version, Any] | None:
        """The oldest version in memory that takes `arrays` as they are, and its results."""
        generation = self.generation
        for version in self._by_age:
            if (results := version.entry(*arrays)) is not None:
                if self.versions[:1] != (version,):
                    self.add(version, generation)
                return version, results
        return None

    def call(self, arrays: Sequence[Array]) -> tuple[Version, Any]:
        """As `run`, for arrays of any layout, and with a version that is loaded or compiled if need be."""
        if found := self.run(arrays) or self.run(arrays := list(map(row_major, arrays))):
            return found
        version = self.prepare(arrays)
        if found := self.run(arrays):
            return found
        if version is not None and version not in self.versions:  # Other threads' versions have pushed it out.
            return self.call(arrays)
        raise InputError(f"the call fits no compiled version: {version and version.key.signature.failed_guard(arrays)}")

    def add(self, version: Version, generation: int) -> None:
        versions = (version, *(other for other in self.versions if other is not version))[:MOST_VERSIONS]
        by_age = sorted(versions, key=attrgetter("number"))
        # Weakly, since a cycle would keep a dropped model's weights until the next collection.
        latest = version.entry if version is by_age[0] else partial(_results_of, weakref.proxy(self))
        if generation == self.generation:
            self.versions, self._by_age, self.latest = versions, by_age, latest

    def signatures(self) -> list[Signature]:
        """Of the versions in memory, and of the stored ones of its route."""
        stored = (key for key in self._session.code.routed() if key.route == self._route)
        return [key.signature for key in (*(version.key for version in self.versions), *stored)]

    def clear(self) -> None:
        self.versions, self._by_age, self.latest, self.generation = (), [], _no_entry, self.generation + 1

    def link_stored(self, most: int = MOST_VERSIONS) -> bool:
        """Have the first stored whole calls in memory, and tell whether there are any."""
        with linking():
            code, linked = self._session.code, {version.key for version in self.versions}
            keys = code.stored_whole_calls()[:most] if self._is_whole_call else []
            for key in keys:
                if key not in linked and (data := code.read(key)):
                    self.add(self._load(data), self.generation)
        return any(version.key in keys for version in self.versions)

    def prepare(self, arrays: Sequence[Array], is_wanted: Callable[[Signature], bool] | None = None) -> Version | None:
        """Have a version in memory for these row-major arrays, if that is possible.

        Only a new trace waits for other compilations. `is_wanted` is shown its guards, and may decline it.
        """
        tracer = self._tracer
        if tracer:
            for port, array in zip(tracer.ports, arrays, strict=True):
                check_against(port, array)
        if (version := self._find(arrays)) or not tracer:
            return version
        with compiling():
            version = self._find(arrays) or self._trace(tracer, arrays, is_wanted)  # Another thread may have made it.
            if version:
                self.add(version, self.generation)
        return version

    def _find(self, arrays: Sequence[Array]) -> Version | None:
        """A version that is in memory, or that has only to be linked."""
        with linking():
            generation = self.generation
            fitting = (version for version in self._by_age if version.key.signature.failed_guard(arrays) is None)
            if version := next(fitting, None) or self._load_whole_call(arrays):
                self.add(version, generation)
        return version

    def _load_whole_call(self, arrays: Sequence[Array]) -> Version | None:
        """A version that this function has dropped is only linked again."""
        code = self._session.code
        if not self._is_whole_call and not self._route:
            return None

        def is_ours(key: VersionKey) -> bool:
            return key.route == self._route if self._route else key in code.whole_calls

        stored = (code.read(key) for key in code.stored_for(arrays) if is_ours(key))
        dropped = (data for data in code.made_for(arrays) if is_ours(data.key))
        return next((self._load(data) for data in itertools.chain(stored, dropped) if data), None)

    def _load(self, data: VersionData, note: Any = None) -> Version:
        if self._session.recorder and not self._session.recorder.version:  # A recipe has served, so it stays.
            self._session.recorder = None
        for weight in data.weights.values():
            self._session.weights.adopt(weight)
        if data.pool:
            shared_pool(self._session.threads, data.pool)
        return Version(data, self._session, note)

    def _trace(
        self, tracer: Tracer, arrays: Sequence[Array], is_wanted: Callable[[Signature], bool] | None
    ) -> Version | None:
        session, symbols = self._session, tracer.symbols(arrays)
        tracer.check_bounds(arrays)
        is_whole_model = self._is_whole_call or bool(self._route)
        recorder = session.recorder if is_whole_model else None
        graph, note = tracer.trace(arrays, sealed=recorder.seal() if recorder else None)
        if is_wanted and not is_wanted(Signature.of(graph)):
            graph.clear()
            return None
        digest = None if is_whole_model else fingerprint(graph)
        if digest and session.caches_partitions:
            partitions.offer(session, digest)
        if digest and (version := self._load_partition(tracer, arrays, {symbols: (digest, note)})):
            graph.clear()
            return version
        if self.versions:
            session.stats.guard_failures += 1
            log.write("guards", f"compiling again, because {self.versions[0].key.signature.failed_guard(arrays)}")
        if digest and session.caches_programs and (store := store_for(session)):
            from fuseline.runtime.store.programs import recall_or_compile

            data = recall_or_compile(store, graph, session, digest, symbols)
        else:
            data = compile_graph(graph, session, digest, symbols, self._route)
        version = Version(data, session, note)
        if data.program.can_be_stored and not session.target.guard_pages:
            session.code.add(data)
            if self._is_whole_call:
                session.code.whole_calls.add(data.key)
            if recorder:
                recorder.finish(data)
            session.on_new_code(session)
            if digest and session.caches_partitions:
                partitions.keep(session, data)
        session.on_version(tracer, arrays, version)
        return version

    def _load_partition(
        self, tracer: Tracer, arrays: Sequence[Array], traces: dict[Symbols, tuple[str, Any]]
    ) -> Version | None:
        """Stored code may have more sizes symbolic than `tracer` would choose, having seen other calls first."""
        code, names = self._session.code, [port.name for port in tracer.ports]
        for key in sorted(code.stored_for(arrays), key=lambda key: key.symbols not in traces):
            if key.digest is None or [name for name, _, _ in key.signature.inputs] != names:
                continue
            if key.symbols not in traces:
                graph, note = tracer.trace(arrays, key.symbols)
                traces[key.symbols] = fingerprint(graph), note
                graph.clear()
            digest, note = traces[key.symbols]
            if digest == key.digest and (data := code.read(key)):
                return self._load(data, note)
        return None
