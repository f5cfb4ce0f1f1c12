"""What `fuseline explain` learns of a model from one call, and its summary as text."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fuseline.cli.support.timing import format_duration
from fuseline.formats import Port
from fuseline.inspect.inspection import Inspection, Step
from fuseline.inspect.layers import abbreviate

_MOST_LINES, _SLOWEST = 12, 5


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

    @property
    def kernels(self) -> list[Step]:
        return [kernel for part in self.parts for kernel in part.kernels]

    def totals(self) -> dict[str, list[str]]:
        """The facts that take a few lines, whatever the model."""
        facts = {"inputs": self.inputs or ["none"], "outputs": self.outputs or ["none"]}
        if self.remark:
            return facts | {"kernels": [self.remark], "fallbacks": self.fallbacks or ["none found without a call"]}
        calls = f"{len(self.parts)} native call{'s' * (len(self.parts) != 1)}"
        return facts | {
            "arena": [format_bytes(max((part.arena_bytes for part in self.parts), default=0))],
            "fallbacks": self.fallbacks or ["none"],
            **({"custom": list(self.custom)} if self.custom else {}),
            "kernels": [f"{len(self.kernels)} in {calls}, for {self.machine}"],
        }

    def facts(self) -> dict[str, list[str]]:
        facts = self.totals()
        if not self.remark:
            facts["kernels"] += _shortened(self._kinds())
            facts["slowest"] = self._slowest()
            facts["guards"] = _shortened([guard for part in self.parts for guard in part.guards]) or ["none"]
        return facts

    def _kinds(self) -> list[str]:
        layers = collections.defaultdict(list)
        for kernel in self.kernels:
            layers[kernel.name].append(kernel.layer)
        kinds = sorted(layers, key=lambda name: -len(layers[name]))
        width = max(map(len, kinds[:_MOST_LINES]), default=0)
        return [f"{len(layers[name]):4} x {name:{width}}  {abbreviate(layers[name])}" for name in kinds]

    def _slowest(self) -> list[str]:
        """A layer that runs as several kernels has their sum."""
        times: dict[str, float] = collections.defaultdict(float)
        for kernel in self.kernels:
            times[kernel.layer] += kernel.seconds or 0
        total, layers = sum(times.values()), sorted(times, key=lambda layer: -times[layer])[:_SLOWEST]
        return [f"{format_duration(times[x]):>8} {times[x] / total:6.1%}  {x}" for x in layers if times[x]]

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
