"""Opens a user's `.fsl` file so that nothing done to it later, such as `cp` over it, can reach the loaded model.

Its weights are mapped from a read-only copy in the cache, which every process that loads the file shares.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

from fuseline import log
from fuseline.errors import FormatError
from fuseline.formats.fsl.container import HEADER_BYTES, MAGIC, Reader
from fuseline.runtime.store import content
from fuseline.runtime.store.file import SavedFile
from fuseline.runtime.store.folder import Store

if TYPE_CHECKING:
    from fuseline.formats import ModelFile


def open_saved(model: ModelFile) -> SavedFile | None:
    """As `SavedFile.open`, which reads a private copy, but shared between processes wherever that is possible."""
    if isinstance(model, (str, os.PathLike)) and os.path.isfile(model):
        try:
            with open(model, "rb") as file:
                if (header := file.read(HEADER_BYTES)).startswith(MAGIC) and (saved := _shared(model, file, header)):
                    return saved
        except OSError as error:
            log.write("cache", f"'{model}' is not shared with other processes: {error}")
    return SavedFile.open(model)


def _shared(path: str | os.PathLike[str], file: BinaryIO, header: bytes) -> SavedFile | None:
    label = f"'{path}'"
    if hasattr(os, "statvfs") and os.statvfs(file.fileno()).f_flag & os.ST_RDONLY:
        return SavedFile(Reader.mapping(file, label))
    if os.fstat(file.fileno()).st_size <= content.SMALL or (store := Store.default()) is None:
        return None
    original = content.Content(path, store)
    key, is_public = f"{original.identity}.copy", original.is_public

    def open_copy() -> SavedFile | None:
        with suppress(OSError, FormatError), store.open(key, is_public) as copy:
            if copy.read(HEADER_BYTES) == header:  # It has the checksum of the index, which has those of the rest.
                reader = Reader.mapping(copy, label, on_damage=partial(store.discard, key))
                return SavedFile(reader, original=partial(_unchanged, original))
        return None

    if saved := open_copy():
        return saved
    with suppress(FileExistsError), store.writing(key, original.size, is_public) as copy:
        file.seek(0)
        shutil.copyfileobj(file, copy, 1 << 20)
        if not original.is_unchanged():
            raise OSError("it changed while it was being copied")
        if open_copy():  # Workers that start together must end up with one file.
            raise FileExistsError
    return open_copy()


def _unchanged(original: content.Content) -> ModelFile | None:
    return original.path if original.is_unchanged() else None
