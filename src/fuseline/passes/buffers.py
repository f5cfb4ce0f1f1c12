"""Where the tensors of a fused graph are kept."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from fuseline.ir import dims
from fuseline.ir.graph import Block, Value
from fuseline.structs import frozen


@frozen
class Buffer:
    """An "arena" slot is sized when a call starts. A "heap" slot grows when it is written, so data may size it."""

    place: Literal["input", "constant", "output", "arena", "heap"]
    number: int


def planned_bytes(value: Value) -> int:
    """Its size with each bounded symbol at its bound, and the others as in the call being compiled."""
    count = dims.product(value.shape)
    bounded = (symbol for symbol in dims.symbols_of(count) if symbol.hint is not None)
    bounds = {symbol: int(symbol.interval[1]) for symbol in bounded if symbol.interval[1] < dims.LARGEST_SIZE}
    return max(dims.traced_value(count), dims.traced_value(dims.substitute(count, bounds))) * value.dtype.itemsize


@dataclass
class MemoryPlan:
    buffers: dict[Value, Buffer] = field(default_factory=dict)
    # Where each result of a block must be when the block ends. It is copied there unless it was computed there.
    destinations: dict[Block, list[Buffer | None]] = field(default_factory=dict)
    constants: list[Value] = field(default_factory=list)
    arena: list[list[Value]] = field(default_factory=list)  # The tensors that each slot holds in turn.
    heap_slots: int = 0
    has_tasks: bool = False  # Some loops run side by side.
    # Copies to make, in order, after those: a tensor, where it is, and where it must be.
    write_backs: list[tuple[Value, Buffer, Buffer]] = field(default_factory=list)

    @property
    def arena_bytes(self) -> int:
        return sum(max(map(planned_bytes, tenants)) for tenants in self.arena)
