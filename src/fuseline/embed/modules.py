"""Calling a PyTorch module under a trace: its `forward` between its hooks, or one of its saved captures."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import InputError
from fuseline.export.modules import attributes_of, leaves_of
from fuseline.formats.source import Port, Source
from fuseline.ir.objects import Item, ScriptObject, map_leaves
from fuseline.lower.lowering import Lowering
from fuseline.passes.bounds_deduction import bounded_shape
from fuseline.runtime.arguments import ArgumentReader, match_arguments
from fuseline.runtime.runners.captures import CAPTURES, Capture, matches
from fuseline.trace.views import TorchTensor


def arguments_of(
    root: ScriptObject, examples: Mapping[str, Any], bounds: Mapping[str, int]
) -> tuple[dict[str, Item], dict[str, Port]]:
    """The arguments that `examples` give, in order, and what the module declares of each."""
    if CAPTURES in root.script_class.constants:
        return dict(examples), {}
    if (forward := root.script_class.methods.get("forward")) is None:
        raise InputError("the module has no forward method, which is what a library runs")
    names, arguments, ports = forward.parameters[1:], {}, {}
    match_arguments([Port(name, containers=("optional",) * (name in forward.defaults)) for name in names], (), examples)
    for name, value, port in zip(
        names, forward.graph.inputs[1:], Source.from_graph(forward.graph).inputs[1:], strict=True
    ):
        if name in examples:
            arguments[name] = ArgumentReader().take(examples[name], value.type, name)
            ports[name] = replace(
                port, name=name, shape=bounded_shape(value) if bounds and not port.shape else port.shape
            )
    return arguments, ports


def call(root: ScriptObject, lowering: Lowering, arguments: dict[str, Item]) -> Item:
    constants, methods = root.script_class.constants, root.script_class.methods

    def invoke(name: str, *args: Item) -> Item:
        results = lowering.enter(methods[name].graph, [root, *args], {})
        return results[0] if len(results) == 1 else tuple(results) or None

    if CAPTURES in constants:
        capture, tensors = _capture_for(root, lowering, arguments)
        flat = results if isinstance(results := invoke(capture.method, *tensors), tuple) else (results,)
        return map_leaves(capture.result, flat.__getitem__)
    forward = methods["forward"]
    args = tuple(arguments[x] if x in arguments else lowering.lift(forward.defaults[x]) for x in forward.parameters[1:])
    for hook in constants.get("__forward_pre_hooks__", ()):
        changed = invoke(hook, args)
        args = args if changed is None else changed if isinstance(changed, tuple) else (changed,)
    result = invoke("forward", *args)
    for hook in constants.get("__forward_hooks__", ()):
        result = result if (changed := invoke(hook, args, result)) is None else changed
    return result


def _capture_for(root: ScriptObject, lowering: Lowering, arguments: dict[str, Item]) -> tuple[Capture, list[Item]]:
    """The first capture whose guard holds, which becomes a guard of the trace."""
    tensors: dict[int, Item] = {}

    def stand_in(x: Item) -> Item:
        if not isinstance(x, TorchTensor):
            return x
        tensors[id(array := np.empty((0,) * x.rank, x.dtype))] = x
        return array

    given = map_leaves(arguments, stand_in)
    for capture in (Capture(*fields) for fields in root.script_class.constants[CAPTURES]):
        if not capture.autocast and matches(capture.arguments, given, arrays := list[Item]()):
            inputs = [tensors[id(array)] for array in arrays]
            lists = [list(part) for x in inputs for part in (x.shape, x.strides)]
            if t.decide(lowering.enter(root.script_class.methods[capture.guard].graph, [None, *lists], {})[0]):
                return capture, inputs
    raise InputError("the inputs fit none of the saved model's captures")


@contextmanager
def restoring(root: ScriptObject | None) -> Iterator[None]:
    """Undoes what a call does to a module's attributes."""
    slots = [slot for slot, _ in attributes_of(root, "", set())] if root else []
    values = [map_leaves(slot.get(), lambda leaf: leaf) for slot in slots]
    arrays = [(x, x.copy()) for _, x in leaves_of(values, "") if isinstance(x, np.ndarray) and x.flags.writeable]
    yield
    for slot, value in zip(slots, values, strict=True):
        slot.holder[slot.name] = value
    for array, copy in arrays:
        array[...] = copy
