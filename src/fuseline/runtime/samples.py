"""Inputs that are made up from what a model declares."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fuseline.errors import InputError
from fuseline.ir.types import BOOL, FLOAT32, INTEGERS
from fuseline.runtime.session import BOUNDED_AXES
from fuseline.structs import frozen

if TYPE_CHECKING:
    from fuseline.formats import Port
    from fuseline.prims.define import Array

_COLOURS = 3
_RECURRENT_STATE = re.compile(r"state|hidden|[hc]_?[0x]?")  # Such an input is (layers, batch, width).


@frozen
class Sizes:
    """What to make of a dynamic axis, by the role that its name and place suggest. `past` is a decoder's cache."""

    batch: int = 1
    length: int = 128
    side: int = 224
    past: int | None = None

    def of(self, name: str, axis: int, shape: Sequence[int | str | None]) -> int:
        name = name.lower()
        is_length = re.search("seq|len|time", name)
        if "batch" in name or (axis == 0 and not is_length):
            return self.batch
        if self.past is not None and ("past" in name or "total" in name):
            return self.past + self.length * ("+" in name or "total" in name)
        if len(shape) != 4 or is_length:
            return self.length
        return _COLOURS if axis == 1 and shape[3] not in (1, 3, 4) else self.side

    def shapes(self, ports: Sequence[Port], bounds: Mapping[str, int]) -> list[tuple[int, ...]]:
        """A size that has a name is the same wherever it stands."""
        named: dict[str, int] = {}

        def choose(port: Port, axis: int) -> int:
            shape = port.shape or ()
            if isinstance(name := shape[axis], int):
                return name
            is_batch = axis == 1 and len(shape) == 3 and _RECURRENT_STATE.fullmatch(port.name)
            size = self.batch if is_batch else self.of(name or "", axis, shape)
            limit = next((bounds[key] for key in (name or "", *BOUNDED_AXES[axis : axis + 1]) if key in bounds), size)
            return named.setdefault(name, min(size, limit)) if name else min(size, limit)

        return [tuple(choose(port, axis) for axis, _ in enumerate(port.shape or ())) for port in ports]


def sample(port: Port, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Values that nearly any model accepts: masks that hide nothing, indices of 0 or 1, and positive numbers."""
    dtype, name = FLOAT32 if port.dtype is None else port.dtype, port.name.lower()
    try:
        if dtype.kind in "OSU":
            return np.full(shape, "text", object)
        if dtype == BOOL or "mask" in name or (dtype in INTEGERS and (not shape or "len" in name)):
            return np.ones(shape, dtype)
        if dtype in INTEGERS:
            limit = 1 if "offset" in name else 128 if dtype.itemsize == 1 else 2
            return random.integers(0, limit, shape).astype(dtype)
        return np.asarray(random.random(shape, np.float32)).astype(dtype)
    except (MemoryError, ValueError):
        raise InputError(f"there is not enough memory for input '{port.name}' of shape {shape}") from None
