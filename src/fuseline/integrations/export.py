"""Exporting a captured function, which is captured once more with just the asked dimensions dynamic."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from fuseline.errors import InputError, UnsupportedError
from fuseline.export.examples import Dynamic, make_examples
from fuseline.export.modules import trace_method
from fuseline.formats.source import Port
from fuseline.integrations.export_capture import agree, general_capture
from fuseline.integrations.export_checks import add_checks
from fuseline.ir.graph import Graph
from fuseline.ir.objects import ScriptObject
from fuseline.runtime.tensors import to_arrays, to_torch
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
    captured = capture(_samples(examples, {}), _axes(examples, {}, torch.export.Dim.DYNAMIC))
    guard, alternatives = _probe(root, captured, capture, examples)
    by_name = {x.name: {axis: label for axis, label in enumerate(x.symbols) if label} for x in examples}
    graph, outputs = trace_method(root, captured.method.function, list(arrays), [x.array for x in examples], by_name)
    add_checks(graph, guard, alternatives)
    return graph, outputs


def _probe(
    root: ScriptObject, captured: Any, capture: Callable[..., Any], examples: Sequence[Example]
) -> tuple[str, list[str]]:
    """The guard of `captured`, and those of the short cuts at a size of 0 or 1 that give the same results.

    A function that takes another path at a small size is refused, since its file would fail for ordinary inputs.
    """
    found: list[Any] = []

    def covers(sizes: Mapping[str, int]) -> bool:
        samples = _samples(examples, sizes)
        is_admitted = any(one.admits(samples) for one in (captured, *found))
        if is_admitted and 0 not in sizes.values():  # torch.export takes a size to be positive, and keeps no guard.
            return True
        try:
            other = capture(samples, _axes(examples, sizes, torch.export.Dim.AUTO))
        except InputError:  # The function itself fails at these sizes.
            return True
        except UnsupportedError:
            return False
        is_alike = all(size <= 1 for size in sizes.values()) and agree(root, captured, other, samples)
        if is_alike and not is_admitted:
            found.append(other)
        return is_alike

    labels = sorted({label for x in examples for label in x.symbols if label})
    for label, size in itertools.product(labels, _PROBED_SIZES):
        if not covers({label: size}):
            raise UnsupportedError(
                f"cannot export '{label}' as dynamic: the function, as captured, does not hold at size {size}. "
                "Script it with torch.jit.script, which keeps branches on sizes"
            )
    for several in (*itertools.combinations(labels, 2), labels):
        covers(dict.fromkeys(several, 1))  # Where this is false, the file's checks fail.
    never_empty = [label for label in labels if not covers({label: 0})]
    clauses = [
        f"L['t{place}'].size()[{axis}] > 0"
        for place, x in enumerate(examples)
        for axis, label in enumerate(x.symbols)
        if label in never_empty
    ]
    guard, *alternatives = (" and ".join([one.guard, *clauses]) for one in (captured, *found))
    return guard, alternatives


def _axes(examples: Sequence[Example], fixed: Mapping[str, int], hint: Any) -> list[Any]:
    return [
        {axis: hint for axis, label in enumerate(x.symbols) if label and label not in fixed} or None for x in examples
    ]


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
