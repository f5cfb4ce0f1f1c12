"""Where the tensors of a fused graph are kept."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from fuseline.ir.graph import Block, Value


@dataclass(frozen=True)
class Buffer:
    """An "arena" slot is sized when a call starts. A "heap" slot grows when it is written, so data may size it."""

    place: Literal["input", "constant", "output", "arena", "heap"]
    number: int


@dataclass
class MemoryPlan:
    buffers: dict[Value, Buffer] = field(default_factory=dict)
    # Where each result of a block must be when the block ends. It is copied there unless it was computed there.
    destinations: dict[Block, list[Buffer | None]] = field(default_factory=dict)
    constants: list[Value] = field(default_factory=list)
    arena: list[list[Value]] = field(default_factory=list)  # The tensors that each slot holds in turn.
    heap_slots: int = 0
