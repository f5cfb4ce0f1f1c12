"""`Model.stream`."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline import log
from fuseline.errors import InputError, OperandError, RunError, UnsupportedError, reporting_memory
from fuseline.runtime.arguments import as_array, check_against, match_arguments
from fuseline.runtime.compiler import compiling
from fuseline.runtime.model import Model, inputs_of, output_ports, route_of, session_of
from fuseline.runtime.streams.start import Start
from fuseline.runtime.streams.state import Held, find_pairs
from fuseline.runtime.streams.tracing import WrongSizes, stream_tracer
from fuseline.runtime.tensors import is_torch_tensor, row_major, to_arrays, to_tensors

if TYPE_CHECKING:
    from fuseline.prims.define import Array
    from fuseline.runtime.function import Function

_CACHE_FLAG = "use_cache_branch"  # The input by which a merged decoder learns that it has a past.


class Stream:
    """A model that keeps its state from call to call. A call takes and gives only what is not state.

    `state` maps an input's name to an output's. By default `past_key_values.X` pairs with `present.X`, `past_X` with
    `present_X`, and `X` with `X.next`. State starts as zeros, with length 0 on an axis that grows, unless a call passes
    it by name. A call that fails, or that would grow a state past `max_length`, leaves the state as it was.
    """

    def __init__(self, model: Model, state: Mapping[str, str] | None = None, max_length: int | None = None) -> None:
        if max_length is not None and not (_is_length(max_length) and max_length):
            raise InputError(f"max_length must be a positive integer or None, not {max_length!r}")
        inputs, outputs = inputs_of(model), output_ports(model)
        self._model, self._max_length, self._lock = model, max_length, threading.Lock()
        self._pairs = pairs = find_pairs(inputs, outputs, state)
        self._outputs = outputs
        self._state_ports = [inputs[pair.input] for pair in pairs]
        self._ports = [port for port in inputs if port not in self._state_ports]
        self._flag_place = next((n for n, port in enumerate(self._ports) if port.name == _CACHE_FLAG), None)
        self._state: list[Held] = []  # Empty until a call has succeeded.
        self._function: Function | None = None  # None for a model that cannot work in place, and is called as usual.
        if all(port.shape is not None and not port.containers for port in inputs):
            tracer = partial(stream_tracer, inputs, pairs, session_of(model).bounds)
            self._function = route_of(model, f"stream {[tuple(pair) for pair in pairs]}", tracer)

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        with self._lock, reporting_memory():
            passed = self._take_state(named_inputs) if named_inputs else {}
            if self._flag_place is not None and len(inputs) <= self._flag_place:
                shape = [1] * len(self._ports[self._flag_place].shape or ())
                named_inputs.setdefault(_CACHE_FLAG, np.full(shape, bool(self._state or passed)))
            arguments = match_arguments(self._ports, inputs, named_inputs)
            if self._state:
                state = [passed.get(n, held) for n, held in enumerate(self._state)] if passed else self._state
                results, self._state = self._step(arguments, state)
            else:
                results, self._state = self._first_step(arguments, passed)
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
        for number, port in enumerate(self._state_ports):
            if port.name in named_inputs:
                check_against(port, array := as_array(named_inputs.pop(port.name), port))
                passed[number] = Held.of(row_major(array).copy())
        return passed

    def _first_step(self, arguments: list[Any], passed: dict[int, Held]) -> tuple[list[Any], list[Held]]:
        missing = {number: port for number, port in enumerate(self._state_ports) if number not in passed}
        if port := next((port for number, port in missing.items() if self._pairs[number].output is None), None):
            raise InputError(f"the model has no output for '{port.name}', so the first call must pass it")
        pairs = zip(self._ports, arguments, strict=True)
        given = [(port, as_array(x, port)) for port, x in pairs if not port.containers]
        given += [(self._state_ports[number], held.array) for number, held in passed.items()]
        signatures = self._function.signatures() if self._function else []
        compiled = [shape for _, _, shape in signatures[0].inputs[-len(self._pairs) :]] if signatures else []
        start, failure = Start(missing, given, dict(enumerate(compiled))), None
        while True:
            state = passed | start.zeros()
            try:
                results, following = self._step(arguments, [state[number] for number in sorted(state)])
                if not start.after_success(following):
                    return results, following
            except (OperandError, RunError) as error:
                remedy = error.sizes if isinstance(error, WrongSizes) else {}
                # Where a guess only mended an earlier one, the later failure is the one to report.
                failure = error if failure is None or isinstance(failure, WrongSizes) else failure
                if not start.after_failure(remedy, {place for place in start.sizes if self._may_grow(*place, False)}):
                    raise failure from None
            except InputError:
                if failure is None:
                    raise
                raise failure from None

    def _step(self, arguments: list[Any], state: list[Held]) -> tuple[list[Any], list[Held]]:
        """The results and the next state. Native code writes only past the end of what `state` holds."""
        results = None
        if self._function:
            try:
                results, state = self._run_in_place(self._function, arguments, state)
            except UnsupportedError as error:
                log.write("partitions", f"the stream cannot work in place: {error}")
        if results is None:
            results = self._run_plainly(arguments, state)
            self._function = None  # Only now: a call that is refused must not slow down those that are not.
        count = len(results) - len(state)
        following = [
            Held(held.buffer, x, held.axis)
            if held.axis is not None and x.ndim > held.buffer.ndim
            else self._next(n, held, x)
            for n, (held, x) in enumerate(zip(state, results[count:], strict=True))
        ]
        return list(results[:count]), following

    def _run_in_place(
        self, function: Function, arguments: list[Any], state: list[Held]
    ) -> tuple[Sequence[Any], list[Held]]:
        buffers, extents, _ = zip(*state, strict=True)
        if (results := function.latest(*arguments, *buffers, *extents)) is not None:
            return results if type(results) is tuple else (results,), state
        arrays = [row_major(as_array(x, port)) for x, port in zip(arguments, self._ports, strict=True)]
        while not (found := function.run(every := [*arrays, *(held.buffer for held in state), *extents])):
            with compiling():
                version = function.prepare(every)
            assert version is not None
            state = list(state)
            for place, needed in version.key.signature.extents(every).items():
                held = state[number := place - len(arrays)]
                for size, before in zip(needed, held.shape, strict=True):
                    self._check_length(number, size if size > before else 0)
                state[number] = held.with_room(needed, self._max_length)
        return found[1] if type(found[1]) is tuple else (found[1],), state

    def _run_plainly(self, arguments: list[Any], state: list[Held]) -> list[Any]:
        """Gives what the native call would. A module may write to its inputs, so it gets copies of the state."""
        inputs = list(arguments)
        for pair, held in zip(self._pairs, state, strict=True):
            inputs.insert(pair.input, held.array.copy())
        results = to_arrays(self._model(*inputs))
        results = results if isinstance(results, tuple) else (results,)
        if len(results) != len(self._outputs):
            raise UnsupportedError("a stream needs a model that gives one result for each of its outputs")
        consumed = {pair.output for pair in self._pairs}
        following = [
            held.extent if pair.output is None else np.array(results[pair.output])
            for pair, held in zip(self._pairs, state, strict=True)
        ]
        return [x for place, x in enumerate(results) if place not in consumed] + following

    def _next(self, number: int, held: Held, result: Array) -> Held:
        """What a state becomes, given its next value or its next extent."""
        is_extent = result.ndim > held.buffer.ndim and result.shape[-1] == 0
        if not is_extent:
            if result.size == 0 < held.array.size:  # A merged decoder gives this for a cache that it has not changed.
                return held
            if result.shape == held.buffer.shape == held.shape and result.dtype == held.buffer.dtype:
                return Held(result, held.extent, held.axis)
            check_against(self._state_ports[number], result)
        following = Held(held.buffer, result) if is_extent else Held.of(result)
        changed = [
            axis for axis, sizes in enumerate(zip(held.shape, following.shape, strict=False)) if sizes[0] < sizes[1]
        ]
        axis = next((axis for axis in changed if is_extent or self._may_grow(number, axis, True)), held.axis)
        following = following._replace(axis=axis)
        self._check_length(number, following.length)
        return following

    def _may_grow(self, number: int, axis: int, if_unnamed: bool) -> bool:
        """A file gives an axis that grows different names in the input and the output."""
        output = self._pairs[number].output
        shapes = self._state_ports[number].shape, None if output is None else self._outputs[output].shape
        before, after = (shape[axis] if shape and axis < len(shape) else None for shape in shapes)
        return if_unnamed if before is None or after is None else before != after

    def _check_length(self, number: int, length: int) -> None:
        if self._max_length is not None and length > self._max_length:
            raise InputError(
                f"this call would make '{self._state_ports[number].name}' {length} long, but the stream's max_length "
                f"is {self._max_length}. The stream is as it was: truncate it, or reset it"
            )


def _is_length(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
