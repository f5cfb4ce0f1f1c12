"""Exporting a captured function, which is captured once more with just the asked dimensions dynamic."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from fuseline.errors import FuselineError, InputError, UnsupportedError
from fuseline.export.examples import Dynamic, make_examples
from fuseline.export.modules import trace_method
from fuseline.formats.source import Port
from fuseline.integrations.export_checks import add_checks
from fuseline.integrations.saving import LiveCapture, positional_parameters
from fuseline.ir import dims
from fuseline.ir.graph import Graph
from fuseline.ir.objects import ScriptObject
from fuseline.ir.types import FLOATS
from fuseline.prims.define import Array
from fuseline.prims.interpreter import interpret
from fuseline.runtime.tensors import from_torch, to_arrays, to_torch
from fuseline.trace import Example

_PROBED_SIZES = (1, 2, 3, 8, 33, 64)
_LARGEST_FIXED = 3  # Up to this size, a capture that holds for that size alone can still widen the file's checks.


@contextlib.contextmanager
def _general_capture() -> Iterator[None]:
    """Stop torch.export from assuming that no size is 1, and from unrolling a recurrent layer to find its types."""
    from torch.export._patches import _register_rnn_while_loop_decomposition as typed_by
    from torch.fx.experimental import _config

    with contextlib.ExitStack() as stack:
        stack.enter_context(_config.patch(backed_size_oblivious=True))
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            operator = getattr(torch.ops.aten, name).input
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(typed_by(operator, _recurrent_results))
            operator._dispatch_cache.clear()
        yield


@_general_capture()
def trace_captured(
    function: Any,
    root: ScriptObject,
    capture: Callable[[list[Any], list[Any]], LiveCapture],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic: Dynamic,
) -> tuple[Graph, list[str]]:
    parameters, arrays = positional_parameters(function), {}
    names = [parameters[place] if place < len(parameters) else f"input{place}" for place in range(len(args))]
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
    root: ScriptObject, captured: LiveCapture, capture: Callable[..., LiveCapture], examples: Sequence[Example]
) -> tuple[str, list[str]]:
    """The guard of `captured`, and the guards of other captures, at small sizes, that give the same results.

    PyTorch's own operators guard against a slice of length 0 or 1, so a strided write has such captures at 2 and 3.
    A function that takes another path at a small size is refused, since its file would fail for ordinary inputs.
    """
    found: list[LiveCapture] = []

    def covers(sizes: Mapping[str, int]) -> bool:
        samples = _samples(examples, sizes)
        is_admitted = any(one.admits(samples) for one in (captured, *found))
        if is_admitted and 0 not in sizes.values():  # torch.export takes a size to be positive, and keeps no guard.
            return True
        fixed = {label: size for label, size in sizes.items() if size <= 1}
        try:
            other = capture(samples, _axes(examples, fixed, torch.export.Dim.AUTO))
            if other.operations != captured.operations and len(fixed) < len(sizes):
                if max(sizes.values()) > _LARGEST_FIXED:
                    return False
                other = capture(samples, _axes(examples, sizes, torch.export.Dim.AUTO))
        except InputError:  # The function itself fails at these sizes.
            return True
        except UnsupportedError:
            return False
        is_alike = _agree(root, captured, other, samples)
        if is_alike and not is_admitted:
            found.append(other)
        return is_alike

    labels = sorted({label for x in examples for label in x.symbols if label})
    special = {label: {1} for label in labels}  # The sizes that needed a capture of their own.
    for label, size in itertools.product(labels, _PROBED_SIZES):
        count = len(found)
        if not covers({label: size}):
            raise UnsupportedError(
                f"cannot export '{label}' as dynamic: the function, as captured, does not hold at size {size}. "
                "Script it with torch.jit.script, which keeps branches on sizes"
            )
        special[label] |= {size} if len(found) > count else set()
    for pair in itertools.combinations(labels, 2):
        for sizes in itertools.product(*(sorted(special[label]) for label in pair)):
            covers(dict(zip(pair, sizes, strict=True)))  # Where this is false, the file's checks fail.
    covers(dict.fromkeys(labels, 1))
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


def _samples(examples: Sequence[Example], sizes: Mapping[str, int]) -> list[Any]:
    """A dynamic size is at least 2, since torch.export takes 0 and 1 for constants."""
    samples = []
    for x in examples:
        axes = zip(x.symbols, x.array.shape, strict=True)
        shape = [sizes.get(label, max(size, 2)) if label else size for label, size in axes]
        samples.append(to_torch(np.zeros(shape, x.array.dtype)))
    return samples


def _agree(root: ScriptObject, captured: LiveCapture, other: LiveCapture, samples: list[Any]) -> bool:
    """Whether two captures give the same results at the sizes of `samples`, for plain values and for varied ones."""
    names, arrays = [f"input{place}" for place in range(len(samples))], list(map(from_torch, samples))
    try:
        graphs = [trace_method(root, x.method.function, names, arrays, {})[0] for x in (captured, other)]
    except FuselineError:
        return False
    plain, varied = ([_results(graph, *values) for graph in graphs] for values in ((1, [1]), (100, [2, 0, 3, 1])))
    return bool(plain[0]) and _are_close(plain[0], plain[1], 1e-4) and _are_close(varied[0], varied[1], 1e-2)


def _results(graph: Graph, scale: float, integers: Sequence[int]) -> list[Array]:
    """For seeded floats of this scale, and `integers` over and over. Empty if the graph refuses those as indices."""
    random, arrays = np.random.default_rng(0), []
    for value in graph.inputs:
        shape = list(map(dims.traced_value, value.shape))
        elements = random.normal(0, scale, shape) if value.dtype in FLOATS else np.resize(integers, shape)
        arrays.append(np.asarray(elements, value.dtype))
    try:
        return list(interpret(graph, arrays))
    except FuselineError:
        return []


def _are_close(ours: Sequence[Array], theirs: Sequence[Array], tolerance: float) -> bool:
    return [(x.dtype, x.shape) for x in ours] == [(x.dtype, x.shape) for x in theirs] and all(
        np.allclose(a.astype(float), b.astype(float), rtol=1e-3, atol=tolerance, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )


def _recurrent_results(x: Any, hidden: Any, *options: Any) -> tuple[Any, ...]:
    """Empty tensors of the results' types. The captured graph keeps the operator itself."""
    *_, bidirectional, batch_first = options
    states = hidden if isinstance(hidden, (list, tuple)) else [hidden]
    steps = x.transpose(0, 1) if batch_first else x
    y = x.new_empty((*steps.shape[:2], states[0].shape[2] * (1 + bidirectional)))
    return y.transpose(0, 1) if batch_first else y, *(state.new_empty(state.shape) for state in states)
