"""One step of a stream: from arguments and a state to results and the next state."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fuseline import log
from fuseline.errors import InputError, UnsupportedError
from fuseline.runtime.arguments import as_array, check_against
from fuseline.runtime.model import Model, inputs_of, output_ports, route_of, session_of
from fuseline.runtime.streams.state import Backup, Held, Pair, find_pairs
from fuseline.runtime.streams.tracing import growing_axes, patched_states, stream_tracer
from fuseline.runtime.tensors import row_major, to_arrays

if TYPE_CHECKING:
    from fuseline.ir.dims import Shape
    from fuseline.prims.define import Array
    from fuseline.runtime.function import Function, Version

CACHE_FLAG = "use_cache_branch"  # The input by which a merged decoder learns that it has a past.

Step = tuple[list[Any], list[Held]]  # The results that are not state, and the next state.
_Ran = tuple[tuple[Any, ...], list[Held]]  # What native code gave, and the state that it was given.


class _Entry(NamedTuple):
    """A version, and the numbers of the states that it patches in place."""

    version: Version
    patched: frozenset[int]

    def run(self, arguments: list[Any], state: list[Held]) -> _Ran | None:
        """None, with nothing written, if the version does not take the call."""
        if self.patched:
            state = [held.backed_up() if number in self.patched else held for number, held in enumerate(state)]
        buffers, extents, _, backups = zip(*state, strict=True)
        for number, backup in enumerate(backups) if any(backups) else ():
            if backup:
                backup.settle(buffers[number])
                backup.is_needed = number in self.patched
        if (results := self.version.entry(*arguments, *buffers, *extents)) is not None:
            return results if type(results) is tuple else (results,), state
        for backup in filter(None, backups):
            backup.is_needed = False
        return None


class Stepper:
    """It holds no state itself, so a stream and its copies share one.

    `ports` are the inputs that are not state, and `flag_place` is where a merged decoder's flag stands among them.
    """

    def __init__(self, model: Model, names: Mapping[str, str] | None, max_length: int | None) -> None:
        inputs, outputs = inputs_of(model), output_ports(model)
        self._model, self._max_length, self._output_count = model, max_length, len(outputs)
        self.pairs = pairs = find_pairs(inputs, outputs, names)
        state_places = {pair.input for pair in pairs}
        self.ports = [port for place, port in enumerate(inputs) if place not in state_places]
        self.flag_place = next((place for place, port in enumerate(self.ports) if port.name == CACHE_FLAG), None)
        self._entry: _Entry | None = None  # The one used last.
        self._function: Function | None = None  # None for a model that cannot work in place, and is called as usual.
        if all(port.shape is not None and not port.containers for port in inputs):
            tracer = partial(stream_tracer, inputs, pairs, session_of(model).bounds)
            self._function = route_of(model, f"stream {[(pair.input, pair.output) for pair in pairs]}", tracer)

    def step(self, arguments: list[Any], state: list[Held]) -> Step:
        """`state` is still good afterwards: native code writes only past its end, or where it has a backup."""
        if function := self._function:
            try:
                return self._step_in_place(function, arguments, state)
            except UnsupportedError as error:
                log.write("partitions", f"the stream cannot work in place: {error}")
        step = self._step_plainly(arguments, state)
        self._function = None  # Only now: a call that is refused must not slow down those that are not.
        return step

    def compiled_shapes(self) -> list[Shape]:
        """Of each state, as a version of an earlier stream takes it. Empty if there is no such version."""
        signatures = self._function.signatures() if self._function else []
        return [shape[:-1] for _, _, shape in signatures[0].inputs[-len(self.pairs) :]] if signatures else []

    def with_known_axes(self, state: list[Held], earlier: list[Held]) -> list[Held]:
        """A call need not lengthen a state that it passes. The compiled code or the `earlier` state has its axis."""
        axes = {number: held.axis for number, held in enumerate(earlier)}
        for signature in self._function.signatures() if self._function else ():
            axes |= growing_axes(signature, len(state))
        state = [held._replace(axis=axes.get(n)) if held.axis is None else held for n, held in enumerate(state)]
        for pair, held in zip(self.pairs, state, strict=True):
            self._check_length(pair, held.length)
        return state

    def _step_in_place(self, function: Function, arguments: list[Any], state: list[Held]) -> Step:
        entry = self._entry
        if entry is None or (ran := entry.run(arguments, state)) is None:
            entry, ran = self._find_and_run(function, arguments, state)
            self._entry = entry
        results, state = ran
        count, following = len(results) - len(state), []
        for number, (pair, held, result) in enumerate(zip(self.pairs, state, results[count:], strict=True)):
            if number in entry.patched:
                assert held.backup is not None
                following.append(Held(held.buffer, held.extent, held.axis, Backup(held.backup.array, result)))
            elif result.ndim == held.buffer.ndim:
                following.append(self._replaced(pair, held, result))
            elif held.axis is None:
                following.append(self._extended(pair, held, result))
            else:  # No buffer has room past `max_length`, so there is nothing to check.
                following.append(Held(held.buffer, result, held.axis))
        return list(results[:count]), following

    def _find_and_run(self, function: Function, arguments: list[Any], state: list[Held]) -> tuple[_Entry, _Ran]:
        """Converts the arguments, compiles, and moves states to larger buffers, as far as each is needed."""
        arrays = [row_major(as_array(x, port)) for x, port in zip(arguments, self.ports, strict=True)]
        if (entry := self._entry) and (ran := entry.run(arrays, state)):
            return entry, ran
        state = list(state)
        while True:
            for version in function.versions:
                entry = _Entry(version, patched_states(version.key.signature, len(state)))
                if ran := entry.run(arrays, state):
                    return entry, ran
            every = [*arrays, *(held.buffer for held in state), *(held.extent for held in state)]
            fitting = function.prepare(every)
            assert fitting is not None
            for place, needed in fitting.key.signature.extents(every).items():
                number = place - len(arrays)
                state[number] = self._with_room(self.pairs[number], state[number], needed)

    def _with_room(self, pair: Pair, held: Held, needed: tuple[int, ...]) -> Held:
        if all(size <= room for size, room in zip(needed, held.buffer.shape, strict=True)):
            return held
        _check_next(pair, np.broadcast_to(np.zeros((), held.buffer.dtype), needed))
        for axis in held.axes_shorter_than(needed):
            self._check_length(pair, needed[axis])
        return held.with_room(needed, self._max_length)

    def _step_plainly(self, arguments: list[Any], state: list[Held]) -> Step:
        """A module may write to its inputs, so it gets copies of the state."""
        inputs = list(arguments)
        for pair, held in zip(self.pairs, state, strict=True):
            inputs.insert(pair.input, held.array.copy())
        results = to_arrays(self._model(*inputs))
        results = results if isinstance(results, tuple) else (results,)
        if len(results) != self._output_count:
            raise UnsupportedError("a stream needs a model that gives one result for each of its outputs")
        following = [
            held if pair.output is None else self._replaced(pair, held, np.array(results[pair.output]))
            for pair, held in zip(self.pairs, state, strict=True)
        ]
        consumed = {pair.output for pair in self.pairs}
        return [x for place, x in enumerate(results) if place not in consumed], following

    def _extended(self, pair: Pair, held: Held, extent: Array) -> Held:
        """A state that has stayed in its buffer, and is not yet known to grow."""
        if extent.shape == held.extent.shape:
            return Held(held.buffer, extent) if held.backup else held
        following = Held(held.buffer, extent, held.axes_shorter_than(extent.shape)[0])
        self._check_length(pair, following.length)
        return following

    def _replaced(self, pair: Pair, held: Held, value: Array) -> Held:
        """A state whose whole next value has been computed."""
        if value.size == 0 and self.flag_place is not None and all(held.shape):
            return held  # A merged decoder gives an empty result for a cache that it has not changed.
        if value.shape == held.shape and value.dtype == held.buffer.dtype:
            return Held(value, held.extent, held.axis)
        _check_next(pair, value)
        longer = held.axes_shorter_than(value.shape)
        following = Held.of(value, next((axis for axis in longer if pair.grows_by_name(axis) is not False), held.axis))
        self._check_length(pair, following.length)
        return following

    def _check_length(self, pair: Pair, length: int) -> None:
        if self._max_length is not None and length > self._max_length:
            raise InputError(
                f"this call would make '{pair.port.name}' {length} long, but the stream's max_length "
                f"is {self._max_length}. The stream is as it was: truncate it, or reset it"
            )


def _check_next(pair: Pair, value: Array) -> None:
    try:
        check_against(pair.port, value)
    except InputError:
        declared = ", ".join("?" if size is None else str(size) for size in pair.port.shape or ())
        raise InputError(
            f"the next value of '{pair.port.name}' is {value.dtype}{value.shape}, but the model takes "
            f"{pair.port.dtype}({declared}) there. Is it paired with the right output?"
        ) from None
