"""The digest of a model's file, worked out as late and as seldom as is safe."""

from __future__ import annotations

import hashlib
import io
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from fuseline import system

if TYPE_CHECKING:
    from fuseline.formats import ModelFile
    from fuseline.runtime.store.folder import Store

SMALL = 1 << 20  # Bytes that are quicker to hash than to look up.
_SAMPLES, _SAMPLE_BYTES = 16, 256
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


def _sample(file: BinaryIO, size: int) -> str:
    digest = hashlib.sha256(str(size).encode())
    for part in range(_SAMPLES):
        file.seek(size * part // _SAMPLES)
        digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


class Content:
    """What a file held when this object was made. A large file's digest is noted in `store`, under its stamp.

    `sample` is a digest of a few places. It tells most files of one size apart, and so spares hashing them.
    """

    def __init__(self, model: ModelFile, store: Store) -> None:
        self.path: Path | None = None
        self._store, self._digest, self._has_reliable_stamp = store, "", False
        if not isinstance(model, (str, os.PathLike)):
            self.size, self._digest = len(model), hashlib.sha256(model).hexdigest()
            self.sample = _sample(io.BytesIO(model), self.size)
            return
        self.path = Path(model).absolute()
        self._stamp = _Stamp.of(self.path)
        self.size = self._stamp.size
        with self.path.open("rb", buffering=0) as file:
            self.sample = _sample(file, self.size)
        is_worthwhile = self.size > SMALL and self.was_settled(time.time_ns())
        self._has_reliable_stamp = is_worthwhile and system.stamps_every_write(self.path)
        if not self._has_reliable_stamp:
            self._digest = self._hash()
        elif not store.has_any(self.identity):
            system.stamp_mapped_writes(self.path)

    @property
    def identity(self) -> str:
        """A name that changes whenever the content does. It costs no reading where the file's stamp can be trusted."""
        known = ascii((str(self.path), *self._stamp)) if self._has_reliable_stamp else self._digest
        return hashlib.sha256(known.encode()).hexdigest()[:32]

    @property
    def is_public(self) -> bool:
        """Whether every user can read the file, through the folders that lead to it. Bytes are in no file."""
        with suppress(OSError):
            if self.path and (real := self.path.resolve()).stat().st_mode & 0o044 == 0o044:
                return all(folder.stat().st_mode & 0o011 == 0o011 for folder in real.parents)
        return False

    @property
    def digest(self) -> str:
        """Not a `cached_property`, whose lock a child would inherit if it were forked during the hashing."""
        self._digest = self._digest or self._look_up()
        return self._digest

    def _look_up(self) -> str:
        """A note repeats its own name, since in a shared folder another user could rename one."""
        key = f"{self.identity}.id"
        note = self._store.get(key, self.is_public) or b""
        if match := re.fullmatch(rf"{key} ([0-9a-f]{{64}})", note.decode("ascii", "replace")):
            return match[1]
        digest = self._hash()
        self._store.put(key, f"{key} {digest}".encode(), self.is_public)
        return digest

    def was_settled(self, moment: int) -> bool:
        """Whether the file was last written long enough before `moment` that any write since would show."""
        changed = self._stamp.changed if os.name == "posix" else self._stamp.modified
        return changed + (_FINE_TICK if changed % _SECOND else _COARSE_TICK) < moment

    def is_unchanged(self) -> bool:
        if self.path is None:
            return True
        with suppress(OSError):
            return _Stamp.of(self.path) == self._stamp and (self._has_reliable_stamp or self._hash() == self.digest)
        return False

    def _hash(self) -> str:
        assert self.path is not None
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if _Stamp.of(self.path) != self._stamp:
            raise OSError(f"'{self.path}' has changed since it was loaded")
        return digest
