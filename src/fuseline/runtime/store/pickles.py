"""Files of the cache that hold Python's objects. They are private, and only the build that wrote one reads it."""

from __future__ import annotations

import hashlib
import io
import pickle
from contextlib import suppress
from typing import Any

import numpy as np

from fuseline.errors import FuselineError
from fuseline.runtime.store import native
from fuseline.runtime.store.folder import Store

_DIGEST_BYTES = 32


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """NumPy would make a copy of a dtype, and a native entry knows each by its identity."""
        return (np.dtype, (item.name,)) if isinstance(item, np.dtype) else NotImplemented


def write(store: Store, key: str, item: object) -> None:
    _Pickler(stream := io.BytesIO()).dump(item)
    content = stream.getvalue()
    with suppress(FuselineError):
        native.require_one_build()
        store.put(key, _digest(key, content) + content, is_public=False)


def read(store: Store, key: str) -> Any:
    """None for a file that is missing or damaged."""
    data = memoryview(store.get(key, is_public=False) or b"")
    return pickle.loads(data[_DIGEST_BYTES:]) if data[:_DIGEST_BYTES] == _digest(key, data[_DIGEST_BYTES:]) else None


def _digest(key: str, content: bytes | memoryview) -> bytes:
    """It covers the file's name, since in a shared folder another user could rename one."""
    digest = hashlib.sha256(key.encode())
    digest.update(content)
    return digest.digest()
