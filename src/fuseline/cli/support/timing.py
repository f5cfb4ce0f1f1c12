"""Timing a call."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

_FEWEST_CALLS = 2


def time_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """The duration of each of the calls that fill about `seconds`."""
    durations: list[float] = []
    stop = time.perf_counter() + seconds
    while len(durations) < _FEWEST_CALLS or time.perf_counter() < stop:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return durations


def format_duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "us")
    )
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def format_ratio(ratio: float) -> str:
    """With two decimals, or as many as two significant digits need."""
    return f"{ratio:.{max(2, 1 - math.floor(math.log10(ratio or 1)))}f}x"
