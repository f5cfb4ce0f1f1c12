"""`Model.stream`."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from fuseline.errors import InputError, OperandError, reporting_memory
from fuseline.runtime.arguments import as_array, check_against, match_arguments
from fuseline.runtime.model import Model
from fuseline.runtime.streams.start import first_step
from fuseline.runtime.streams.state import Held
from fuseline.runtime.streams.step import CACHE_FLAG, Stepper
from fuseline.runtime.tensors import is_torch_tensor, row_major, to_tensors

_UNCHANGED = "The stream is as it was. To start on other sizes, such as another batch, reset it"


class Stream:
    """A model that keeps its state from call to call. A call takes and gives only what is not state.

    `state` maps an input's name to an output's. By default `past_key_values.X` pairs with `present.X`, `past_X` with
    `present_X`, and `X` with `X.next`. State starts as zeros, with length 0 on an axis that grows, unless a call passes
    it by name. A call that fails, or that would grow a state past `max_length`, leaves the state as it was.
    """

    def __init__(self, model: Model, state: Mapping[str, str] | None = None, max_length: int | None = None) -> None:
        if max_length is not None and not (_is_length(max_length) and max_length):
            raise InputError(f"max_length must be a positive integer or None, not {max_length!r}")
        self._stepper, self._lock = Stepper(model, state, max_length), threading.Lock()
        self._state: list[Held] = []  # Empty until a call has succeeded.

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        stepper = self._stepper
        with self._lock, reporting_memory():
            passed = self._take_state(named_inputs) if named_inputs else {}
            if stepper.flag_place is not None and len(inputs) <= stepper.flag_place:
                shape = [1] * len(stepper.ports[stepper.flag_place].shape or ())
                named_inputs.setdefault(CACHE_FLAG, np.full(shape, bool(self._state or passed)))
            arguments = match_arguments(stepper.ports, inputs, named_inputs)
            if self._state:
                state = [passed.get(n, held) for n, held in enumerate(self._state)] if passed else self._state
                try:
                    results, state = stepper.step(arguments, state)
                except OperandError as error:
                    raise OperandError(f"{error}. {_UNCHANGED}") from None
            else:
                results, state = first_step(stepper, arguments, passed)
            self._state = stepper.with_known_axes(state, self._state) if passed else state
        results = to_tensors(results) if any(map(is_torch_tensor, arguments)) else results
        return results[0] if len(results) == 1 else tuple(results) or None

    @property
    def length(self) -> int:
        """Of the state that grows."""
        return max((held.length for held in self._state), default=0)

    def reset(self) -> None:
        """Start again."""
        with self._lock:
            self._state = []

    def copy(self) -> Stream:
        """A stream that goes on from this one's present state, independently."""
        with self._lock, reporting_memory():
            branch = object.__new__(Stream)
            vars(branch).update(vars(self), _lock=threading.Lock())
            branch._state = [held.moved(held.buffer.shape) for held in self._state]
            return branch

    def __copy__(self) -> Stream:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Stream:
        return self.copy()

    def truncate(self, length: int) -> None:
        """Keep only the first `length` positions of each state that grows."""
        with self._lock:
            if self._state and all(held.axis is None for held in self._state):
                raise InputError(
                    "this stream has no state that grows, so it cannot be truncated. Use copy() to go back"
                )
            if not _is_length(length) or length > self.length:
                raise InputError(f"a stream of length {self.length} cannot be truncated to {length!r}")
            self._state = [held.cut_to(min(length, held.length)) for held in self._state]

    def _take_state(self, named_inputs: dict[str, Any]) -> dict[int, Held]:
        """Removes the states that a call passes, and gives copies of them."""
        passed = {}
        for number, pair in enumerate(self._stepper.pairs):
            if pair.port.name in named_inputs:
                array = as_array(named_inputs.pop(pair.port.name), pair.port)
                check_against(pair.port, array)
                passed[number] = Held.of(row_major(array).copy())
        return passed


def _is_length(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
