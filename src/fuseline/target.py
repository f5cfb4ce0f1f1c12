"""The description of a CPU, from which kernels compute their vector widths and tiles, and the cost model its cycles.

Every field is part of the key under which generated code is stored.
"""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
import numpy as np

from fuseline import system
from fuseline.errors import FuselineError, UnsupportedError

LINE = 64  # Bytes in a cache line.


@dataclass(frozen=True)
class Target:
    level: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    converts_half: bool  # It has instructions between float16 and float32.
    # The left operand of its instruction that adds four products of bytes to each lane: "uint8" for x86's VNNI, and
    # "int8" for Arm's dot product. Without one, pairs of "int16" are multiplied.
    byte_operand: str = "int16"
    gathers_quickly: bool = False  # It has a gather instruction that beats a load for each lane, as AMD's does not.
    fma_rate: int = 2  # Vector multiply-adds that a core starts in a cycle.
    l2_bytes: int = 512 << 10
    l3_bytes: int = 4 << 20  # What one core can count on in the shared cache, however large that is.
    # Bytes that one core moves in a cycle. No system reports these, so they are those of recent servers.
    l2_speed: float = 24
    l3_speed: float = 12
    memory_speed: float = 3.6
    guard_pages: str = ""  # For debugging: "before" or "after" puts every buffer right beside a page that faults.

    @property
    def lanes(self) -> int:
        """How many float32 values a vector holds."""
        return self.vector_bytes // 4

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def can_mask(self, itemsize: int) -> bool:
        """Whether it loads a part of a vector of such elements in one instruction, and not with a branch for each."""
        return self.level == "avx512" or (self.level == "avx2" and itemsize >= 4)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


LEVELS = ("baseline", "avx2", "avx512")
PLATFORMS = {
    "x86_64-linux": "x86_64-unknown-linux-gnu",
    "aarch64-linux": "aarch64-unknown-linux-gnu",
}  # Of C libraries.
TARGETS = (*LEVELS, *PLATFORMS)
VNNI = {"avx2": "avxvnni", "avx512": "avx512vnni"}  # The feature that gives each level its product of bytes.
_NEEDS = {
    "baseline": ("sse4.2", "ssse3", "popcnt", "cx16"),
    "avx2": ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"),
    "avx512": ("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
}


def generic_target(level: str, triple: str) -> Target:
    """The least capable CPU of `level` for an operating system and architecture."""
    if not triple.startswith("x86_64"):
        return Target("baseline", triple, "generic", "", vector_bytes=16, registers=32, converts_half=True)
    rank = LEVELS.index(level)
    registers, fma_rate = 32 if level == "avx512" else 16, 1 if level == "baseline" else 2
    target = Target(level, triple, f"x86-64-v{rank + 2}", "", 16 << rank, registers, rank > 0, fma_rate=fma_rate)
    return replace(target, gathers_quickly=level == "avx512")


def host_levels() -> list[str]:
    """The levels that this CPU can run, lowest first."""
    features = llvm.get_host_cpu_features()
    if not llvm.get_process_triple().startswith("x86_64"):
        return ["baseline"]
    if missing := [name for name in _NEEDS["baseline"] if not features.get(name)]:
        raise UnsupportedError(
            f"this CPU lacks {', '.join(missing)}, and Fuseline needs x86-64-v2 or later. "
            "In a virtual machine, choose a newer model of CPU, such as 'host'"
        )
    return [level for level in LEVELS if all(features.get(name) for name in _NEEDS[level])]


def host_target() -> Target:
    """This CPU, capped by `FUSELINE_CPU`."""
    cap = os.environ.get("FUSELINE_CPU", "").strip().lower() or LEVELS[-1]
    if cap not in LEVELS:
        raise FuselineError(f"FUSELINE_CPU is '{cap}', but must be one of {', '.join(LEVELS)}")
    side = os.environ.get("FUSELINE_GUARD_PAGES", "")
    if side not in ("", "before", "after"):
        raise FuselineError(f"FUSELINE_GUARD_PAGES is '{side}', but must be 'before' or 'after'")
    return replace(_host_target(cap), guard_pages=side)


@functools.cache
def _host_target(cap: str) -> Target:
    levels = host_levels()
    target = generic_target(cap if cap in levels else levels[-1], llvm.get_process_triple())
    l3_bytes = min(system.cache_bytes(3) or target.l3_bytes, target.l3_bytes)
    target = replace(target, l2_bytes=system.cache_bytes(2) or target.l2_bytes, l3_bytes=l3_bytes)
    if not target.is_x86:
        # LLVM does not look for the dot product, but NumPy does.
        simd = np.show_config(mode="dicts")["SIMD Extensions"]
        has_dot = "ASIMDDP" in (*simd.get("baseline", ()), *simd.get("found", ()))
        return replace(target, features="+dotprod", byte_operand="int8") if has_dot else target
    if target.level != levels[-1] or target.level == "baseline":
        return target
    cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    target = replace(target, gathers_quickly=not cpu.startswith(("znver", "bdver")))
    byte_operand = "uint8" if features.get(VNNI[target.level]) else target.byte_operand
    return replace(target, cpu=cpu, features=features.flatten(), byte_operand=byte_operand)
