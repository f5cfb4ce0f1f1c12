"""Inputs made up from a model's signature, for a command that has no real ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline.cli.support import options
from fuseline.errors import InputError
from fuseline.formats import Port
from fuseline.ir.types import DType
from fuseline.prims.movement import Sizes
from fuseline.runtime import samples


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
        inputs[port.name] = samples.sample(replace(port, dtype=dtypes.get(port.name, port.dtype)), shape, random)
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
            likely = samples.Sizes().of(size or "", axis, port.shape)
            size = likely if size is None else sizes.setdefault(size, likely)
        shape.append(size)
    return tuple(shape)
