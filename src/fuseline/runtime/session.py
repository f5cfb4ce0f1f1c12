"""What all the compiled versions of one model share: options, weights and counters."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral

from fuseline import system
from fuseline.cpu.pool import MOST_THREADS
from fuseline.errors import FuselineError
from fuseline.runtime.shelf import Shelf
from fuseline.runtime.weights import WeightStore
from fuseline.target import host_target


@dataclass
class Stats:
    """`guards`, `kernels` and `arena_bytes` describe the version compiled last, at its bounds or first sizes."""

    compilations: int = 0
    guard_failures: int = 0
    guards: int = 0
    kernels: int = 0
    arena_bytes: int = 0
    fallback_ops: list[str] = field(default_factory=list)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


class Session:
    def __init__(
        self, threads: int | None = None, bounds: Mapping[str, int] | None = None, strict: bool = False
    ) -> None:
        if threads is not None and not _is_count(threads):
            raise FuselineError(f"threads must be a positive integer or None, not {threads!r}")
        if bounds is not None and not (isinstance(bounds, Mapping) and all(map(_is_count, bounds.values()))):
            raise FuselineError(f"bounds must map each dimension's name to a positive integer, but is {bounds!r}")
        self.requested_threads = threads
        self.threads = min(int(threads or system.usable_cores()), MOST_THREADS)
        self.bounds = {name: int(size) for name, size in (bounds or {}).items()}
        self.strict = strict or os.environ.get("FUSELINE_STRICT", "") not in ("", "0")
        self.target = host_target()
        self.weights = WeightStore()
        self.stats = Stats()
        self.shelf = Shelf()
        self.on_compile: Callable[[Session], None] = lambda session: None
        self.on_version: Callable[..., None] = lambda table, arrays, version: None  # How a report watches a call.
