"""Puts what a capture assumed into data and graphs, so that a saved model can check it without PyTorch."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fuseline.formats.fx.builder import FxBuilder
from fuseline.formats.fx.conditions import Conditions
from fuseline.formats.program import ModuleSource
from fuseline.formats.source import Port, Source
from fuseline.ir.objects import Item, ScriptFunction, ScriptObject, like
from fuseline.ir.types import INT, ListType, TensorType
from fuseline.runtime.runner import Runner
from fuseline.runtime.runners.captures import CAPTURES, PARAMETERS, Capture, by_name
from fuseline.runtime.tensors import from_torch


@dataclass(frozen=True)
class Assumptions:
    """`leaves` are those of the call's `structure`, with a type for each tensor. `guard` is in PyTorch's words."""

    method: str
    structure: Any
    leaves: Sequence[Any]
    guard: str
    result: Any
    autocast: str | None


def guard_text(traced: Sequence[Any], examples: Sequence[torch.Tensor]) -> str:
    symbolic = next((size for x in traced for size in x.shape if isinstance(size, torch.SymInt)), None)
    if symbolic is not None:
        return symbolic.node.shape_env.produce_guards_expression(traced, ignore_static=False) or "True"
    tests = ["True"]
    for place, x in enumerate(examples):
        for axis, size in enumerate(x.shape):
            tests.append(f"L['t{place}'].size()[{axis}] == {size}")
            if size > 1 and x.numel():
                tests.append(f"L['t{place}'].stride()[{axis}] == {x.stride(axis)}")
    return " and ".join(tests)


def as_source(
    root: ScriptObject, function: Callable[..., Any], captured: Sequence[Assumptions], runner: Runner
) -> Source:
    methods, captures = dict(root.script_class.methods), []
    for one in captured:
        arguments = by_name(_parameters(function), *_plain(one.structure.unflatten(one.leaves)))
        methods[f"{one.method}.guard"] = _guard(one)
        result = _plain(one.result.unflatten(range(one.result.num_leaves)))
        captures.append(Capture(arguments, f"{one.method}.guard", one.method, result, one.autocast))
    constants = {CAPTURES: tuple(map(tuple, captures)), PARAMETERS: _parameters(function)}
    source = ModuleSource.of(ScriptObject(replace(root.script_class, methods=methods, constants=constants)))
    return replace(source, inputs=runner.inputs, outputs=runner.outputs)


def input_ports(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Port, ...]:
    """From the arguments of one call. They state no shapes, since another capture may take others."""
    arguments = by_name(_parameters(function), args, kwargs)
    plain = {name: from_torch(x) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
    return tuple(Port(str(name), x.dtype if isinstance(x, np.ndarray) else None) for name, x in plain.items())


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # A builtin, which states none.
        return ()
    return tuple(x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD))


def _guard(one: Assumptions) -> ScriptFunction:
    builder, count = FxBuilder(), sum(isinstance(leaf, TensorType) for leaf in one.leaves)
    names = [f"{query}{place}" for place in range(count) for query in ("size", "stride")]
    text = re.sub(r"L\['t(\d+)'\]\.(size|stride)\(\)", r"L['\2\1']", one.guard)
    text = re.sub(r"L\['t\d+'\]\.storage_offset\(\)", "0", text)  # An array has none.
    lists = {name: builder.graph.add_input(ListType(INT), name) for name in names}
    return builder.finish([Conditions(builder, lists).read(text)])


def _plain(value: Any) -> Item:
    """A mapping of any class, such as the result of a model from transformers, as a dictionary."""
    if isinstance(value, Mapping):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, (list, tuple)):
        return like(value, list(map(_plain, value)))
    return value
