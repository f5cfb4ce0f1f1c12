"""The example inputs and dynamic dimensions that `Model.export_onnx` is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fuseline import trace as t
from fuseline.errors import InputError
from fuseline.formats.source import Port
from fuseline.prims.define import Array

Dynamic: TypeAlias = "Mapping[Any, Mapping[int, str]] | None"


def declared_dynamic(ports: Sequence[Port]) -> dict[str, dict[int, str]]:
    """The axes that `ports` declare dynamic, each with its name."""
    return {
        port.name: {n: size or f"{port.name}_{n}" for n, size in enumerate(port.shape) if not isinstance(size, int)}
        for port in ports
        if port.shape
    }


def make_examples(
    ports: Sequence[Port], arrays: Sequence[Array], dynamic: Dynamic, positions: Sequence[str]
) -> list[t.Example]:
    """Without `dynamic`, the sizes that `ports` declare dynamic stay so. `positions` names the model's arguments."""
    if dynamic is None:
        dynamic = declared_dynamic(ports)
    if not isinstance(dynamic, Mapping) or not all(isinstance(axes, Mapping) for axes in dynamic.values()):
        raise InputError(f"dynamic must look like {{'x': {{0: 'batch'}}}}, but is {dynamic!r}")
    symbols: dict[str, list[str | None]] = {port.name: [None] * x.ndim for port, x in zip(ports, arrays, strict=True)}
    for key, axes in dynamic.items():
        name = dict(enumerate(positions)).get(key, key)
        if name not in symbols:
            raise InputError(f"dynamic names input {key!r}, but the tensor inputs are {', '.join(symbols) or 'none'}")
        for axis, label in axes.items():
            rank = len(symbols[name])
            if not isinstance(axis, int) or not -rank <= axis < rank or not label or not isinstance(label, str):
                raise InputError(
                    f"dynamic has {axis!r}: {label!r} for '{name}', but needs one of {rank} axes and a name"
                )
            symbols[name][axis] = label
    return [
        t.Example(port.name, np.asarray(x, x.dtype.name, order="C"), tuple(symbols[port.name]))
        for port, x in zip(ports, arrays, strict=True)
    ]
