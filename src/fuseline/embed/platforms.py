"""The CPUs that a library holds code for."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fuseline.errors import UnsupportedError
from fuseline.target import LEVELS, PLATFORMS, TARGETS, VNNI, Target, generic_target, host_target


@dataclass(frozen=True)
class Platform:
    """`levels` are best first. Every level makes the choices of `tuned` that would change a weight's values."""

    levels: tuple[Target, ...]
    tuned: Target

    @classmethod
    def named(cls, name: str | None) -> Platform:
        """One level of this machine's platform, or every level of a platform. None is this machine's platform."""
        host = host_target()
        own = f"{host.triple.partition('-')[0]}-linux" if "linux" in host.triple else host.triple
        if name in ("avx2", "avx512") and not host.is_x86:
            own = "x86_64-linux"
        platform = own if name is None or name in LEVELS else name
        if platform not in PLATFORMS:
            raise UnsupportedError(f"cannot make a C library for {platform}. Give --target one of {', '.join(TARGETS)}")
        names = [name] if name in LEVELS else LEVELS[::-1] if platform == "x86_64-linux" else LEVELS[:1]
        levels = [generic_target(str(level), PLATFORMS[platform]) for level in names]
        if levels[0].is_x86 != host.is_x86:
            return cls(tuple(levels), levels[0])
        # This machine's caches are a better guess at the server's than the least that any CPU has.
        levels = [replace(level, l2_bytes=host.l2_bytes, l3_bytes=host.l3_bytes) for level in levels]
        return cls(tuple(levels), next((level for level in levels if level.level == host.level), levels[0]))

    @property
    def any_cpu(self) -> Target:
        """For the code that runs before a level has been picked."""
        least = generic_target(LEVELS[0], self.tuned.triple)
        return replace(least, cpu="x86-64") if least.is_x86 else least


def with_byte_products(level: Target) -> Target | None:
    """The level with its optional instruction that multiplies bytes, if it has one."""
    if not level.is_x86:
        return replace(level, features="+dotprod", byte_operand="int8")
    return replace(level, features=f"+{VNNI[level.level]}", byte_operand="uint8") if level.level in VNNI else None


def describe(target: Target) -> str:
    return target.level + target.features
