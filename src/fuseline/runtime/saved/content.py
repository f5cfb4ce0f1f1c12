"""The digest of a model's file, worked out as late and as seldom as is safe."""

from __future__ import annotations

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fuseline import system

if TYPE_CHECKING:
    from fuseline.formats import ModelFile

_SMALL = 1 << 20  # Bytes that are quicker to hash than to look up.
_SECOND = 10**9
# Two writes within one tick of a file system's clock leave the same times.
_FINE_TICK, _COARSE_TICK = _SECOND // 50, 2 * _SECOND


class _Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> _Stamp:
        status = path.stat()
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Content:
    """What a file held when this object was made. A large file's digest is remembered in `folder`, by its stamp."""

    def __init__(self, model: ModelFile, folder: Path) -> None:
        self._path: Path | None = None
        self._note: Path | None = None
        self._digest = ""
        if not isinstance(model, (str, os.PathLike)):
            self.size, self._digest = len(model), hashlib.sha256(model).hexdigest()
            return
        self._path = Path(model).absolute()
        self._stamp = _Stamp.of(self._path)
        self.size = self._stamp.size
        self._is_settled = self.was_settled(time.time_ns())
        if self.size <= _SMALL or not self._is_settled:
            self._digest = self._hash()
        elif system.STAMPS_EVERY_WRITE:
            key = hashlib.sha256(ascii((str(self._path), *self._stamp)).encode())
            self._note = folder / f"{key.hexdigest()[:32]}.id"
            if not os.path.exists(self._note):
                system.stamp_mapped_writes(self._path)

    @property
    def digest(self) -> str:
        """Not a `cached_property`, whose lock a child would inherit if it were forked during the hashing."""
        self._digest = self._digest or self._look_up()
        return self._digest

    def _look_up(self) -> str:
        with suppress(OSError, ValueError):
            if self._note and re.fullmatch("[0-9a-f]{64}", noted := self._note.read_text("ascii")):
                return noted
        digest = self._hash()
        self._write_note(digest)
        return digest

    def remember(self) -> None:
        self._write_note(self.digest)

    def _write_note(self, digest: str) -> None:
        with suppress(OSError):
            if self._note:
                self._note.write_text(digest)

    def was_settled(self, moment: int) -> bool:
        """Whether the file was last written long enough before `moment` that any write since would show."""
        changed = self._stamp.changed if system.STAMPS_EVERY_WRITE else self._stamp.modified
        return changed + (_FINE_TICK if changed % _SECOND else _COARSE_TICK) < moment

    def is_unchanged(self) -> bool:
        if self._path is None:
            return True
        with suppress(OSError):
            return _Stamp.of(self._path) == self._stamp and (self._is_settled or self._hash() == self.digest)
        return False

    def _hash(self) -> str:
        assert self._path is not None
        with self._path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if _Stamp.of(self._path) != self._stamp:
            raise OSError(f"'{self._path}' has changed since it was loaded")
        return digest
