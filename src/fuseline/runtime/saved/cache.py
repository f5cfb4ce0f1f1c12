"""The disk cache: a `.fsl` file for each model, build, CPU and set of options, written behind the caller's back."""

from __future__ import annotations

import hashlib
import json
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fuseline import files, log, system
from fuseline.errors import FuselineError
from fuseline.formats.external import data_folders, locate
from fuseline.runtime.compiler import COMPILING
from fuseline.runtime.saved import file, native
from fuseline.runtime.saved.content import Content

if TYPE_CHECKING:
    from fuseline.formats import ModelFile, Source
    from fuseline.runtime.session import Session
    from fuseline.runtime.shelf import Compiled

_DEFAULT_MEGABYTES = 4096
_QUIET_SECONDS = 0.25  # Compilations come in bursts, and the first call has yet to run.
_MOST_WAITING = 2  # An entry that is due keeps its model in memory.
_ABANDONED_SECONDS = 3600
_OURS = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.fsl(\.[0-9a-f]{16}\.tmp)?|[0-9a-f]{32}\.id")
_SHOW_COMPILATION = ("passes", "ir", "verify")

_writers: dict[threading.Thread, Entry] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writers.clear)


def size_limit() -> int:
    text = os.environ.get("FUSELINE_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise FuselineError(f"FUSELINE_CACHE_MB is '{text}', but must be a whole number. 0 turns the cache off")
    return int(text) << 20


def finish_writing(prefix: str = "") -> None:
    """Wait for the entries that are due."""
    for thread, entry in list(_writers.items()):
        if entry.prefix.startswith(prefix):
            entry.hurry.set()
            thread.join()


class Entry:
    """Its name is `prefix`, which is quick to work out, and then the digest of the model's content.

    So a model that the cache has never met is not hashed until it has given its first result.
    """

    def __init__(self, model: ModelFile, session: Session, folder: Path) -> None:
        self._folder, self._limit = folder, size_limit()
        self._content = Content(model, folder)
        self.original = Path(model).absolute() if isinstance(model, (str, os.PathLike)) else bytes(model)
        self._model_path = self.original if isinstance(self.original, Path) else None
        self._externals: dict[str, Content] = {}
        self._built: Source | None = None
        self._due: float | None = None
        self._writer: threading.Thread | None = None
        self.hurry = threading.Event()
        options = [self._content.size, native.tag_of(session.target), session.threads, session.bounds]
        self.prefix = hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()[:16]

    @classmethod
    def of(cls, model: ModelFile, session: Session) -> Entry | None:
        """None where there is to be no cache."""
        folder = system.cache_folder() if size_limit() else None
        if folder is None or session.target.guard_pages or any(map(log.is_on, _SHOW_COMPILATION)):
            return None
        is_file = isinstance(model, (str, os.PathLike)) and os.path.isfile(model)
        with suppress(OSError):
            return cls(model, session, folder) if is_file or isinstance(model, (bytes, bytearray)) else None
        return None

    @property
    def _path(self) -> Path:
        return self._folder / f"{self.prefix}-{self._content.digest}.fsl"

    def find(self) -> file.SavedFile | None:
        finish_writing(self.prefix)
        with suppress(OSError, FuselineError):
            if any(self._folder.glob(f"{self.prefix}-*.fsl")) and system.is_trusted(self._path):
                saved = file.SavedFile.open(self._path)
                digests = saved.reader.index.get("externals", {}) if saved else {}
                externals = {name: self._external(name) for name in digests}
                if saved and all(externals[name].digest == digest for name, digest in digests.items()):
                    self._externals = externals
                    self._mark_used()
                    return saved
        return None

    def _external(self, name: str) -> Content:
        """By the reader's own rule, so that the cache serves no model that the reader would refuse."""
        if self._model_path is None:
            raise FuselineError("a model that is given as bytes has no external data")
        return Content(locate(name, data_folders(self._model_path)), self._folder)

    def _mark_used(self) -> None:
        now = time.time_ns()  # The file system's own clock ticks too slowly to order uses.
        with suppress(OSError):
            os.utime(self._path, ns=(now, now))

    def discard(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def is_current(self) -> bool:
        """Whether the model's files still hold what they held when it was loaded."""
        return all(content.is_unchanged() for content in (self._content, *self._externals.values()))

    def watch(self, source: Source, started: int) -> bool:
        """Take note of the files that `source` was read from since `started`. Tells whether they stood still."""
        with suppress(OSError, FuselineError):
            self._externals = {name: self._external(name) for name in source.external_files}
            is_settled = all(content.was_settled(started) for content in self._externals.values())
            return is_settled and self._content.is_unchanged()
        return False

    def follow(self, session: Session) -> None:
        """Store what `session` compiles from now on."""
        session.on_new_code = self._schedule
        self.original = b""  # It is not needed again, and may be large.

    def _schedule(self, session: Session) -> None:
        """Runs under `COMPILING`, so no fork comes in the middle of what it imports and builds for the writer."""
        from fuseline.formats.fsl.source_writer import build_functions

        if (source := session.source_to_cache()) is not None and source is not self._built:
            with suppress(FuselineError, RuntimeError):  # It cannot be saved, or another thread is changing it.
                build_functions(source)
                self._built = source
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
                    self._write(session)
                else:
                    self.hurry.wait(_QUIET_SECONDS / 5)
        finally:
            _writers.pop(threading.current_thread(), None)

    def _write(self, session: Session) -> None:
        """With the source if it can be. Without one, only the parts of calls can be found again, by tracing."""
        source = session.source_to_cache()
        if source is not None and source is self._built and self._store(session, source, session.shelf.as_loaded()):
            return
        parts = [compiled for compiled in session.shelf.around(None) if compiled.label.trace]
        if parts and session.stats.compilations:
            self._store(session, None, parts)

    def _store(self, session: Session, source: Source | None, versions: list[Compiled]) -> bool:
        try:
            weights = {array.ctypes.data: array.nbytes for version in versions for array in version.weights.values()}
            size = sum(weights.values())
            if source is not None:
                size += sum(content.size for content in (self._content, *self._externals.values()))
            if size > self._limit:
                raise FuselineError(f"it could take {size >> 20} MB, which is more than FUSELINE_CACHE_MB")
            # Modules are imported late, so after an upgrade in place this process may be a mixture of two builds.
            if native.digest_of_package() != native.running_build():
                raise FuselineError("Fuseline's own files have changed since the process started")
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            externals = {name: content.digest for name, content in self._externals.items()}
            _trim(self._folder, self._limit - size)
            with files.replacing(self._path) as stream:
                file.write(stream, source, versions, session, externals=externals)
                if source is not None and session.source_to_cache() is None:
                    raise FuselineError("the module changed while it was being written")
            self._mark_used()
            for content in self._content, *self._externals.values():
                content.remember()
            _trim(self._folder, self._limit)
        except (OSError, MemoryError, RuntimeError, FuselineError) as error:  # A dictionary may change as it is read.
            log.write("cache", f"{'the code' if source is None else 'the model'} was not stored: {error}")
            return False
        return True


def _trim(folder: Path, limit: int) -> None:
    """Remove the files that were used longest ago, and only ever files of the cache's own naming."""
    found = []
    for path in folder.iterdir():
        with suppress(OSError):
            if _OURS.fullmatch(path.name):
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
    total = 0
    for used, size, path in sorted(found, reverse=True):
        is_draft = path.suffix == ".tmp"
        total += 0 if is_draft else size
        if used < time.time() - _ABANDONED_SECONDS if is_draft else total > limit:
            with suppress(OSError):
                path.unlink()
