"""Which of a model's inputs are a stream's state, and how each is held."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fuseline.errors import InputError
from fuseline.formats.source import Port

if TYPE_CHECKING:
    from fuseline.prims.define import Array

_PAST, _PRESENT, _NEXT = "past_key_values.", "present.", ".next"
_CROSS_ATTENTION = (".encoder.", "_cross_")  # In the names that optimum and onnxruntime-genai give such a cache.
_LEAST_ROOM = 256


class Pair(NamedTuple):
    """An input that is state, and the output that replaces it. One without an output is written once, by the caller."""

    input: int
    output: int | None
    port: Port
    next_port: Port | None

    def grows_by_name(self, axis: int) -> bool | None:
        """A file gives an axis that grows different names in the input and the output. None if it lacks either.

        A cross-attention cache goes from empty to the encoder's length in the first call, which is not growth.
        """
        if any(mark in self.port.name for mark in _CROSS_ATTENTION):
            return False
        shapes = self.port.shape, self.next_port and self.next_port.shape
        before, after = (shape[axis] if shape and axis < len(shape) else None for shape in shapes)
        return None if before is None or after is None else before != after


def find_pairs(inputs: Sequence[Port], outputs: Sequence[Port], names: Mapping[str, str] | None) -> list[Pair]:
    takes, gives = ({port.name: place for place, port in enumerate(ports)} for ports in (inputs, outputs))
    if names is None:
        partners = {name: _PRESENT + name.removeprefix(_PAST) for name in takes if name.startswith(_PAST)}
        for name in takes:
            if name.startswith("past_") and (present := "present_" + name.removeprefix("past_")) in gives:
                partners[name] = present
            elif name + _NEXT in gives:
                partners[name] = name + _NEXT
        if gives.keys().isdisjoint(partners.values()):
            raise InputError(
                "no output has the name of an input's next value, as 'present.X' has for 'past_key_values.X' and "
                f"'X.next' for 'X'. Pair them with state={{input: output}}. {_names(takes, gives)}"
            )
        names = partners
    elif not isinstance(names, Mapping) or not names:
        raise InputError(f"state must map the names of inputs to those of outputs, but is {names!r}")
    elif unknown := [name for name in names if name not in takes] + [x for x in names.values() if x not in gives]:
        raise InputError(f"state names {unknown[0]!r}, which the model does not have there. {_names(takes, gives)}")
    pairs = []
    for name in sorted(names, key=takes.__getitem__):
        port, output = inputs[takes[name]], gives.get(names[name])
        if port.containers:
            raise InputError(f"input '{name}' is not a tensor, so it cannot be state")
        pairs.append(Pair(takes[name], output, port, None if output is None else outputs[output]))
    return pairs


def _names(takes: Mapping[str, int], gives: Mapping[str, int]) -> str:
    return f"The model takes {', '.join(map(repr, takes))} and gives {', '.join(map(repr, gives))}"


class Backup:
    """A second copy of a state that native code patches in place, from which a failed call is undone.

    The copy lags by the `positions` that the last call wrote. `is_needed` is set once a call starts from this state,
    since the buffer then holds another. A call that succeeds goes on with a new `Backup` of the same array.
    """

    def __init__(self, array: Array, positions: Array | None = None) -> None:
        self.array, self._positions, self.is_needed = array, positions, False

    def settle(self, buffer: Array) -> None:
        """Leaves this state in both the buffer and the copy."""
        if self.is_needed:
            np.copyto(buffer, self.array)
        elif self._positions is not None:
            written = tuple(self._positions)
            self.array[written] = buffer[written]
        self._positions, self.is_needed = None, False


class Held(NamedTuple):
    """A state, in a corner of a `buffer` that may have room to spare. Its length changes along `axis`, if any.

    `extent` is an empty array that has the state's shape and then a 0, which is how native code takes and gives that.
    """

    buffer: Array
    extent: Array
    axis: int | None = None
    backup: Backup | None = None

    @classmethod
    def of(cls, array: Array, axis: int | None = None) -> Held:
        return cls(array, np.empty((*array.shape, 0), array.dtype), axis)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.extent.shape[:-1]

    @property
    def length(self) -> int:
        return 0 if self.axis is None else self.extent.shape[self.axis]

    @property
    def array(self) -> Array:
        if self.backup:
            self.backup.settle(self.buffer)
        corner: Any = (*map(slice, self.shape), ...)
        return np.asarray(self.buffer[corner])

    def axes_shorter_than(self, shape: Sequence[int]) -> list[int]:
        return [axis for axis, (size, other) in enumerate(zip(self.shape, shape, strict=False)) if size < other]

    def backed_up(self) -> Held:
        """The first backup is the present buffer itself, so that this `Held`, which knows of none, stays as it is."""
        return self if self.backup else self._replace(buffer=self.buffer.copy(), backup=Backup(self.buffer))

    def cut_to(self, length: int) -> Held:
        shape = [length if axis == self.axis else size for axis, size in enumerate(self.extent.shape)]
        return self._replace(extent=np.empty(shape, self.extent.dtype))

    def with_room(self, needed: tuple[int, ...], most: int | None) -> Held:
        """Room doubles, so that moving to a larger buffer costs a constant for each position."""
        room = [
            size if wanted <= size else min(max(2 * wanted, _LEAST_ROOM), most or 2**62)
            for size, wanted in zip(self.buffer.shape, needed, strict=True)
        ]
        return self.moved(tuple(room))

    def moved(self, room: tuple[int, ...]) -> Held:
        moved = self._replace(buffer=np.zeros(room, self.buffer.dtype), backup=None)
        moved.array[...] = self.array
        return moved
