"""What all the compiled versions of one model share: options, weights, stored code, random streams and counters."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias

from fuseline import system
from fuseline.codegen.code_store import RECENT_CODE
from fuseline.cpu.backend import CpuBackend
from fuseline.cpu.launch.pool_layout import MOST_THREADS
from fuseline.errors import FuselineError
from fuseline.ir.custom import Operators, Tally
from fuseline.random_streams import RandomStreams
from fuseline.runtime.code_cache import CodeCache
from fuseline.runtime.weights import WeightStore
from fuseline.target import host_target

if TYPE_CHECKING:
    from fuseline.formats import Port, Source
    from fuseline.ir.graph import Graph
    from fuseline.lower.state import State
    from fuseline.runtime.store.recorder import Recorder

UserPass: TypeAlias = "Callable[[Graph], object]"
PRECISIONS = ("int8",)
BOUNDED_AXES = ("batch", "seq")  # What bounds an axis that has no bound of its own, by position.


@dataclass
class Stats:
    """`guards`, `kernels` and `arena_bytes` describe the version compiled last, at its bounds or first sizes."""

    compilations: int = 0
    guard_failures: int = 0
    guards: int = 0
    kernels: int = 0
    arena_bytes: int = 0
    fallback_ops: list[str] = field(default_factory=list)
    custom_ops: dict[str, Tally] = field(default_factory=dict)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


class Session:
    def __init__(
        self,
        threads: int | None = None,
        bounds: Mapping[str, int] | None = None,
        strict: bool = False,
        precision: str | None = None,
        passes: Iterable[UserPass] = (),
        operators: Mapping[str, Any] | None = None,
    ) -> None:
        if threads is not None and not _is_count(threads):
            raise FuselineError(f"threads must be a positive integer or None, not {threads!r}")
        if bounds is not None and not (isinstance(bounds, Mapping) and all(map(_is_count, bounds.values()))):
            raise FuselineError(f"bounds must map each dimension's name to a positive integer, but is {bounds!r}")
        if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
            raise FuselineError(f"precision must be 'int8', or None for the model's own, not {precision!r}")
        self.passes = tuple(passes) if isinstance(passes, Iterable) else ()
        if not isinstance(passes, Iterable) or not all(map(callable, self.passes)):
            raise FuselineError(f"passes must be a list of functions that each take a graph, but is {passes!r}")
        self.is_rewritten = bool(self.passes)  # Profiled graphs run in place of the source, as stored ones also do.
        self.precision = precision
        self.requested_threads = threads
        self.threads = min(int(threads or system.usable_cores()), MOST_THREADS)
        self.bounds = {str(name): int(size) for name, size in (bounds or {}).items()}
        self.strict = strict or os.environ.get("FUSELINE_STRICT", "") not in ("", "0")
        self.target = host_target()
        self.weights = WeightStore()
        self.stats = Stats()
        self.operators = Operators(operators, self.stats.custom_ops)
        self.code = CodeCache()
        self.kernel_store = RECENT_CODE
        self.streams = RandomStreams()
        self.state: State | None = None  # A module's.
        self.source_to_cache: Callable[[], Source | None] = lambda: None  # None while the cache must not keep it.
        self.is_from_cache = False  # An entry of the disk cache has offered its code.
        self.caches_partitions = False  # Each on its own, for a model that comes from no file and holds no weights.
        self.caches_programs = False  # Likewise, but without their weights, for such a model that holds some.
        self.recorder: Recorder | None = None  # It waits for the first version that is the whole model.
        self.on_new_code: Callable[[Session], None] = lambda session: None
        self.on_version: Callable[..., None] = lambda tracer, arrays, version: None  # How a report watches a call.

    @property
    def is_extended(self) -> bool:
        """Whether the user's own code has a part in the model. Nothing tells when that is edited, so none is cached."""
        return bool(self.passes or self.operators.functions)

    @property
    def backend(self) -> CpuBackend:
        return CpuBackend(self.target, self.threads, self.precision, self.kernel_store)

    def warn_of_unused_bounds(self, inputs: Iterable[Port]) -> None:
        """Called by a public function, whose caller the warning points at."""
        declared = (size for port in inputs for size in port.shape or () if isinstance(size, str))
        names = dict.fromkeys((*BOUNDED_AXES, *declared))
        if unused := [name for name in self.bounds if name not in names]:
            warnings.warn(
                f"bounds names {', '.join(map(repr, unused))}, which is no dimension of an input, so that bound is not "
                f"applied. This model takes bounds for {', '.join(map(repr, names))}",
                stacklevel=3,
            )
