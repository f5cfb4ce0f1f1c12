"""The sizes that a state starts with.

A file declares only the fixed ones. The others are guessed from their names, and corrected by how the first call goes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fuseline.errors import InputError, OperandError, RunError
from fuseline.formats.source import Port
from fuseline.runtime.arguments import as_array
from fuseline.runtime.streams.state import Held, Pair
from fuseline.runtime.streams.tracing import WrongSizes

if TYPE_CHECKING:
    from fuseline.ir.dims import Shape
    from fuseline.prims.define import Array
    from fuseline.runtime.streams.step import Step, Stepper

Sizes: TypeAlias = dict[tuple[int, int], int]  # By a state's number and an axis.
_MOST_GUESSES = 8


def first_step(stepper: Stepper, arguments: list[Any], passed: dict[int, Held]) -> Step:
    """Each state that is not `passed` starts as zeros."""
    missing = {number: pair for number, pair in enumerate(stepper.pairs) if number not in passed}
    given = [(port, as_array(x, port)) for port, x in zip(stepper.ports, arguments, strict=True) if not port.containers]
    given += [(stepper.pairs[number].port, held.array) for number, held in passed.items()]
    start, failure = _Start(missing, given, stepper.compiled_shapes()), None
    while True:
        state = passed | start.zeros()
        try:
            results, following = stepper.step(arguments, [state[number] for number in sorted(state)])
            if not start.after_success(results, following):
                return results, following
        except (OperandError, RunError) as error:
            # Where a guess only mended an earlier one, the later failure is the one to report.
            failure = error if failure is None or isinstance(failure, WrongSizes) else failure
            if not start.after_failure(error.sizes if isinstance(error, WrongSizes) else {}):
                raise failure from None
        except InputError:
            if failure is None:
                raise
            raise failure from None


class _Start:
    """`pairs` are the states that the first call does not pass, by their numbers."""

    def __init__(
        self, pairs: Mapping[int, Pair], given: Sequence[tuple[Port, Array]], compiled: Sequence[Shape]
    ) -> None:
        self._pairs, self._given = pairs, [array for _, array in given]
        named = {name: size for port, x in given for name, size in zip(port.shape or (), x.shape, strict=False)}
        self.sizes: Sizes = {}
        for number, (_, output, port, _) in pairs.items():
            if output is None:
                raise InputError(f"the model has no output for '{port.name}', so the first call must pass it")
            if port.shape is None or port.dtype is None:
                raise InputError(f"the model does not declare the type of '{port.name}'. Pass it in the first call")
            for axis, name in enumerate(port.shape):
                if not isinstance(name, int):
                    known = compiled[number][axis] if compiled else 0
                    guess = named[name] if name and name in named else known
                    self.sizes[number, axis] = guess if isinstance(guess, int) else 0
        self._tried = [self.sizes]

    def zeros(self) -> dict[int, Held]:
        state = {}
        for number, pair in self._pairs.items():
            shape = [self.sizes.get((number, axis), size) for axis, size in enumerate(pair.port.shape or ())]
            state[number] = Held.of(np.zeros(shape, pair.port.dtype))  # type: ignore[arg-type]
        return state

    def after_failure(self, remedy: Sizes) -> bool:
        """Tells whether there is another guess. Without a `remedy`, an empty axis may be the batch, or a length."""
        if sizes := {place: size for place, size in remedy.items() if place in self.sizes}:
            return self._try(sizes)
        empty = (place for place, size in self.sizes.items() if not size)
        return self._try({(n, axis): self._batch for n, axis in empty if not self._pairs[n].grows_by_name(axis)})

    def after_success(self, results: Sequence[Any], state: Sequence[Held]) -> bool:
        """Tells whether the call must be made again: an axis that varies did not start empty, or the batch did.

        A batch of 0 does not fail against a batch of 1: it broadcasts, and leaves the state and the results empty.
        """
        has_content, wrong = all(array.size for array in self._given), {}
        lacks_results = not results or any(getattr(result, "size", 1) == 0 for result in results)
        for (number, axis), size in self.sizes.items():
            following, is_declared_fixed = state[number].shape[axis], self._pairs[number].grows_by_name(axis) is False
            if size and following != size:
                wrong[number, axis] = 0
            elif has_content and not size and not following and (lacks_results or is_declared_fixed):
                wrong[number, axis] = self._batch
        if wrong and not self._try(wrong):
            name = self._pairs[next(iter(wrong))[0]].port.name
            raise InputError(f"cannot tell what shape '{name}' starts with. Pass the state in the first call")
        return bool(wrong)

    @property
    def _batch(self) -> int:
        return next((array.shape[0] for array in self._given if array.ndim), 1)

    def _try(self, changes: Sizes) -> bool:
        self.sizes = self.sizes | changes
        is_new = self.sizes not in self._tried and len(self._tried) < _MOST_GUESSES
        self._tried.append(self.sizes)
        return is_new
