"""Joining modules for several CPUs, and constant tables, into the one module that becomes the object file."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

from fuseline.codegen.builder import Module
from fuseline.target import Target

Word: TypeAlias = int | str  # A number, or the address of the symbol with this name.

_SYMBOL = re.compile(r"@([\w.$-]+)")


class Joined:
    """Functions and tables are private and named by their content, so equal ones are compiled once."""

    def __init__(self, target: Target) -> None:
        self.module = Module(target)

    def add(self, module: Module, outside: Mapping[str, str], exports: Collection[str] = ()) -> dict[str, str]:
        """Gives each function's new name. `outside` renames what the module calls but does not define."""
        target, names = module.target, dict(outside)
        attributes = f'"target-cpu"="{target.cpu}" "target-features"="{target.features}"'

        def rename(name: str) -> str:
            if name in names or name not in module.functions:
                return names.get(name, name)
            head, _, body = module.functions[name].partition("\n")
            result, _, parameters = head.removeprefix("define ").partition(f" @{name}")
            rest = f"{parameters[:-1]}{attributes} {{\n{_SYMBOL.sub(lambda found: '@' + rename(found[1]), body)}"
            names[name] = name if name in exports else _unique(name.partition(".")[0], result + rest)
            linkage = "" if name in exports else "internal "
            self.module.functions[names[name]] = f"define {linkage}{result} @{names[name]}{rest}"
            return names[name]

        for name, text in module.declarations.items():
            if name not in module.functions and name not in outside:
                self.module.declarations.setdefault(name, text)
        return {name: rename(name) for name in module.functions}

    def define(self, name: str, definition: str) -> str:
        self.module.functions[name] = f"@{name} = {definition}"
        return name

    def table(self, words: Iterable[Word]) -> str:
        items = [f"ptr @{word}" if isinstance(word, str) else f"i64 {_signed(word)}" for word in words]
        types = ", ".join(item[:3] for item in items)
        definition = f"private constant {{{types}}} {{{', '.join(items)}}}, align 8"
        return self.define(_unique("table", definition), definition)

    def text(self, text: str) -> str:
        """A C string."""
        content = text.replace("\0", "\\0").encode(errors="backslashreplace") + b"\0"
        escaped = "".join(f"\\{byte:02x}" for byte in content)
        return self.define(_unique("text", escaped), f'private constant [{len(content)} x i8] c"{escaped}"')

    def zeros(self, name: str, words: int, is_per_thread: bool = False) -> str:
        """Memory that may be written, on cache lines of its own."""
        kind, alignment = ("thread_local global", 8) if is_per_thread else ("global", 128)
        return self.define(name, f"internal {kind} [{words} x i64] zeroinitializer, align {alignment}")


def _unique(stem: str, content: str) -> str:
    """The dot keeps it apart from every name in C."""
    return f"{stem}.{hashlib.sha256(content.encode()).hexdigest()[:16]}"


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63
