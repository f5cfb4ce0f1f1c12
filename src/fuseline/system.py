"""What depends on the operating system: cores, the CPU quota, cache sizes and pages."""

from __future__ import annotations

import ctypes
import glob
import importlib
import math
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path

HUGE_PAGE = 2 << 20
_LEAST_MAPPED = 256 << 10
_LEAST_TABLE = 16 << 20  # The TLB covers most of a smaller one.

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNTS = Path("/proc/self/mountinfo")
_IN_MEMORY = {"tmpfs", "ramfs", "hugetlbfs", "devtmpfs"}
_CPUS = Path("/sys/devices/system/cpu")
_CACHES = _CPUS / "cpu0/cache"


def _read(path: Path) -> str:
    """A kernel file's text, or nothing on a system that does not have it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def cpu_quota() -> float:
    """How many cores' worth of time this process's control group, and those above it, allow."""
    memberships = [line.split(":", 2) for line in _read(_MEMBERSHIP).splitlines()]

    def folders(controller: str) -> list[Path]:
        """Version 2 of control groups names no controller."""
        group = Path(next((path for _, names, path in memberships if controller in names.split(",")), "/").lstrip("/"))
        return [_CGROUPS / controller / folder for folder in (group, *group.parents)]

    limits = [[_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")] for folder in folders("cpu")]
    limits += [_read(folder / "cpu.max").split() for folder in folders("")]
    return min((int(pair[0]) / int(pair[1]) for pair in limits if pair and pair[0].isdigit()), default=math.inf)


def physical_cores() -> int:
    """Of those that this process may run on. Two hardware threads of one core share its arithmetic units and caches."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return len({_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)})


def usable_cores() -> int:
    return math.ceil(min(physical_cores(), cpu_quota()))


def cache_bytes(level: int) -> int | None:
    """The size of one core's data cache at `level`, where the system tells."""
    for cache in _CACHES.glob("index*"):
        size = _read(cache / "size")
        if _read(cache / "level") == str(level) and _read(cache / "type") != "Instruction" and size.endswith("K"):
            return int(size[:-1]) * 1024
    return None


def madvise_address() -> int:
    """The C library's `madvise`, through which generated code asks for huge pages; 0 where there are none."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return 0
    return ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0


def yield_address() -> int:
    """The C function through which a thread that is only waiting offers its core to another."""
    function = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def allocate_pages(size: int) -> memoryview:
    """Zeroed private memory, in huge pages if the system gives them: streaming weights otherwise misses the TLB."""
    pages = _map(size + HUGE_PAGE, is_huge=True)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % HUGE_PAGE
    return memoryview(pages)[start : start + size]


def allocate_bytes(size: int) -> mmap.mmap | bytearray:
    """Zeroed memory that goes back to the system when it is freed. The C library keeps what a helper thread got.

    A virtual machine may have given its free huge pages back to its host, and is then slow to get one. So only what may
    be a table, which a model reads where it lies, asks for them.
    """
    return bytearray(size) if size < _LEAST_MAPPED else _map(size, is_huge=size >= _LEAST_TABLE)


def _map(size: int, is_huge: bool) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # By default a forked child would share it.
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {size} bytes ({error})") from None
    if is_huge:
        prefer_huge_pages(pages)
    return pages


def prefer_huge_pages(pages: mmap.mmap) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # A kernel built without them refuses the advice.
            pages.madvise(mmap.MADV_HUGEPAGE)


def release_pages(file_mapping: mmap.mmap, offset: int, length: int) -> None:
    """They are mapped again as they are read, in small pages."""
    for advice in "MADV_DONTNEED", "MADV_NOHUGEPAGE":
        with suppress(OSError):
            if hasattr(mmap, advice):
                file_mapping.madvise(getattr(mmap, advice), offset - offset % mmap.PAGESIZE, length)


def stamps_every_write(path: Path) -> bool:
    """Whether the file's `st_ctime` moves with each write, once `stamp_mapped_writes` has been called.

    A file system in memory has no dirty pages to clean, so it never learns of another write through a mapping.
    """
    if os.name != "posix":
        return False
    device = path.stat().st_dev
    mounts = (line.partition(" - ") for line in _read(_MOUNTS).splitlines())
    kinds = {tail.split()[0] for head, _, tail in mounts if head.split()[2] == f"{os.major(device)}:{os.minor(device)}"}
    return not kinds & _IN_MEMORY


def stamp_mapped_writes(path: Path) -> None:
    """Make the next write through a mapping of this file move its times, as only the first to a clean page does."""
    with suppress(OSError), path.open("rb") as file:
        os.fsync(file.fileno())


def cache_folder() -> Path | None:
    """Where compiled models are kept. None for a user who has no home."""
    if chosen := os.environ.get("FUSELINE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    bases = os.environ.get("XDG_CACHE_HOME", ""), os.environ.get("LOCALAPPDATA", ""), os.path.expanduser("~/.cache")
    return next((Path(base, "fuseline") for base in bases if os.path.isabs(base)), None)


def package_version(name: str) -> str:
    """Without the time that importing the package, or `importlib.metadata`, would add to every start."""
    for folder in sys.path:
        for entry in glob.iglob(f"{name}[-_]*.dist-info", root_dir=folder or "."):
            if entry.partition("-")[0] in (name, f"{name}_weekly"):
                return entry.removesuffix(".dist-info").partition("-")[2]
    return str(importlib.import_module(name).__version__)  # A frozen application has no such folders.
