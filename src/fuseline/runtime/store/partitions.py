"""The disk cache for graphs that come from no file and hold no weights: an entry for each partition, by its digest."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from fuseline import log
from fuseline.errors import FuselineError
from fuseline.formats.fsl.container import Reader
from fuseline.runtime.store import file, native
from fuseline.runtime.store.cache import key_prefix, store_for

if TYPE_CHECKING:
    from fuseline.runtime.code_cache import VersionData
    from fuseline.runtime.session import Session


def entry_name(session: Session, digest: str | None) -> str:
    return f"{key_prefix(session, None)}-{digest}.fsl"


def offer(session: Session, digest: str) -> None:
    """Offer the session the code that an earlier process made for this primitive graph, if there is any."""
    if store := store_for(session):
        with (
            suppress(OSError, FuselineError),
            store.open(key := entry_name(session, digest), is_public=False) as stream,
        ):
            file.SavedFile(Reader.mapping(stream, "the cached code", partial(store.discard, key))).offer_code(session)


def keep(session: Session, data: VersionData) -> None:
    if (store := store_for(session)) is None:
        return
    size = sum(map(len, data.program.objects)) + sum(array.nbytes for array in data.weights.values())
    try:
        native.require_one_build()
        with store.writing(key := entry_name(session, data.key.digest), size, is_public=False) as stream:
            file.write(stream, None, [data], (), session, key=key)
    except (OSError, FuselineError) as error:
        log.write("cache", f"the code was not stored: {error}")
