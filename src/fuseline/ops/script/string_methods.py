"""The methods of strings, and their indexing.

TorchScript's strings are UTF-8 bytes: `len("é")` is 2, and `lower` changes only ASCII letters. A model's vocabulary was
made under those rules, so they are followed. A byte that is only a part of a character is held as a lone surrogate.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

from fuseline.ir.objects import Item, like
from fuseline.ops.script.define import concrete, first_is, script

_STRING = first_is(str)
_AS_IN_PYTHON = (
    "lower upper capitalize title swapcase ljust rjust expandtabs join replace isdigit isspace isalnum isalpha islower "
    "isupper istitle partition rpartition"
)
_SEARCHES = "find rfind index rindex count startswith endswith"
_BLANKS = b" \n\t\f\v"  # A carriage return is not among them.
_LINE_END = re.compile(rb"([\n\r\v\f\x1c\x1d\x1e])")


def _encoded(x: Item) -> Item:
    if isinstance(x, str):
        return x.encode("utf-8", "surrogateescape")
    return list(map(_encoded, x)) if isinstance(x, list) else x if type(x) is int else concrete(x)


def _decoded(x: Item) -> Item:
    if isinstance(x, bytes):
        return x.decode("utf-8", "surrogateescape")
    return like(x, list(map(_decoded, x))) if isinstance(x, (list, tuple)) else x


def on_bytes(names: str, function: Callable[..., Item]) -> Callable[..., Item]:
    """Declare a function of bytes as an operator on strings."""
    return script(names, _STRING)(lambda *args: _decoded(function(*map(_encoded, args))))


def _search(method: Callable[..., Item]) -> Callable[..., Item]:
    """An `end` of -1, which is the default, means the end of the string, and -2 the place before its last byte."""
    return lambda text, part, start=0, end=-1: method(text, part, start, (end + 1 or None) if end < 0 else end)


def _strip(method: Callable[..., Item]) -> Callable[..., Item]:
    return lambda text, chars=_BLANKS: method(text, chars)


def _center(text: bytes, width: int, fill: bytes = b" ") -> bytes:
    """An odd byte goes on the right where the text's length is odd."""
    spare = max(width - len(text), 0)
    return text.rjust(len(text) + (spare + 1 - len(text) % 2) // 2, fill).ljust(width, fill)


def _split_lines(text: bytes, keepends: bool = False) -> list[bytes]:
    """Each byte of a line's end ends a line, and one that is kept is a member of its own."""
    *parts, last = _LINE_END.split(text)
    return (parts if keepends else parts[::2]) + [last] * bool(last)


for _name in _AS_IN_PYTHON.split():
    on_bytes(_name, getattr(bytes, _name))
for _name in _SEARCHES.split():
    on_bytes(_name, _search(getattr(bytes, _name)))
for _name in ("strip", "lstrip", "rstrip"):
    on_bytes(_name, _strip(getattr(bytes, _name)))
for _name in ("lt", "le", "gt", "ge"):
    on_bytes(_name, getattr(operator, _name))
on_bytes("center", _center)
on_bytes("splitlines", _split_lines)
on_bytes("zfill", lambda text, width: text.rjust(width, b"0"))
on_bytes("isdecimal isnumeric", bytes.isdigit)
on_bytes("isprintable", lambda text: all(32 <= byte < 127 for byte in text))
on_bytes("isidentifier", lambda text: text.isalnum() and not text[:1].isdigit())
on_bytes("split", lambda text, separator=None, most=-1: text.split(separator, -1 if separator is None else most))
on_bytes("rsplit", lambda text, separator=b" ", most=-1: text.rsplit(separator, most))
on_bytes("list", lambda text: [bytes([byte]) for byte in text])
on_bytes("__contains__", operator.contains)
on_bytes("ord", ord)
length = on_bytes("len", len)
joined = on_bytes("add", operator.add)
byte_at = on_bytes("__getitem__ prim::StringIndex", lambda text, place: bytes([text[place]]))
sliced = on_bytes("slice", lambda text, start=None, end=None, step=1: text[start:end:step])


@script("chr")
def character(code: Item) -> str:
    if not 0 <= (code := concrete(code)) <= 0x10FFFF:
        raise ValueError("chr() arg not in range(0x110000)")
    return chr(code) if code < 128 else _decoded(bytes([code % 256]))
