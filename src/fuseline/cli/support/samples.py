"""Inputs made up from a model's signature, for a command that has no real ones."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline.cli.support import options
from fuseline.errors import InputError
from fuseline.formats import Port
from fuseline.ir.types import BOOL, FLOAT32, INTEGERS, DType
from fuseline.prims.define import Array
from fuseline.prims.movement import Sizes

_LENGTH, _IMAGE_SIDE, _COLOURS = 128, 224, 3


def make_inputs(ports: Sequence[Port], shape_specs: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, and a seeded sample for every other required input, in the model's order.

    A size that has a name is the same wherever it stands.
    """
    shapes, dtypes, sizes = _parse_shapes(shape_specs, ports)
    if both := shapes.keys() & given.keys():
        raise InputError(f"input '{min(both)}' is given, so --shape cannot set its shape")
    shapes |= {name: value.shape for name, value in given.items() if isinstance(value, np.ndarray)}
    for port in ports:
        for name, size in zip(port.shape or (), shapes.get(port.name, ()), strict=False):
            if isinstance(name, str):
                sizes.setdefault(name, size)
    random, inputs = np.random.default_rng(0), dict(given)
    for port in ports:
        if port.name in inputs or (port.containers[:1] == ("optional",) and port.name not in shapes):
            continue
        if port.containers not in ((), ("optional",)):
            raise InputError(f"cannot make up input '{port.name}', which is a {port.containers[-1]}")
        shape = shapes[port.name] if port.name in shapes else _choose_shape(port, sizes)
        inputs[port.name] = _sample(replace(port, dtype=dtypes.get(port.name, port.dtype)), shape, random)
    return {port.name: inputs[port.name] for port in ports if port.name in inputs} | inputs


def _parse_shapes(
    specs: Sequence[str], ports: Sequence[Port]
) -> tuple[dict[str, Sizes], dict[str, DType], dict[str, int]]:
    """The shapes and dtypes of inputs, and the values of named sizes."""
    shapes, dtypes, sizes = {}, dict[str, DType](), {}
    for spec in specs:
        name, parsed, dtype = options.parse_shape(spec, ports, takes_names=False)
        shape = tuple(map(int, parsed))
        if any(port.name == name for port in ports):
            shapes[name] = shape
            dtypes |= {} if dtype is None else {name: dtype}
        elif name in options.size_names(ports) and len(shape) == 1:
            sizes[name] = shape[0]
        else:
            raise options.unknown_shape(spec, ports)
    return shapes, dtypes, sizes


def _choose_shape(port: Port, sizes: dict[str, int]) -> Sizes:
    if port.shape is None:
        raise InputError(
            f"the model states no shape for input '{port.name}'. "
            f"Give one, as in --shape {port.name}=1x3x224x224 or {port.name}=1x128:int64, or a value: {port.name}=VALUE"
        )
    shape = []
    for axis, size in enumerate(port.shape):
        if not isinstance(size, int):
            likely = _likely_size(size or "", axis, port.shape)
            size = likely if size is None else sizes.setdefault(size, likely)
        shape.append(size)
    return tuple(shape)


def _likely_size(name: str, axis: int, shape: Sequence[int | str | None]) -> int:
    if "batch" in name.lower() or (axis == 0 and not re.search("seq|len|time", name.lower())):
        return 1
    if len(shape) != 4 or re.search("seq|len|time", name.lower()):
        return _LENGTH
    channels_last = shape[3] in (1, 3, 4)
    return _COLOURS if axis == 1 and not channels_last else _IMAGE_SIDE


def _sample(port: Port, shape: Sizes, random: np.random.Generator) -> Array:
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
        return random.random(shape, np.float32).astype(dtype)
    except (MemoryError, ValueError):
        raise InputError(f"there is not enough memory for input '{port.name}' of shape {shape}") from None
