"""A library's statuses, and the text of each."""

from __future__ import annotations

import string
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fuseline.cpu.launch.descriptors import MOST_DETAILS
from fuseline.ir.dims import LARGEST_SIZE, Dim, Symbol
from fuseline.ir.types import DType

NO_HANDLE, NO_TENSORS, LOST_STATE = range(3, 6)  # After the entry's own statuses.
_FIRST_MESSAGES = (
    "no error",
    "cannot allocate {} bytes of memory",
    "the call was interrupted",
    "the handle is null. If open gave it, errno said why: ENOTSUP is a CPU that the library has no code for",
    "the inputs or the outputs are a null pointer",
    "the library has no code for this call, after the calls that came before it",
)


class Tensor(NamedTuple):
    """An input or output, as the header and the messages give it. None is a size that data or state decides."""

    name: str
    dtype: DType
    shape: Sequence[Dim | None]

    def __str__(self) -> str:
        bounded = (x for x in dict.fromkeys(self.shape) if isinstance(x, Symbol) and x.interval[1] < LARGEST_SIZE)
        bounds = ", ".join(f"{size} <= {size.interval[1]}" for size in bounded)
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]" + (f" with {bounds}" if bounds else "")


class Messages:
    """`texts` is indexed by status. Each pair of braces in one takes a number of the failure's details."""

    def __init__(self) -> None:
        self.texts = list(_FIRST_MESSAGES)

    def status(self, text: str) -> int:
        if text not in self.texts:
            self.texts.append(text)
        return self.texts.index(text)


def literal(text: object) -> str:
    return str(text).replace("{", "{{").replace("}", "}}")


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def as_format(text: str) -> str:
    """For `printf`. Names come from the model, so none may become a conversion."""
    pieces, details = [], 0
    for words, field, _, _ in string.Formatter().parse(text):
        details += field is not None
        pieces += [words.replace("%", "%%"), "" if field is None else "%lld" if details <= MOST_DETAILS else "..."]
    return "".join(pieces)


def without_details(text: str) -> str:
    return text.format(*["..."] * text.count("{}"))
