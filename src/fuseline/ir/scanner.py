"""A position in IR text, and errors that point at it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from fuseline.errors import FormatError
from fuseline.ir.spelling import ESCAPES

Parsed = TypeVar("Parsed")

_BLANK = re.compile(r"(?:\s+|#.*)*")
_TOKEN = re.compile(r"[\w%.:]+|\S")
_STRING = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'""")
# Where C's char is signed, TorchScript prints a byte above 127 with "digits" that lie below '0'.
_ESCAPE = re.compile(rb"\\([)-7]{3}|.)")
_CONTEXT = 60  # How much of a long line an error shows on either side of the fault.


class Scanner:
    """`position` is always at a token: white space and comments are skipped after each one. `end` is before them."""

    def __init__(self, text: str, source: str = "") -> None:
        self.text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        self.source = source
        self.advance(0)

    def advance(self, end: int) -> None:
        self.end = end
        blank = _BLANK.match(self.text, end)
        assert blank
        self.position = blank.end()

    @property
    def finished(self) -> bool:
        return self.position == len(self.text)

    def at(self, token: str | tuple[str, ...]) -> bool:
        return self.text.startswith(token, self.position)

    def peek(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.position)

    def accept(self, token: str) -> bool:
        found = self.text.startswith(token, self.position)
        if found:
            self.advance(self.position + len(token))
        return found

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.advance(found.end())
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(f"'{token}'")

    def require(self, pattern: re.Pattern[str], what: str) -> str:
        found = self.take(pattern)
        if not found:
            raise self.expected(what)
        return found[0]

    def items(self, item: Callable[[], Parsed], close: str) -> list[Parsed]:
        """Items between commas, up to and including `close`."""
        items = []
        while not self.accept(close):
            items.append(item())
            if not self.accept(",") and not self.at(close):
                raise self.expected(f"',' or '{close}'")
        return items

    def quoted_bytes(self) -> bytes:
        literal = self.require(_STRING, "a string that ends on this line")
        return _ESCAPE.sub(_unescape, literal[1:-1].encode(errors="surrogateescape"))

    def string(self) -> str:
        return self.quoted_bytes().decode(errors="surrogateescape")

    def word(self, bare: re.Pattern[str], what: str) -> str:
        """A name, which is in quotes unless it fits `bare`."""
        return self.string() if self.at('"') else self.require(bare, what)

    def expected(self, what: str) -> FormatError:
        token = self.peek(_TOKEN)
        found = f"'{token[0]}'" if token else "the end of the text"
        # A missing bracket belongs at the end of its own line, not at the start of the next.
        unfinished = what[0] == "'" and "\n" in self.text[self.end : self.position] and self.end
        return self.error(f"expected {what}, but found {found}", self.end if unfinished or not token else None)

    def error(self, reason: str, position: int | None = None) -> FormatError:
        position = self.position if position is None else position
        start = self.text.rfind("\n", 0, position) + 1
        before, after = self.text[start:position], self.text[position:].partition("\n")[0]
        number = self.text.count("\n", 0, position) + 1
        place = f"{self.source and self.source + ', '}line {number}, column {len(before) + 1}"
        before = before if len(before) <= 2 * _CONTEXT else "..." + before[-_CONTEXT:]
        after = after if len(after) <= 2 * _CONTEXT else after[:_CONTEXT] + "..."
        line = (before + after).replace("\t", " ")
        return FormatError(f"{place}: {reason}\n{line}\n{' ' * len(before)}^")


def _unescape(escape: re.Match[bytes]) -> bytes:
    if len(escape[1]) == 3:
        high, middle, low = (digit - ord("0") for digit in escape[1])
        return bytes([(high * 64 + middle * 8 + low) % 256])
    letter = chr(escape[1][0])
    return ESCAPES[letter].encode() if letter in ESCAPES else escape[0]
