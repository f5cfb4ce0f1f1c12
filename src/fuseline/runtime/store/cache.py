"""The disk cache: a `.fsl` file for each model, build, CPU and set of options, written behind the caller's back."""

from __future__ import annotations

import hashlib
import json
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pickle import PicklingError
from typing import TYPE_CHECKING

from fuseline import log
from fuseline.errors import FuselineError
from fuseline.formats.external import data_folders, locate
from fuseline.formats.fsl.container import Reader
from fuseline.runtime.compiler import COMPILING
from fuseline.runtime.store import file, native
from fuseline.runtime.store.content import Content
from fuseline.runtime.store.folder import Store
from fuseline.runtime.store.kernels import kernels_in

if TYPE_CHECKING:
    from fuseline.formats import ModelFile, Source
    from fuseline.runtime.code_cache import VersionData
    from fuseline.runtime.session import Session

_QUIET_SECONDS = 0.25  # Compilations come in bursts, and the first call has yet to run.
_MOST_WAITING = 2  # An entry that is due keeps its model in memory.
_SHOW_COMPILATION = ("passes", "ir", "verify")

_writers: dict[threading.Thread, CacheEntry] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writers.clear)


def finish_writing(like: CacheEntry | None = None) -> None:
    """Wait for the entries that are due: all, or those for the same file and options as `like`."""
    for thread, entry in list(_writers.items()):
        if like is None or entry.identity == like.identity:
            entry.hurry.set()
            thread.join()


def store_for(session: Session) -> Store | None:
    """None where there is to be no cache."""
    store = Store.default()
    return None if session.target.guard_pages or any(map(log.is_on, _SHOW_COMPILATION)) else store


def key_prefix(session: Session, sample: str | None) -> str:
    options = [sample, native.tag_of(session.target), session.threads, session.bounds, session.precision]
    return hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:16]


class CacheEntry:
    """Its name is `prefix`, which is quick to work out, and then the digest of the model's content.

    So a model that the cache has never met is not hashed until it has given its first result. An entry repeats
    its name inside, since in a shared folder another user could rename one.
    """

    def __init__(self, model: ModelFile, session: Session, store: Store) -> None:
        self.store, self._content = store, Content(model, store)
        self._bytes = None if self._content.path else bytes(model)  # type: ignore[arg-type]
        self._externals: dict[str, Content] = {}
        self._built: Source | None = None
        self.is_followed = self._is_unread = False
        self._due: float | None = None
        self._writer: threading.Thread | None = None
        self.hurry = threading.Event()
        self.prefix = key_prefix(session, self._content.sample)

    @classmethod
    def of(cls, model: ModelFile, session: Session) -> CacheEntry | None:
        """None where there is to be no cache."""
        if (store := store_for(session)) is None:
            return None
        is_file = isinstance(model, (str, os.PathLike)) and os.path.isfile(model)
        with suppress(OSError):
            return cls(model, session, store) if is_file or isinstance(model, (bytes, bytearray)) else None
        return None

    @property
    def identity(self) -> tuple[str, str]:
        return self.prefix, self._content.identity

    @property
    def _key(self) -> str:
        return f"{self.prefix}-{self._content.digest}.fsl"

    @property
    def _contents(self) -> tuple[Content, ...]:
        return self._content, *self._externals.values()

    def find(self) -> file.SavedFile | None:
        finish_writing(self)
        with suppress(OSError, FuselineError):
            if not self.store.has_any(self.prefix):
                return None
            with self.store.open(self._key, is_public=True) as stream:
                reader = Reader.mapping(stream, "the cached model", partial(self.store.discard, self._key))
            noted = reader.index.get("externals", {})
            externals = {name: self._external(name) for name in noted}
            are_same = (x.sample == noted[name][0] and x.digest == noted[name][1] for name, x in externals.items())
            if reader.index.get("key") == self._key and all(are_same):
                self._externals = externals
                if self._content.path and not self._is_public:  # The model has become private, or a copy of it is.
                    self.store.open(self._key, is_public=False).close()
                return file.SavedFile(reader, self._original, is_entry=True)
        return None

    @property
    def _is_public(self) -> bool:
        return all(content.is_public for content in self._contents)

    def _external(self, name: str) -> Content:
        """By the reader's own rule, so that the cache serves no model that the reader would refuse."""
        if self._content.path is None:
            raise FuselineError("a model that is given as bytes has no external data")
        return Content(locate(name, data_folders(self._content.path)), self.store)

    def _original(self) -> ModelFile | None:
        return (self._content.path or self._bytes) if all(x.is_unchanged() for x in self._contents) else None

    def watch(self, external_files: Iterable[str], started: int) -> bool:
        """Take note of the files that the model was read from since `started`. Tells whether they stood still."""
        with suppress(OSError, FuselineError):
            self._externals = {name: self._external(name) for name in external_files}
            is_settled = all(content.was_settled(started) for content in self._externals.values())
            return is_settled and self._content.is_unchanged()
        return False

    def follow(self, session: Session) -> None:
        """Store what `session` compiles from now on. Not for bytes, which may have been decrypted in memory."""
        self._bytes = None
        if self._content.path:
            self.is_followed = True
            session.on_new_code = self._schedule
            session.kernel_store = kernels_in(self.store, session.target)

    def write_unread(self, session: Session) -> None:
        """Store a model that has code although its source is unread. The writer reads that."""
        if self.is_followed:
            self._is_unread = True
            self._start_writer(session)

    def _schedule(self, session: Session) -> None:
        self._build(session)
        self._start_writer(session)

    def _build(self, session: Session) -> None:
        """Runs under `COMPILING`, so no fork comes in the middle of what it imports and builds for the writer."""
        from fuseline.formats.fsl.source_writer import build_functions

        if (source := session.source_to_cache()) is not None and source is not self._built:
            with suppress(FuselineError, RuntimeError):  # It cannot be saved, or another thread is changing it.
                build_functions(source)
                self._built = source

    def _start_writer(self, session: Session) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS
        if self._writer not in _writers:
            self.hurry = threading.Event()
            self._writer = threading.Thread(target=self._work, args=(session,), name="fuseline-cache", daemon=False)
            with suppress(RuntimeError):  # The interpreter is exiting, or has no thread to spare.
                self._writer.start()
                _writers[self._writer] = self
            for entry in list(_writers.values())[:-_MOST_WAITING]:
                entry.hurry.set()

    def _work(self, session: Session) -> None:
        try:
            while True:
                with COMPILING:
                    due, is_urgent = self._due, self.hurry.is_set() or not threading.main_thread().is_alive()
                    if due is None:
                        del _writers[threading.current_thread()]
                        return
                    self._due = None if is_urgent or time.monotonic() >= due else due
                    is_time = self._due is None
                if is_time:
                    self._write_recipe(session)
                    self._write(session)
                    session.kernel_store.save()
                else:
                    self.hurry.wait(_QUIET_SECONDS / 5)
        finally:
            _writers.pop(threading.current_thread(), None)

    def _write_recipe(self, session: Session) -> None:
        if (recorder := session.recorder) and recorder.version:
            session.recorder = None
            try:
                recorder.write(self.store)
            except (MemoryError, PicklingError) as error:
                log.write("cache", f"the code was not stored for other weights: {error}")

    def _write(self, session: Session) -> None:
        """With the source if it can be. Without one, only partitions can be found again, by tracing."""
        if self._is_unread:
            with COMPILING, suppress(MemoryError):
                self._build(session)
                self._is_unread = False
            if self._is_unread:
                return
        source, versions = session.source_to_cache(), session.code.everything()
        if source is not None and source is self._built and self._save(session, source, versions):
            return
        if (partitions := [data for data in versions if data.key.digest]) and session.stats.compilations:
            self._save(session, None, partitions)

    def _save(self, session: Session, source: Source | None, versions: list[VersionData]) -> bool:
        weights = {array.ctypes.data: array.nbytes for version in versions for array in version.weights.values()}
        size = max(sum(weights.values()), sum(content.size for content in self._contents) if source else 0)
        whole_calls = session.code.whole_calls if source else ()
        try:
            native.require_one_build()
            key, externals = self._key, {name: (x.sample, x.digest) for name, x in self._externals.items()}
            name = self._content.path and self._content.path.name
            with self.store.writing(key, size, self._is_public) as stream:
                file.write(stream, source, versions, whole_calls, session, key=key, externals=externals, name=name)
                if source is not None and session.source_to_cache() is None:
                    raise FuselineError("the module changed while it was being written")
        except (OSError, MemoryError, RuntimeError, FuselineError) as error:  # A dictionary may change as it is read.
            log.write("cache", f"{'the code' if source is None else 'the model'} was not stored: {error}")
            return False
        return True
