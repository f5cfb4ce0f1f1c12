"""Replacing a file so that a failure or a crash leaves either the old one or the new one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fuseline.errors import FormatError

_GROUP_BITS = 0o070


def destination(path: str | os.PathLike[str]) -> Path:
    """The file that writing to `path` replaces: where its links lead."""
    if not isinstance(path, (str, os.PathLike)):
        raise FormatError(f"a model is saved to a path, not to {type(path).__name__}")
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not os.path.isfile(target):
        raise FormatError(f"cannot write '{path}': it exists, and is not a regular file")
    return target


@contextmanager
def writing(path: str | os.PathLike[str], like: Path | None = None) -> Iterator[BinaryIO]:
    """`replacing`, for a path that the user named: links are followed, and the new file survives a power cut."""
    target = destination(path)
    with reporting_failure(path), replacing(target, like) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    with suppress(OSError):  # Makes the renaming durable before the next one. Windows cannot open a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def reporting_failure(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FormatError(f"cannot write '{path}': {error.strerror or error}") from None


@contextmanager
def replacing(path: Path, like: Path | None = None, mode: int | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. A process that has mapped the old one keeps it.

    It has the permissions and owner of `like`, which is the old file by default. A `mode` overrides both.
    """
    draft = path.with_name(f"{path.name[:100]}.{os.urandom(8).hex()}.tmp")
    old = os.stat(like or path) if mode is None and os.path.exists(like or path) else None
    try:
        # Private from the start, since whoever opens a file can go on reading it after its mode has changed.
        with open(
            draft, "xb", opener=lambda name, flags: os.open(name, flags, mode or (0o600 if old else 0o666))
        ) as file:
            if old:
                _copy_access(old, draft)
            yield file
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def _copy_access(old: os.stat_result, draft: Path) -> None:
    if hasattr(os, "chown"):
        for owner in (-1, old.st_gid), (old.st_uid, -1):  # Apart, since only root may give a file away.
            with suppress(OSError):
                os.chown(draft, *owner)
    with suppress(OSError):  # What one group was allowed is not passed on to another.
        draft.chmod(old.st_mode if draft.stat().st_gid == old.st_gid else old.st_mode & ~_GROUP_BITS)
