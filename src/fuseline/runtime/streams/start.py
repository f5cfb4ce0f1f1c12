"""The sizes that a state starts with.

A file declares only the fixed ones. The others are guessed from their names, and corrected by how the first call goes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from fuseline.errors import InputError
from fuseline.formats.source import Port
from fuseline.runtime.streams.state import Held

if TYPE_CHECKING:
    from fuseline.ir.dims import Shape
    from fuseline.prims.define import Array

Sizes: TypeAlias = dict[tuple[int, int], int]  # By a state's number and an axis.


class Start:
    """`ports` are those of the states that the first call does not pass, by their numbers."""

    def __init__(
        self, ports: Mapping[int, Port], given: Sequence[tuple[Port, Array]], compiled: Mapping[int, Shape]
    ) -> None:
        """`compiled` has the shapes that a version of an earlier stream takes."""
        self._ports, self._given = ports, [array for _, array in given]
        named = {name: size for port, x in given for name, size in zip(port.shape or (), x.shape, strict=False)}
        self.sizes: Sizes = {}
        for number, port in ports.items():
            if port.shape is None or port.dtype is None:
                raise InputError(f"the model does not declare the type of '{port.name}'. Pass it in the first call")
            for axis, name in enumerate(port.shape):
                if not isinstance(name, int):
                    known = compiled[number][axis] if number in compiled else 0
                    guess = named[name] if name and name in named else known
                    self.sizes[number, axis] = guess if isinstance(guess, int) else 0
        self._tried = [self.sizes]

    def zeros(self) -> dict[int, Held]:
        state = {}
        for number, port in self._ports.items():
            shape = [self.sizes.get((number, axis), size) for axis, size in enumerate(port.shape or ())]
            state[number] = Held.of(np.zeros(shape, port.dtype))  # type: ignore[arg-type]
        return state

    def after_failure(self, remedy: Sizes, lengths: set[tuple[int, int]]) -> bool:
        """Tells whether there is another guess. Without a `remedy`, an empty axis may be the batch, or a length."""
        if sizes := {place: size for place, size in remedy.items() if place in self.sizes}:
            return self._try(sizes)
        return self._try(
            {place: self._batch for place, size in self.sizes.items() if not size and place not in lengths}
        )

    def after_success(self, state: Sequence[Held]) -> bool:
        """Tells whether the call must be made again: an axis that grows did not start empty, or another one did."""
        has_content, wrong = all(array.size for array in self._given), {}
        for (number, axis), size in self.sizes.items():
            if size and state[number].shape[axis] > size:
                wrong[number, axis] = 0
            elif has_content and not size and not state[number].shape[axis]:
                wrong[number, axis] = self._batch
        if wrong and not self._try(wrong):
            raise self.unsettled()
        return bool(wrong)

    def unsettled(self) -> InputError:
        name = self._ports[next(iter(self.sizes))[0]].name
        return InputError(f"cannot tell what shape the state starts with. Pass it, '{name}' and all, in the first call")

    @property
    def _batch(self) -> int:
        return next((array.shape[0] for array in self._given if array.ndim), 1)

    def _try(self, changes: Sizes) -> bool:
        self.sizes = self.sizes | changes
        is_new = self.sizes not in self._tried and len(self._tried) < 8
        self._tried.append(self.sizes)
        return is_new
