"""Generated code embeds no address. What it needs of this process it reads from a table of words, its links."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, TypeAlias

from fuseline.ir.types import DType

if TYPE_CHECKING:
    from fuseline.codegen.frame import Packing


class Service(Enum):
    FREE_WORKSPACES = auto()  # The head of a list, which calls change while they hold the GIL.
    ARRAY_TYPE = auto()
    NEW_ARRAY = auto()
    POOL = auto()
    DISPATCH = auto()
    THREADS = auto()
    MADVISE = auto()  # Zero on a system that has none.
    ENTROPY = auto()
    TIMINGS = auto()


@dataclass(frozen=True)
class Descriptor:
    """NumPy's object for a dtype."""

    dtype: DType


@dataclass(frozen=True)
class Weight:
    """One of the program's constants, in a kernel's layout or else row-major."""

    number: int
    packing: Packing | None = None


@dataclass(frozen=True)
class GuardedReserve:
    """The allocator that puts buffers beside guard pages."""

    side: str


Link: TypeAlias = Service | Descriptor | Weight | GuardedReserve

EXPORTS = ("entry", "release")


@dataclass(frozen=True)
class Program:
    image: bytes
    links: tuple[Link, ...]
    messages: tuple[str, ...]
    kernels: int  # Distinct ones.
