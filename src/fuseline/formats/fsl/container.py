"""The bytes of a `.fsl` file: a header, blobs with checksums, and an index in JSON that says what they are."""

from __future__ import annotations

import json
import mmap
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

import numpy as np

from fuseline import system
from fuseline.errors import FormatError, FuselineError

if TYPE_CHECKING:
    from fuseline.prims.define import Array

Json: TypeAlias = Any
Span: TypeAlias = Sequence[int]  # A blob's offset, length and checksum.

MAGIC = b"\x89FSL\r\n\x1a\n"
FORMAT_VERSION = 1

_HEADER = struct.Struct("<8sIIQQ")  # The magic, the version, and the index's checksum, offset and length.
HEADER_BYTES = _HEADER.size
_ALIGNMENT = 64
_PAGE, _SUMMED_FROM = 4096, 1 << 20


def checksum(array: Array) -> int:
    """A CRC-32. A large blob's pages are summed first, which runs at the speed of memory."""
    data = _bytes_of(array)
    paged = data.size - data.size % _PAGE if data.size >= _SUMMED_FROM else 0
    sums = data[:paged].view("<u8").reshape(-1, _PAGE // 8).sum(axis=1, dtype="<u8")
    return zlib.crc32(data[paged:].data, zlib.crc32(sums.data))


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


@contextmanager
def reporting_damage(label: str) -> Iterator[None]:
    """Report any error in decoding as damage to the file."""
    try:
        yield
    except FormatError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError, FuselineError) as error:
        raise FormatError(f"{label} is damaged: its contents are not valid ({error!r})") from None


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._written: dict[tuple[int, int], list[tuple[Span, Array]]] = {}
        file.write(bytes(_HEADER.size))

    def add(self, array: Array, expected: int | None = None) -> Span:
        """Write a contiguous array, unless its bytes are there already. `expected` is a checksum taken earlier."""
        data = _bytes_of(array)
        check = checksum(data) if expected is None else expected
        twins = self._written.setdefault((data.size, check), [])
        for span, twin in twins:
            if twin.ctypes.data == data.ctypes.data or np.array_equal(twin, data):
                return span
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        twins.append(((self._file.tell(), data.size, check), data))
        self._file.write(data.data)
        return twins[-1][0]

    def add_bytes(self, data: bytes) -> Span:
        return self.add(np.frombuffer(data, np.uint8))

    def add_json(self, value: Json) -> Span:
        return self.add_bytes(json.dumps(value, separators=(",", ":")).encode())

    def finish(self, index: Json) -> None:
        offset, length, check = self.add_json(index)
        self._file.seek(0)
        self._file.write(_HEADER.pack(MAGIC, FORMAT_VERSION, check, offset, length))


class Reader:
    """Blobs are read-only views of the file, and each is checked when it is first asked for."""

    def __init__(
        self, data: Array, label: str, mapping: mmap.mmap | None = None, on_damage: Callable[[], None] = lambda: None
    ) -> None:
        self._data, self.label, self._mapping, self._on_damage = data, label, mapping, on_damage
        self._checked: set[tuple[int, ...]] = set()
        data.flags.writeable = False
        if data.size < _HEADER.size:
            raise FormatError(f"{label} is truncated")
        magic, version, check, offset, length = _HEADER.unpack_from(data.data)
        if magic != MAGIC:
            raise FormatError(f"{label} is not a .fsl file")
        if version != FORMAT_VERSION:
            raise FormatError(
                f"{label} has format version {version}, and this release reads version {FORMAT_VERSION}. "
                "Upgrade Fuseline"
            )
        self.index = self.json((offset, length, check))

    @classmethod
    def mapping(cls, file: BinaryIO, label: str, on_damage: Callable[[], None] = lambda: None) -> Reader:
        """Only for a file that nobody will write: a change would reach running code, and truncation would kill it."""
        if not file.seek(0, 2):
            raise FormatError(f"{label} is empty")
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        system.prefer_huge_pages(pages)
        return cls(np.frombuffer(pages, np.uint8), label, pages, on_damage)

    @classmethod
    def copying(cls, file: BinaryIO, label: str) -> Reader:
        """Reads all of `file` into private memory, aligned as kernels need their weights to be."""
        pages = system.allocate_pages(file.seek(0, 2))
        file.seek(0)
        return cls(np.frombuffer(pages[: file.readinto(pages)], np.uint8), label)  # type: ignore[attr-defined]

    def blob(self, span: Span) -> Array:
        offset, length, check = span
        if not 0 <= offset <= offset + length <= self._data.size or offset % _ALIGNMENT:
            raise FormatError(
                f"{self.label} is truncated or damaged: it has {self._data.size} bytes, "
                f"and should have a part from {offset} to {offset + length}"
            )
        data = self._data[offset : offset + length]
        if tuple(span) not in self._checked and checksum(data) != check:
            self._on_damage()
            raise FormatError(f"{self.label} is damaged: the checksum of its part at byte {offset} is wrong")
        self._checked.add(tuple(span))
        return data

    def check_only(self, span: Span) -> None:
        """Check a blob of which little may ever be read, and leave it out of the process's resident memory."""
        if tuple(span) not in self._checked:
            self.blob(span)
            self._release(span)

    def copy(self, span: Span) -> Array:
        """A writable copy of a blob. The mapped pages are released, so that it is not in memory twice."""
        data = self.blob(span).copy()
        self._release(span)
        return data

    def _release(self, span: Span) -> None:
        if self._mapping is not None:
            system.release_pages(self._mapping, span[0], span[1])

    def json(self, span: Span) -> Json:
        with reporting_damage(self.label):
            return json.loads(self.blob(span).tobytes())
