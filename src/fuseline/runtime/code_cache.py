"""A model's compiled versions as plain data: those made in this process, and those that a file holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakSet

from fuseline import log
from fuseline.errors import FormatError
from fuseline.structs import frozen

if TYPE_CHECKING:
    from fuseline.cpu.launch.links import Program, Weight
    from fuseline.prims.define import Array
    from fuseline.runtime.signature import Signature

Symbols: TypeAlias = tuple[tuple[str | None, ...], ...]  # For each input, the name of each axis that may vary.

_MOST_KEPT = 256


@dataclass(frozen=True, eq=False)
class VersionKey:
    """How a stored version is found again.

    A whole call, which takes the model's inputs and gives its outputs, is found by its signature alone. A partition is
    traced again with the same `symbols`, and the code is used if the trace has the same `digest`. A call that
    works in place, as a stream's does, is found by its signature and by its `route`, which says what is written where.
    """

    signature: Signature
    digest: str | None = None
    symbols: Symbols = ()
    route: str = ""


@frozen
class VersionData:
    """`checksums` are of the weights that the model could still write to, as they were when it was compiled."""

    key: VersionKey
    program: Program
    weights: Mapping[Weight, Array]
    launches: int
    arena_bytes: int
    checksums: Mapping[Weight, int] = field(default_factory=dict)
    pool: bytes = b""  # The thread pool's code, if the program uses it.


class CodeCache:
    """`whole_calls` has the key of each version that is a whole call of the model, as that was loaded."""

    def __init__(self) -> None:
        self.whole_calls: WeakSet[VersionKey] = WeakSet()
        self._stored: dict[VersionKey, Callable[[], VersionData]] = {}
        self._made: list[VersionData] = []

    def add_stored(self, stored: Iterable[tuple[VersionKey, bool, Callable[[], VersionData]]]) -> None:
        """Each comes with whether it is a whole call, and a function that reads it from its file."""
        for key, is_whole_call, read in stored:
            self._stored[key] = read
            if is_whole_call:
                self.whole_calls.add(key)

    def add(self, data: VersionData) -> None:
        digest = data.key.digest
        others = [other for other in self._made if digest is None or other.key.digest != digest]
        self._made = [*others, data][-_MOST_KEPT:]

    def everything(self) -> list[VersionData]:
        return [*filter(None, map(self.read, list(self._stored))), *self._made][-_MOST_KEPT:]

    def stored_for(self, arrays: Sequence[Array]) -> list[VersionKey]:
        return [key for key in list(self._stored) if key.signature.failed_guard(arrays) is None]

    def made_for(self, arrays: Sequence[Array]) -> Iterator[VersionData]:
        """Those that this process compiled, the latest first."""
        return (data for data in self._made[::-1] if data.key.signature.failed_guard(arrays) is None)

    def stored_whole_calls(self) -> list[VersionKey]:
        return [key for key in list(self._stored) if key in self.whole_calls]

    def routed(self) -> list[VersionKey]:
        return [key for key in list(self._stored) if key.route]

    def read(self, key: VersionKey) -> VersionData | None:
        """None for one that turns out to be damaged, which is forgotten."""
        read = self._stored.get(key)
        try:
            return read() if read else None
        except FormatError as error:
            log.write("cache", str(error))
            self._stored.pop(key, None)
            return None
