"""Object files and kernels' descriptions by content, for later compilations to use."""

from __future__ import annotations

MOST_BYTES = 16 << 20  # A large model's kernels take under one megabyte.


class CodeStore:
    """Drops what was used longest ago. `items` is in the order of use."""

    def __init__(self) -> None:
        self.items: dict[str, bytes] = {}
        self._bytes = 0

    def get(self, key: str) -> bytes | None:
        if (data := self.items.pop(key, None)) is not None:
            self.items[key] = data
        return data

    def put(self, key: str, data: bytes) -> None:
        self.discard(key)
        self.items[key] = data
        self._bytes += len(data)
        while self._bytes > MOST_BYTES and self.items:
            self.discard(next(iter(self.items)))

    def discard(self, key: str) -> None:
        self._bytes -= len(self.items.pop(key, b""))

    def save(self) -> None:
        """Write what is new, if the store has a file."""


RECENT_CODE = CodeStore()  # For the models that leave nothing on disk.
