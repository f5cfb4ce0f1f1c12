"""A model from `fuseline.compile` once it has been saved: its captures, without the function that they came from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np

from fuseline.errors import InputError, RunError
from fuseline.formats.program import ModuleSource
from fuseline.formats.source import Port, Source
from fuseline.ir.graph import Graph
from fuseline.ir.objects import Item, map_leaves
from fuseline.ir.types import TensorType
from fuseline.prims.define import Array
from fuseline.runtime.runner import Runner
from fuseline.runtime.runners.methods import LoadedModule, Method
from fuseline.runtime.session import Session
from fuseline.runtime.tensors import from_torch, is_torch_tensor, surrounding_autocast, to_tensors

CAPTURES, PARAMETERS = "fuseline.captures", "fuseline.parameters"  # Constants of the module's class.
_REMEMBERED_CALLS = 4096


class Capture(NamedTuple):
    """`arguments` has each argument by name or position, with a type in place of each tensor.

    `method` takes those tensors in order, and `guard` the sizes and the strides of each. Each leaf of `result` is the
    place of one of the method's results. `autocast` names the dtype of the autocast that it was captured in.
    """

    arguments: dict[str | int, Item]
    guard: str
    method: str
    result: Item
    autocast: str | None = None


class SavedCaptureRunner(Runner):
    def __init__(self, source: ModuleSource, session: Session) -> None:
        super().__init__(session, source.inputs, source.outputs)
        self._module, constants = LoadedModule(source, session), source.root.script_class.constants
        self._captures = [Capture(*capture) for capture in constants[CAPTURES]]
        self._parameters: tuple[str, ...] = constants[PARAMETERS]
        self._admitted: dict[Hashable, bool] = {}

    def call(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any:
        capture, arrays, has_torch = self._choose(inputs, named_inputs)
        results = self._method(capture)(*arrays)
        flat = results if isinstance(results, tuple) else (results,)
        return map_leaves(capture.result, (to_tensors(flat) if has_torch else flat).__getitem__)

    def prepare_unprompted(self, ports: Sequence[Port]) -> None:
        for capture in self._captures:
            types: list[Any] = []
            map_leaves(capture.arguments, types.append)
            prepare_capture(self._method(capture), types, self.session)

    def profiled(
        self, inputs: tuple[Any, ...], named_inputs: dict[str, Any], rewritten: bool
    ) -> tuple[Graph, list[Any]]:
        capture, arrays, _ = self._choose(inputs, named_inputs)
        return self._method(capture).profiled(tuple(arrays), {}, rewritten)

    def _choose(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> tuple[Capture, list[Array], bool]:
        """The capture for a call, its arrays, and whether the caller gave any of PyTorch's tensors."""
        arguments, autocast = by_name(self._parameters, inputs, named_inputs), surrounding_autocast()
        for take, capture in itertools.product((np.asarray, _row_major), self._captures):
            tensors: list[Any] = []
            if capture.autocast != autocast or not matches(capture.arguments, arguments, tensors):
                continue
            converted = {id(x): from_torch(x) for x in tensors if is_torch_tensor(x)}
            arrays = [take(converted.get(id(x), x)) for x in tensors]
            if self._admits(capture, arrays):
                return capture, arrays, bool(converted)
        given = ", ".join(f"{name}={map_leaves(value, _describe)}" for name, value in arguments.items())
        within = f" under {autocast} autocast" if autocast else ""
        raise InputError(
            f"the call ({given}){within} fits none of the saved model's {len(self._captures)} captures. "
            "Make such a call on the model from fuseline.compile, and save it again"
        )

    def _method(self, capture: Capture) -> Method:
        return self._module.method(self._module.source.root, capture.method)

    def _admits(self, capture: Capture, arrays: list[Array]) -> bool:
        key = capture.guard, *[(array.shape, array.strides) for array in arrays]
        if (answer := self._admitted.get(key)) is None:
            if len(self._admitted) >= _REMEMBERED_CALLS:
                self._admitted.clear()
            guard = self._module.source.root.script_class.methods[capture.guard]
            layouts = (
                [part for x in arrays for part in (list(x.shape), steps(x))] for steps in (_strides, _plain_strides)
            )
            answers = (self._module.host.call(guard.graph, [None, *lists])[0][0] for lists in layouts)
            answer = self._admitted[key] = any(answers)
        return answer

    def source(self) -> Source:
        return self._module.with_profiles(self._module.source)


def _row_major(x: Array) -> Array:
    """For a layout that no capture has. The copy is read-only, so that a write to it is an error and is not lost."""
    if x.flags.c_contiguous:
        return x
    copy = x.copy()
    copy.flags.writeable = False
    return copy


def _strides(x: Array) -> list[int]:
    return [step // x.itemsize for step in x.strides]


def _plain_strides(x: Array) -> list[int]:
    """An axis of size 1 may have any stride, as `x[None]` and `x[:1, :3]` do, and the array still be row-major."""
    return [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)] if x.flags.c_contiguous else _strides(x)


def prepare_capture(method: Method, leaves: Sequence[Any], session: Session) -> None:
    """Compile a capture for the types among its arguments' `leaves`, which are those that it was made from."""
    from fuseline.runtime.rehearsing import rehearse

    arrays = [np.zeros(cast(Any, x.shape), x.dtype) for x in leaves if isinstance(x, TensorType)]
    with suppress(RunError):  # Zeros need not suit the code that has been compiled by then.
        rehearse(session, method, *arrays)


def by_name(parameters: tuple[str, ...], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str | int, Any]:
    """An argument that has no parameter of its own goes by its position."""
    named: dict[Any, Any] = {parameters[place] if place < len(parameters) else place: x for place, x in enumerate(args)}
    if twice := named.keys() & kwargs.keys():
        raise InputError(f"input '{min(twice)}' was given twice")
    return {**named, **kwargs}


def matches(wanted: Item, given: Any, tensors: list[Any]) -> bool:
    """Adds the tensors that `given` holds to `tensors`."""
    if isinstance(wanted, TensorType):
        array = from_torch(given) if is_torch_tensor(given) else given
        tensors.append(given)
        return isinstance(array, np.ndarray) and (array.dtype, array.ndim) == (wanted.dtype, len(wanted.shape or ()))
    if isinstance(wanted, dict):
        is_alike = isinstance(given, Mapping) and given.keys() == wanted.keys()
        return is_alike and all(matches(wanted[key], given[key], tensors) for key in wanted)
    if isinstance(wanted, (list, tuple)):
        is_alike = isinstance(given, list if isinstance(wanted, list) else tuple) and len(given) == len(wanted)
        return is_alike and all(matches(a, b, tensors) for a, b in zip(wanted, given, strict=True))
    return type(given) is type(wanted) and repr(given) == repr(wanted)  # Text tells -0.0 from 0.0, and matches NaN.


def _describe(leaf: Any) -> Any:
    return f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf, np.ndarray) or is_torch_tensor(leaf) else leaf
