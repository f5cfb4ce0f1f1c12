"""A capture's record, and how that is saved: as data and graphs, so that its guard can be checked without PyTorch."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fuseline.formats.fx.builder import FxBuilder
from fuseline.formats.fx.conditions import Conditions
from fuseline.formats.program import ModuleSource
from fuseline.formats.source import Port
from fuseline.ir.objects import Item, ScriptFunction, ScriptObject, like
from fuseline.ir.types import INT, ListType, TensorType
from fuseline.runtime.runner import Runner
from fuseline.runtime.runners.captures import CAPTURES, PARAMETERS, Capture, by_name
from fuseline.runtime.runners.methods import Method
from fuseline.runtime.tensors import from_torch

Admits = Callable[[Sequence[torch.Tensor]], bool]


@dataclass(frozen=True)
class LiveCapture:
    """One run of torch.export, compiled. It is saved as a `Capture`."""

    name: str  # Of its method.
    method: Method
    structure: Any  # The pytree of the call's `(args, kwargs)`.
    leaves: Sequence[Any]  # Its leaves, with a type in place of each tensor.
    guard: str  # In PyTorch's syntax, as in `L['t0'].size()[1] == 3`.
    admits: Admits  # Whether tensors of the same dtypes and ranks pass the guard.
    result_structure: Any
    autocast: str | None
    reshapes: bool  # It changes a tensor's shape in place, so it needs the caller's own tensors.
    traced: Sequence[Any]  # Its inputs as PyTorch traced them, with symbols for their dynamic sizes.
    operations: Sequence[str]  # Two captures with the same ones compute the same, whatever their guards are.
    cache_structure: Any  # The pytree of the caches among its arguments, whose new leaves follow its result's.
    has_caches: bool  # Among its arguments or in its result.


def guard_of(traced: Sequence[Any], examples: Sequence[torch.Tensor]) -> tuple[str, Admits]:
    """What a capture assumed of its inputs' sizes and strides, as text and as a function."""
    symbolic = next((size for x in traced for size in x.shape if isinstance(size, torch.SymInt)), None)
    if symbolic is not None:
        text = symbolic.node.shape_env.produce_guards_expression(traced, ignore_static=False) or "True"
        return text, functools.partial(ShapeEnv().evaluate_guards_expression, text)
    layouts = [(x.shape, x.stride()) for x in examples]
    tests = ["True"]
    for place, x in enumerate(examples):
        for axis, size in enumerate(x.shape):
            tests.append(f"L['t{place}'].size()[{axis}] == {size}")
            if size > 1 and x.numel():
                tests.append(f"L['t{place}'].stride()[{axis}] == {x.stride(axis)}")
    return " and ".join(tests), lambda tensors: [(x.shape, x.stride()) for x in tensors] == layouts


def operations_of(graph: Any) -> list[str]:
    """Each node that gives tensors, as text in which a size is its expression and a tensor the number of its node."""
    numbers: dict[Any, int] = {}

    def describe(node: Any) -> str:
        return f"%{numbers[node]}" if node in numbers else str(node.meta.get("val"))

    for node in graph.nodes:
        if node.op == "output" or isinstance(node.meta.get("val"), (torch.Tensor, list, tuple)):
            numbers[node] = len(numbers)
    return [f"{node.target}{torch.fx.map_arg((node.args, node.kwargs), describe)}" for node in numbers]


def as_source(
    root: ScriptObject, function: Callable[..., Any], captured: Sequence[LiveCapture], runner: Runner
) -> ModuleSource:
    methods, captures = dict(root.script_class.methods), []
    for capture in captured:
        arguments = by_name(positional_parameters(function), *_plain(capture.structure.unflatten(capture.leaves)))
        guard = f"{capture.name}.guard"
        methods[guard] = _guard_method(capture)
        result = _plain(capture.result_structure.unflatten(range(capture.result_structure.num_leaves)))
        captures.append(Capture(arguments, guard, capture.name, result, capture.autocast))
    constants = {CAPTURES: tuple(map(tuple, captures)), PARAMETERS: positional_parameters(function)}
    source = ModuleSource.of(ScriptObject(replace(root.script_class, methods=methods, constants=constants)))
    return replace(source, inputs=runner.inputs, outputs=runner.outputs)


def input_ports(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Port, ...]:
    """The ports for one call's arguments. They state no shapes, since another capture may take others."""
    arguments = by_name(positional_parameters(function), args, kwargs)
    plain = {name: from_torch(x) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
    return tuple(Port(str(name), x.dtype if isinstance(x, np.ndarray) else None) for name, x in plain.items())


def positional_parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # A builtin, which states none.
        return ()
    return tuple(x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD))


def _guard_method(capture: LiveCapture) -> ScriptFunction:
    """The guard as a method that takes each tensor's sizes and strides."""
    builder, count = FxBuilder(), sum(isinstance(leaf, TensorType) for leaf in capture.leaves)
    names = [f"{query}{place}" for place in range(count) for query in ("size", "stride")]
    text = re.sub(r"L\['t(\d+)'\]\.(size|stride)\(\)", r"L['\2\1']", capture.guard)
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
