"""Runs a model with some of its results written straight into memory that the caller has bound."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.errors import InputError, OperandError, UnsupportedError
from fuseline.formats.source import Port
from fuseline.runtime.model import Model, inputs_of, outputs_of, route_of, session_of
from fuseline.runtime.tensors import can_write_in_place
from fuseline.runtime.tracer import Lower, Tracer

if TYPE_CHECKING:
    from fuseline.prims.define import Array
    from fuseline.trace import Tensor

Places = Sequence[tuple[int, int | None]]  # Each wanted output, and the native input that it is left in, if any.


def call_in_place(
    model: Model, feed: Mapping[str, Any], targets: Mapping[str, Array | None], refused: set[str]
) -> list[Array] | None:
    """The outputs that `targets` names. None, with nothing written, for a call that has to go the ordinary way.

    `refused` gathers the routes that cannot be compiled, so that each is tried only once.
    """
    ports, numbers = inputs_of(model), {port.name: number for number, port in enumerate(outputs_of(model))}
    arrays: list[Any] = [feed.get(port.name) for port in ports]
    is_plain = (
        len(feed) == len(ports) and all(type(x) is np.ndarray for x in arrays) and targets.keys() <= numbers.keys()
    )
    if not is_plain or any(port.shape is None or port.containers for port in ports):
        return None
    inputs = {(x.ctypes.data, x.shape, x.dtype): place for place, x in enumerate(arrays) if x.size}
    places: list[tuple[int, int | None]] = []
    for name, target in targets.items():
        place = None if target is None else inputs.pop((target.ctypes.data, target.shape, target.dtype), len(arrays))
        arrays += [target] * (place == len(arrays))
        places.append((numbers[name], place))
    written = {place for _, place in places if place is not None}
    if not written or not can_write_in_place(arrays, written):
        return None
    extra = [(number, arrays[place].ndim) for number, place in places if place is not None and place >= len(ports)]
    if (route := f"binding {places} {extra}") in refused:
        return None
    function = route_of(model, route, partial(_tracer, ports, extra, places, session_of(model).bounds))
    try:
        _, results = function.call(arrays)
    except (InputError, OperandError):
        return None
    except UnsupportedError:
        refused.add(route)
        return None
    fresh = iter(results if type(results) is tuple else (results,))
    return [next(fresh) if target is None else target for target in targets.values()]


def _tracer(
    ports: Sequence[Port], extra: Sequence[tuple[int, int]], places: Places, bounds: Mapping[str, int], lower: Lower
) -> Tracer:
    from fuseline.ir.dims import LARGEST_SIZE

    more = [Port(f"output{n}", shape=tuple(f"output{n}_{axis}" for axis in range(rank))) for n, rank in extra]
    unbounded = {str(size): LARGEST_SIZE for port in more for size in port.shape or ()}
    return Tracer(partial(_trace, lower, len(ports), places), [*ports, *more], {**bounds, **unbounded})


def _trace(lower: Lower, count: int, places: Places, tensors: list[Tensor]) -> tuple[list[Tensor], None]:
    from fuseline import trace as t
    from fuseline.ir import dims
    from fuseline.lower.caches import grow_in_place

    results = lower(tensors[:count])
    for number, place in places:
        if place is not None:
            result, target = results[number], tensors[place]
            if result.rank != target.rank or not all(map(t.decide, map(dims.equal, result.shape, target.shape))):
                raise OperandError("a result does not have the shape of its memory")
            if not grow_in_place(result, target, target):
                t.write_back(target, result)
    return [results[number] for number, place in places if place is None] or [t.constant(0)], None
