"""Values as text, and the operators that print, warn and raise."""

from __future__ import annotations

import re
import warnings

import numpy as np

from fuseline.errors import RunError, UnsupportedError
from fuseline.ir.objects import Item
from fuseline.ops.script.define import concrete, script
from fuseline.ops.script.string_methods import character
from fuseline.rehearsal import IS_REHEARSING
from fuseline.trace.views import TorchTensor

_SPECIFIER = re.compile("%(.?)", re.DOTALL)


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
    if isinstance(x, complex):
        return f"{text_of(x.real)}{'+' if x.imag >= 0 else '-'}{text_of(abs(x.imag))}j"
    if isinstance(x, float):
        return f"{x:.0f}." if x.is_integer() and abs(x) < 1e10 else f"{x:.17g}"
    return np.array2string(x) if isinstance(x, np.ndarray) else str(x)


script("str")(text_of)
script("bin")(lambda number: bin(concrete(number)))
script("oct")(lambda number: oct(concrete(number)))
script("hex")(lambda number: hex(concrete(number)))


def _specified(letter: str, x: Item) -> str:
    match letter:
        case "s":
            return text_of(x)
        case "c":
            return x if isinstance(x, str) else character(x)
        case "d" | "i":
            return str(int(concrete(x)))
        case "e" | "E" | "f" | "F":
            return format(float(np.float32(concrete(x))), letter)
    raise RunError(f"the specifier %{letter} is not supported in TorchScript format strings")


@script("percentFormat")
def percent_format(template: str, values: Item) -> str:
    pending = list(reversed(values)) if isinstance(values, tuple) else [values]
    if (wanted := sum(letter != "%" for letter in _SPECIFIER.findall(template))) != len(pending):
        raise RunError(f"the format string {template!r} takes {wanted} values, but was given {len(pending)}")
    return _SPECIFIER.sub(lambda found: "%" if found[1] == "%" else _specified(found[1], pending.pop()), template)


@script("format")
def format_text(template: str, *args: Item) -> str:
    pending = list(reversed(args))
    return re.sub(r"\{\}", lambda _: text_of(pending.pop()), template)


@script("prim::RaiseException")
def raise_exception(message: str = "Exception", cls: str | None = None) -> None:
    raise RunError(f"{cls.removeprefix('builtins.')}: {message}" if cls else message)


@script("prim::Print _print", host_only=True)
def print_values(*args: Item) -> None:
    if not IS_REHEARSING.get():
        print(*map(text_of, args))


@script("warn")
def warn(message: str, stacklevel: int = 2) -> None:
    """It warns when the model is compiled. TorchScript too warns only once."""
    warnings.warn(message, stacklevel=2)
