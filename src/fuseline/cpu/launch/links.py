"""Generated code embeds no address. What it needs of this process it reads from a table of words, its links."""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING, TypeAlias

from fuseline.ir.types import DType
from fuseline.structs import frozen

if TYPE_CHECKING:
    from fuseline.codegen.frame import Packing
    from fuseline.ir.call_sites import CallSite


class Service(Enum):
    WORKSPACES = auto()  # The head of their list, which calls add to.
    NONE = auto()
    RAISE = auto()  # A Python function that raises the error for the bytes of a status and its details.
    ARRAY_TYPE = auto()
    NEW_ARRAY = auto()
    POOL = auto()
    DISPATCH = auto()
    THREADS = auto()
    MADVISE = auto()  # Zero on a system that has none.
    TIMINGS = auto()
    CANCELLATIONS = auto()  # The word that counts cancelled calls.
    CHECK_CANCELLATION = auto()  # A Python function that raises if this call is one of them.


@frozen
class Dtypes:
    """An array with two words for each of `dtypes`: NumPy's object for it, and DLPack's code."""

    dtypes: tuple[DType, ...]


@frozen
class KeyStream:
    """Where a call gets the key for its random numbers. `random_streams.py` says what the names mean."""

    name: str


@frozen
class Weight:
    """One of the program's constants, in a kernel's layout or else row-major."""

    number: int
    packing: Packing | None = None


@frozen
class GuardedReserve:
    """The allocator that puts buffers beside guard pages."""

    side: str


@frozen
class Callout:
    """A custom operator's C function, or a Python function of the bytes of its descriptors. It cannot be stored."""

    site: CallSite


@frozen
class Counters:
    """The two words that count a C function's calls and ticks."""

    site: CallSite


Link: TypeAlias = Service | Dtypes | KeyStream | Weight | GuardedReserve | Callout | Counters

EXPORTS = ("builtin", "entry", "release")


@frozen
class Program:
    objects: tuple[bytes, ...]  # Object files, which are linked together.
    links: tuple[Link, ...]
    messages: tuple[str, ...]
    kernels: int  # Distinct ones.

    @property
    def can_be_stored(self) -> bool:
        return not any(isinstance(link, Callout) for link in self.links)
