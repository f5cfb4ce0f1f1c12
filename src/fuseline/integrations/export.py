"""Exporting a captured function, which is captured once more with just the asked dimensions dynamic."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from fuseline.errors import UnsupportedError
from fuseline.formats.source import Port
from fuseline.integrations.export_capture import covers, general_capture
from fuseline.ir.graph import Graph
from fuseline.ops.script.values import ScriptObject
from fuseline.runtime.export import Dynamic, make_examples
from fuseline.runtime.inputs import to_torch
from fuseline.runtime.script.conversion import to_arrays
from fuseline.runtime.script.export import trace_method
from fuseline.trace import Example

_PROBED_SIZES = (1, 2, 3, 8, 33, 64)


@general_capture()
def trace_captured(
    function: Any,
    root: ScriptObject,
    capture: Callable[[list[Any], list[Any]], Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic: Dynamic,
) -> tuple[Graph, list[str]]:
    names, arrays = _argument_names(function, len(args)), {}
    for name, value in (*zip(names, args, strict=True), *kwargs.items()):
        leaves = [to_arrays(leaf) for leaf in pytree.tree_leaves(value)]
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, np.ndarray):
                arrays[name if len(leaves) == 1 else f"{name}.{place}"] = leaf
    examples = make_examples([Port(name) for name in arrays], list(arrays.values()), dynamic, names)
    axes = [{axis: torch.export.Dim.DYNAMIC for axis, label in enumerate(x.symbols) if label} or None for x in examples]
    captured = capture(_samples(examples, {}), axes)
    # What torch.export assumed is not in its graph, so a branch that Python took on a size would be baked in.
    for label in sorted({label for x in examples for label in x.symbols if label}):
        for size in _PROBED_SIZES:
            if not covers(root, captured, capture, _samples(examples, {label: size}), may_differ=size == 1):
                raise UnsupportedError(
                    f"cannot export '{label}' as dynamic: the function, as captured, does not hold at size {size}. "
                    "Script it with torch.jit.script, which keeps branches on sizes"
                )
    by_name = {x.name: {axis: label for axis, label in enumerate(x.symbols) if label} for x in examples}
    return trace_method(root, captured.method.function, list(arrays), [x.array for x in examples], by_name)


def _argument_names(function: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:
        return [f"input{place}" for place in range(count)]
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*named, *(f"input{place}" for place in range(len(named), count))][:count]


def _samples(examples: Sequence[Example], sizes: Mapping[str, int]) -> list[Any]:
    """A dynamic size is at least 2, since torch.export takes 0 and 1 for constants."""
    samples = []
    for x in examples:
        axes = zip(x.symbols, x.array.shape, strict=True)
        shape = [sizes.get(label, max(size, 2)) if label else size for label, size in axes]
        samples.append(to_torch(np.zeros(shape, x.array.dtype)))
    return samples
