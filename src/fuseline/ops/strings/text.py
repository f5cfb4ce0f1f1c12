"""Operators on the text in strings. Patterns are RE2's, as the standard says."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline.errors import OperandError
from fuseline.ir.types import BOOL, INT64
from fuseline.ops.onnx.define import pick
from fuseline.ops.strings.define import host_only, of_numbers, padded, strings, texts_of
from fuseline.prims.define import Array

_ASCII_LOCALES = ("C", "POSIX")
_START, _END = "\x02", "\x03"


def _compile(pattern: str, longest_match: bool = False) -> Any:
    """It matches UTF-8, which spares converting each match's offsets."""
    import re2

    options = re2.Options()
    options.longest_match, options.never_capture, options.log_errors = longest_match, True, False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise OperandError(f"{pattern!r} is not a pattern in RE2's syntax: {error.args[0].decode()}") from None


@host_only("onnx::RegexFullMatch", of_numbers)
def regex_full_match(*, pattern: str) -> Callable[[Array], Array]:
    match = _compile(pattern).fullmatch
    return lambda x: np.array([match(text.encode()) is not None for text in texts_of(x)], BOOL).reshape(x.shape)


@host_only("onnx::StringConcat")
def string_concat() -> Callable[[Array, Array], Array]:
    def concat(*operands: Array) -> Array:
        a, b = np.broadcast_arrays(*operands)
        return strings(map(str.__add__, texts_of(a), texts_of(b)), a.shape)

    return concat


@host_only("onnx::StringSplit")
def string_split(*, delimiter: str = "", maxsplit: int = -1) -> Callable[[Array], tuple[Array, Array]]:
    def pieces(text: str) -> list[str]:
        """As on onnxruntime, an empty string has none, and only the space counts as white."""
        if delimiter:
            return text.split(delimiter, maxsplit) if text else []
        found: list[str] = []
        text = text.strip(" ")
        while text and len(found) != maxsplit:
            word, _, text = text.partition(" ")
            found.append(word)
            text = text.lstrip(" ")
        return [*found, text] if text else found

    def split(x: Array) -> tuple[Array, Array]:
        rows = list(map(pieces, texts_of(x)))
        return padded(rows, x.shape, ""), np.array(list(map(len, rows)), INT64).reshape(x.shape)

    return split


def _case_changer(to_upper: bool, locale: str) -> Callable[[str], str]:
    """As C's towupper or towlower: a character at a time, whatever its neighbours. The locale need not be installed."""
    change = str.upper if to_upper else str.lower
    ascii_only = str.maketrans(string.ascii_letters, change(string.ascii_letters))

    @functools.cache
    def single(character: str) -> str:
        changed = change(character)
        return changed[0] if len(changed) == 1 or not to_upper else character

    if locale in _ASCII_LOCALES:
        return lambda text: change(text) if text.isascii() else text.translate(ascii_only)
    return lambda text: change(text) if text.isascii() else "".join(map(single, text))


@host_only("onnx::StringNormalizer")
def string_normalizer(
    *, case_change_action: str = "NONE", is_case_sensitive: int = 0, locale: str = "", stopwords: Sequence[str] = ()
) -> Callable[[Array], Array]:
    lower, upper = _case_changer(False, locale), _case_changer(True, locale)
    change = pick("case_change_action", case_change_action, {"NONE": str, "LOWER": lower, "UPPER": upper})
    fold = str if is_case_sensitive else lower
    stopped = frozenset(map(fold, stopwords))

    def normalize(x: Array) -> Array:
        if x.shape[:-1] not in ((), (1,)) or not x.ndim:
            raise OperandError(f"its input has shape {x.shape}, but must be a vector or one row")
        kept = [text for text in texts_of(x) if fold(text) not in stopped] if stopped else texts_of(x)
        return strings(map(change, kept or [""]), (*x.shape[:-1], -1)) if x.size else x

    return normalize


def _matches(pattern: Any, text: str) -> list[str]:
    return [match[0].decode() for match in pattern.finditer(text.encode())]


def _between(pattern: Any, text: str) -> list[str]:
    """The text between matches. As on onnxruntime, a match of nothing takes the next character with it."""
    data, start, pieces = text.encode(), 0, []
    while start <= len(data) and (match := pattern.search(data, start)):
        begin, end = match.span()
        pieces.append(data[start:begin].decode())
        start = end if end > begin else begin + (len(data[begin : begin + 4].decode(errors="ignore")[:1].encode()) or 1)
    return [*pieces, data[start:].decode()]


@host_only("com.microsoft::Tokenizer")
def tokenizer(
    *, mark: int, pad_value: str, mincharnum: int, separators: Sequence[str] = (), tokenexp: str = ""
) -> Callable[[Array], Array]:
    if mincharnum < 1 or not (separators or tokenexp):
        raise OperandError("it needs a positive mincharnum, and either separators or a tokenexp")
    is_by_character = tuple(separators) == ("",) if separators else tokenexp == "."
    patterns = [_compile(pattern, longest_match=True) for pattern in separators or [tokenexp]]
    find = _between if separators else _matches

    def tokens_of(text: str) -> list[str]:
        if is_by_character:
            return list(text)
        tokens = [text]
        for pattern in patterns:
            tokens = [token for piece in tokens for token in find(pattern, piece) if len(token) >= mincharnum]
        return tokens

    def tokenize(x: Array) -> Array:
        if x.ndim not in (1, 2):
            raise OperandError(f"its input must have rank 1 or 2, not {x.ndim}")
        rows = list(map(tokens_of, texts_of(x)))
        return padded([[_START, *row, _END] for row in rows] if mark and any(rows) else rows, x.shape, pad_value)

    return tokenize
