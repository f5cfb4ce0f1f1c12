"""What depends on the operating system: cores, the CPU quota and cache sizes."""

from __future__ import annotations

import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


def _read(path: Path) -> str:
    """A kernel file's text, or nothing on a system that does not have it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def cpu_quota() -> float:
    """How many cores' worth of time this process's control group, and those above it, allow."""
    limits = [[_read(_CGROUPS / "cpu" / f"cpu.cfs_{name}_us") for name in ("quota", "period")]]
    own = next((line[3:] for line in _read(_MEMBERSHIP).splitlines() if line.startswith("0::")), "/")
    group = Path(own.lstrip("/"))
    limits += [_read(_CGROUPS / folder / "cpu.max").split() for folder in (group, *group.parents)]
    return min((int(pair[0]) / int(pair[1]) for pair in limits if pair and pair[0].isdigit()), default=math.inf)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


def cache_bytes(level: int) -> int | None:
    """The size of one core's data cache at `level`, where the system tells."""
    for cache in _CACHES.glob("index*"):
        size = _read(cache / "size")
        if _read(cache / "level") == str(level) and _read(cache / "type") != "Instruction" and size.endswith("K"):
            return int(size[:-1]) * 1024
    return None
