"""The cache's folder: files by key, which no other user can have written or may read beyond their model."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fuseline import files, system
from fuseline.errors import FuselineError

_DEFAULT_MEGABYTES = 4096
_ABANDONED_SECONDS = 3600
_OURS = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.fsl|[0-9a-f]{32}\.(id|copy|kernels|recipe)")
_DRAFT = re.compile(rf"({_OURS.pattern})\.[0-9a-f]{{16}}\.tmp")
_IS_POSIX = os.name == "posix"
_PRIVATE, _PUBLIC = (0o400, 0o444) if _IS_POSIX else (0o600, 0o600)  # Windows cannot replace a read-only file.


class Store:
    """Files are renamed into place and never changed, so processes can share the folder and map what it holds."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit

    @classmethod
    def default(cls) -> Store | None:
        """None where the cache is turned off, or has no folder."""
        text = os.environ.get("FUSELINE_CACHE_MB", "").strip() or str(_DEFAULT_MEGABYTES)
        if not text.isdecimal():
            raise FuselineError(f"FUSELINE_CACHE_MB is '{text}', but must be a whole number. 0 turns the cache off")
        folder = system.cache_folder()
        return cls(folder, int(text) << 20) if folder and int(text) else None

    def has_any(self, prefix: str) -> bool:
        return any(self.folder.glob(f"{prefix}*"))

    def open(self, key: str, is_public: bool) -> BinaryIO:
        """Raises `OSError` unless there is such a file, and only this user or root can have written it.

        It counts as a use of the file, and makes it private if its model has become so.
        """
        flags = os.O_NOFOLLOW | os.O_NONBLOCK if _IS_POSIX else 0
        file = open(self.folder / key, "rb", opener=lambda name, given: os.open(name, given | flags))  # noqa: SIM115
        status = os.fstat(file.fileno())
        is_foreign = _IS_POSIX and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022)
        if is_foreign or not stat.S_ISREG(status.st_mode):
            file.close()
            raise PermissionError(f"another user may have written '{self.folder / key}'")
        with suppress(OSError):
            if _IS_POSIX and not is_public and status.st_mode & 0o044:
                os.chmod(file.fileno(), _PRIVATE)
            now = time.time_ns()  # The file system's own clock ticks too slowly to order uses.
            os.utime(file.fileno() if _IS_POSIX else self.folder / key, ns=(now, now))
        return file

    @contextmanager
    def writing(self, key: str, size: int, is_public: bool) -> Iterator[BinaryIO]:
        """Makes room for about `size` bytes first."""
        self._require_fit(size)
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self.trim(self.limit - size)
        with files.replacing(self.folder / key, mode=_PUBLIC if is_public else _PRIVATE) as file:
            yield file
            self._require_fit(file.seek(0, os.SEEK_END))  # It would push out everything, and then itself.
        self.open(key, is_public).close()
        self.trim(self.limit)

    def _require_fit(self, size: int) -> None:
        if size > self.limit:
            raise OSError(f"it would take {size >> 20} MB, which is more than FUSELINE_CACHE_MB")

    def get(self, key: str, is_public: bool) -> bytes | None:
        with suppress(OSError), self.open(key, is_public) as file:
            return file.read()
        return None

    def put(self, key: str, data: bytes, is_public: bool) -> None:
        with suppress(OSError), self.writing(key, len(data), is_public) as file:
            file.write(data)

    def discard(self, key: str) -> None:
        with suppress(OSError):
            (self.folder / key).unlink()

    def listing(self, naming: re.Pattern[str] = _OURS) -> dict[str, os.stat_result]:
        """Only ever files of the cache's own naming, the one used last first."""
        found = {}
        for path in self.folder.glob("*"):
            with suppress(OSError):
                if naming.fullmatch(path.name):
                    found[path.name] = path.lstat()
        return dict(sorted(found.items(), key=lambda item: -item[1].st_mtime_ns))

    def trim(self, limit: int) -> None:
        """Remove the files that were used longest ago, and drafts that were abandoned."""
        for key, status in self.listing(_DRAFT).items():
            if status.st_mtime < time.time() - _ABANDONED_SECONDS:
                self.discard(key)
        total = 0
        for key, status in self.listing().items():
            if (total := total + status.st_size) > limit:
                self.discard(key)
