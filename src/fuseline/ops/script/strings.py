"""Strings, and the operators that print, warn and raise."""

from __future__ import annotations

import operator
import re
import warnings

import numpy as np

from fuseline.errors import RunError, UnsupportedError
from fuseline.ir.objects import Item
from fuseline.ops.script.define import concrete, first_is, script
from fuseline.rehearsal import IS_REHEARSING
from fuseline.trace.views import TorchTensor

_STRING = first_is(str)
_METHODS = (
    "lower upper capitalize title swapcase strip lstrip rstrip startswith endswith find rfind index rindex count "
    "center ljust rjust zfill expandtabs splitlines join partition rpartition isdigit isspace isalnum isalpha "
    "isdecimal isnumeric islower isupper istitle isprintable isidentifier"
)


def text_of(x: Item) -> str:
    """A value as TorchScript prints it."""
    if isinstance(x, TorchTensor):
        raise UnsupportedError("a tensor's text is not known until run time")
    if isinstance(x, (list, tuple)):
        members = ", ".join(map(text_of, x))
        return f"[{members}]" if isinstance(x, list) else f"({members}{',' * (len(x) == 1)})"
    if isinstance(x, dict):
        return "{" + ", ".join(f"{text_of(key)}: {text_of(item)}" for key, item in x.items()) + "}"
    x = concrete(x)
    if isinstance(x, float):
        return f"{x:.0f}." if x.is_integer() and abs(x) < 1e10 else f"{x:.17g}"
    return np.array2string(x) if isinstance(x, np.ndarray) else str(x)


def _method(name: str) -> None:
    script(name, _STRING)(lambda text, *args: getattr(text, name)(*map(concrete, args)))


for _name in _METHODS.split():
    _method(_name)
for _name in ("lt", "le", "gt", "ge"):
    script(_name, _STRING)(getattr(operator, _name))
script("str")(text_of)
script("ord")(ord)
script("bin")(lambda number: bin(concrete(number)))
script("oct")(lambda number: oct(concrete(number)))
script("hex")(lambda number: hex(concrete(number)))
script("chr")(lambda code: chr(concrete(code)))
script("split", _STRING)(lambda text, separator=None, max=-1: text.split(separator, concrete(max)))
script("rsplit", _STRING)(lambda text, separator=" ", max=-1: text.rsplit(separator, concrete(max)))
script("replace", _STRING)(lambda text, old, new, max=-1: text.replace(old, new, concrete(max)))
script("percentFormat")(lambda template, *args: template % tuple(map(concrete, args)))


@script("format")
def format_text(template: str, *args: Item) -> str:
    pending = list(reversed(args))
    return re.sub(r"\{\}", lambda _: text_of(pending.pop()), template)


@script("prim::RaiseException")
def raise_exception(message: str = "Exception", cls: str | None = None) -> None:
    raise RunError(f"{cls.removeprefix('builtins.')}: {message}" if cls else message)


@script("prim::Print", host_only=True)
def print_values(*args: Item) -> None:
    if not IS_REHEARSING.get():
        print(*map(text_of, args))


@script("warn")
def warn(message: str, stacklevel: int = 2) -> None:
    """It warns when the model is compiled. TorchScript too warns only once."""
    warnings.warn(message, stacklevel=2)
