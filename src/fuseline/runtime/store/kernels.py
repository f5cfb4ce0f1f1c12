"""The kernels of all cached models, in one file for each build and CPU, for other models and versions to share."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

from fuseline.codegen.code_store import CodeStore
from fuseline.runtime.store import native, pickles
from fuseline.runtime.store.folder import Store
from fuseline.target import Target


class StoredKernels(CodeStore):
    """The file is read at the first `get`. If two processes write it at once, one's kernels are not kept."""

    def __init__(self, store: Store, key: str) -> None:
        super().__init__()
        self._store, self._key = store, key
        self._is_read = self._has_news = False

    def get(self, key: str) -> bytes | None:
        if not self._is_read:
            for item in self._read().items():
                super().put(*item)
            self._is_read = True
        return super().get(key)

    def put(self, key: str, data: bytes) -> None:
        self._has_news = True
        super().put(key, data)

    def save(self) -> None:
        """It is private whatever the models are, since a kernel holds its model's single numbers."""
        if self._has_news:
            self._has_news, ours, merged = False, self.items.copy(), CodeStore()
            for item in [*self._read().items(), *ours.items()]:
                merged.put(*item)
            pickles.write(self._store, self._key, merged.items)

    def _read(self) -> dict[str, bytes]:
        return pickles.read(self._store, self._key) or {}


_last: dict[tuple[Path, int, Target], StoredKernels] = {}


def kernels_in(store: Store, target: Target) -> StoredKernels:
    """The models of a process share one, unless the cache's settings change."""
    settings = store.folder, store.limit, target
    if (kernels := _last.get(settings)) is None:
        tag = hashlib.sha256(json.dumps(native.tag_of(target), sort_keys=True).encode()).hexdigest()
        _last.clear()
        kernels = _last[settings] = StoredKernels(store, f"{tag[:32]}.kernels")
    return kernels
