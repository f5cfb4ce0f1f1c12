"""What `fuseline explain` learns of a model from one call, and its summary as text."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fuseline.formats import Port
from fuseline.inspect.inspection import Inspection

_MOST_LINES = 12


@dataclass(frozen=True)
class Findings:
    """`parts` are the native calls that one call of the model is made of. `fallbacks` give each one's reason."""

    name: str
    machine: str
    inputs: list[str]
    outputs: list[str]
    fallbacks: list[str]
    parts: list[Inspection]
    remark: str = ""
    custom: Sequence[str] = ()

    def facts(self) -> dict[str, list[str]]:
        facts = {"inputs": self.inputs or ["none"], "outputs": self.outputs or ["none"]}
        if self.remark:
            return facts | {"kernels": [self.remark], "fallbacks": self.fallbacks or ["none found without a call"]}
        counts = collections.Counter(kernel.name for part in self.parts for kernel in part.kernels)
        calls = f"{len(self.parts)} native call{'s' * (len(self.parts) != 1)}"
        kinds = [f"{count:4} x {name}" for name, count in counts.most_common()]
        return facts | {
            "kernels": [f"{counts.total()} in {calls}, for {self.machine}", *_shortened(kinds)],
            **({"custom": list(self.custom)} if self.custom else {}),
            "fallbacks": self.fallbacks or ["none"],
            "guards": _shortened([guard for part in self.parts for guard in part.guards]) or ["none"],
            "arena": [format_bytes(max((part.arena_bytes for part in self.parts), default=0))],
        }

    def summary(self) -> Iterator[str]:
        for title, lines in {"model": [self.name], **self.facts()}.items():
            for place, line in enumerate(lines):
                yield f"{'' if place else title:11}{printable(line)}"


def printable(text: str) -> str:
    """A model's names may hold anything, a terminal's escape codes included."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def describe_port(port: Port) -> str:
    sizes = "" if port.shape is None else f"[{', '.join('?' if size is None else str(size) for size in port.shape)}]"
    return " ".join((f"{port.name}:", *port.containers, f"{'any' if port.dtype is None else port.dtype}{sizes}"))


def format_bytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB" if count >= 1e3 else f"{count} bytes"


def _shortened(lines: list[str]) -> list[str]:
    return (
        lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1} more"]
    )
