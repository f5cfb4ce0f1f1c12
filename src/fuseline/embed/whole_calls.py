"""A model of any format as one function over tensors, which is all that a library can be."""

from __future__ import annotations

from _ctypes import CFuncPtr
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fuseline import trace as t
from fuseline.embed import modules
from fuseline.embed.reasons import UNKNOWN, Refusal, ThoroughLowering, refusal
from fuseline.embed.state import Form, ModuleState
from fuseline.errors import InputError, UnsupportedError
from fuseline.export.modules import leaves_of
from fuseline.formats.graphs import read_graph
from fuseline.formats.program import ModuleSource
from fuseline.formats.source import Port, Source
from fuseline.ir.custom import Operators
from fuseline.ir.dims import Expr
from fuseline.ir.graph import Graph
from fuseline.ir.objects import Item, ScriptClass, ScriptObject, map_leaves
from fuseline.ir.quantized import any_quantized
from fuseline.ir.types import NATIVE_DTYPES
from fuseline.lower.lowering import Lowering
from fuseline.lower.replan import History, Replan
from fuseline.lower.state import State
from fuseline.prims.define import Array
from fuseline.runtime.arguments import as_array, check_against, match_arguments
from fuseline.runtime.loading import runner_for
from fuseline.runtime.model import Model, model_of, session_of, source_of
from fuseline.runtime.session import BOUNDED_AXES, Session
from fuseline.runtime.tracer import Tracer
from fuseline.trace import numbers, views
from fuseline.trace.views import Number, TorchTensor

Dynamic: TypeAlias = Mapping[str, Mapping[int, str]]
_MOST_ATTEMPTS = 8


class Traced(NamedTuple):
    """The graph takes the inputs and then the state, and gives the `outputs` and then the state of the form `after`."""

    graph: Graph
    outputs: list[str]
    after: Form


@dataclass
class WholeCall:
    """`run(lowering, arguments)` gives each result by name. The arrays in `arguments` are the `inputs`, in order."""

    run: Callable[[Lowering, dict[str, Item]], Sequence[tuple[str, Item]]]
    arguments: dict[str, Item]
    inputs: list[t.Example]
    operators: Operators
    root: ScriptObject | None = None
    reasons: Sequence[str] = ()  # For refusing it, of those that are known before it is lowered.

    def __post_init__(self) -> None:
        self.state = ModuleState(self.root or ScriptObject(ScriptClass("")))

    @property
    def constants(self) -> dict[str, Item]:
        return {name: x for name, x in _flat(self.arguments) if not isinstance(x, np.ndarray)}

    def trace(self, examples: Sequence[t.Example], before: Form, hinted: bool = True) -> Traced:
        """`examples` are for the inputs and then the state."""
        history, notes, goes_on = History(), list[Any](), bool(self.reasons)
        for _ in range(_MOST_ATTEMPTS):
            try:
                graph = t.trace_function(partial(self._lower, before, history, notes, goes_on), examples, hinted)
                return Traced(graph, *notes)
            except Replan:
                continue
            except UnsupportedError as error:
                if goes_on or isinstance(error, Refusal):
                    raise
                goes_on = True
        raise refusal(["what its tensors share memory with depends on data"])

    def _lower(
        self, before: Form, history: History, notes: list[Any], goes_on: bool, tensors: list[t.Tensor]
    ) -> list[t.Tensor]:
        state, given = State(), iter(tensors if self.root is None else map(views.wrap, tensors))
        state.adopt(self.root)
        lowering = ThoroughLowering(state, history, self.root is None, operators=self.operators)
        lowering.reasons, lowering.goes_on = list(self.reasons), goes_on
        arguments = map_leaves(self.arguments, lambda x: next(given) if isinstance(x, np.ndarray) else x)
        lowering.slots = before.values(tensors[len(self.inputs) :])
        lowering.homes.settle([*arguments.values(), *lowering.slots.values()], t.current().graph)
        kept = self.state.leaves(lowering.slots)
        results = {name: x for name, x in self.run(lowering, arguments) if x is not UNKNOWN}
        lowering.reasons += [f"output '{name}' is {fault}" for name, x in results.items() if (fault := _fault_of(x))]
        if lowering.reasons:
            raise refusal(lowering.reasons)
        after, held = self.state.after(lowering, kept)
        notes[:] = list(results), after
        return [*map(_as_tensor, results.values()), *held]


def whole_call(model: Model, examples: Mapping[str, Any], dynamic: Dynamic) -> WholeCall:
    session = session_of(model)
    if session.is_rewritten:
        graph, args = model._start().profiled((), dict(examples), rewritten=True)
        source, session = read_graph(graph), Session(1, session.bounds, operators=session.operators.functions)
        examples = {port.name: x for port, x in zip(source.inputs, args, strict=True)}
        model = model_of(runner_for(source, session))
    source = source_of(model)
    root = source.root if isinstance(source, ModuleSource) else None
    operators = session.operators
    if operators.functions and all(isinstance(function, CFuncPtr) for function in operators.functions.values()):
        with modules.restoring(root):  # A call is the only way to learn the types of results that the file leaves out.
            model(**examples)
    if root is None:
        return _of_graph(source, examples, dynamic, session)
    arguments, declared = modules.arguments_of(root, examples, session.bounds)
    arrays = {name: x for name, x in _flat(arguments) if isinstance(x, np.ndarray)}
    ports = [declared.get(name) or Port(name) for name in arrays]
    inputs = _examples(ports, list(arrays.values()), dynamic, session.bounds)

    def run(lowering: Lowering, given: dict[str, Item]) -> list[tuple[str, Item]]:
        result = modules.call(root, lowering, given)
        if any_quantized([result]):
            raise refusal(["it returns a quantised tensor. End it with a DeQuantStub, or call .dequantize()"])
        return [(name, x) for name, x in leaves_of(result, "output") if x is not None]

    return WholeCall(run, arguments, inputs, operators, root)


def _of_graph(source: Source, examples: Mapping[str, Any], dynamic: Dynamic, session: Session) -> WholeCall:
    source = source.overriding({port.name for port in source.defaults if port.name in examples})
    arguments, reasons = dict[str, Item](), []
    for port in source.inputs:
        if port.containers[:1] == ("optional",) and examples.get(port.name) is None:
            arguments[port.name] = None
        elif kind := _odd_kind(port):
            arguments[port.name] = UNKNOWN
            reasons.append(f"input '{port.name}' is {kind}, not a tensor of real numbers")
    reasons += [
        f"output '{x.name}' is {kind}, not a tensor of real numbers" for x in source.outputs if (kind := _odd_kind(x))
    ]
    ports = [port for port in source.inputs if port.name not in arguments]
    given = match_arguments(ports, (), {name: x for name, x in examples.items() if name not in arguments})
    arguments |= {port.name: as_array(x, port) for port, x in zip(ports, given, strict=True)}

    def run(lowering: Lowering, given: dict[str, Item]) -> list[tuple[str, Item]]:
        results = lowering.enter(source.graph, list(given.values()), {})
        return [(port.name, x) for port, x in zip(source.outputs, results, strict=True) if not _odd_kind(port)]

    inputs = _examples(ports, [arguments[port.name] for port in ports], dynamic, session.bounds)
    ordered = {port.name: arguments[port.name] for port in source.inputs}
    return WholeCall(run, ordered, inputs, session.operators, reasons=reasons)


def _odd_kind(port: Port) -> str:
    """What a port is, if C has nothing for that."""
    if containers := [name for name in port.containers if name != "optional"]:
        return f"a {containers[0]}"
    return (
        "" if port.dtype is None or port.dtype in NATIVE_DTYPES else "text" if port.dtype == object else str(port.dtype)
    )


def _flat(arguments: Mapping[str, Item]) -> list[tuple[str, Item]]:
    return [leaf for name, value in arguments.items() for leaf in leaves_of(value, str(name))]


def _examples(
    ports: Sequence[Port], arrays: Sequence[Array], dynamic: Dynamic, bounds: Mapping[str, int]
) -> list[t.Example]:
    """Where the file declares no shape, a size is fixed unless it has been named or bounded."""
    declared = []
    for port, array in zip(ports, arrays, strict=True):
        if array.dtype not in NATIVE_DTYPES:
            raise refusal([f"input '{port.name}' is {array.dtype}, not a tensor of real numbers"])
        check_against(port, array)
        shape: list[int | str | None] = list(array.shape if port.shape is None else port.shape)
        for axis, name in enumerate(BOUNDED_AXES[: array.ndim] if port.shape is None else ()):
            # A second axis that is past the bound is a layer's width. Two sequences need not be equally long.
            if name in bounds and (axis == 0 or array.shape[axis] <= bounds[name]):
                shape[axis] = None if axis else name
        for axis, name in dynamic.get(port.name, {}).items():
            if port.shape is None or not isinstance(port.shape[axis], int):
                shape[axis] = name
            else:
                raise InputError(f"the model fixes axis {axis} of input '{port.name}' at {port.shape[axis]}")
        declared.append(replace(port, shape=tuple(shape)))
    tracer = Tracer(lambda inputs: (inputs, None), declared, bounds)
    tracer.check_bounds(arrays, is_fixed=lambda place, axis: axis > 0)
    return tracer.examples(arrays)


def _fault_of(result: Item) -> str:
    if isinstance(result, TorchTensor) and result.is_complex:
        return "complex. Return torch.view_as_real of it"
    return "" if isinstance(result, (t.Tensor, Expr, int, float)) else f"a {type(result).__name__}, not a tensor"


def _as_tensor(result: Item) -> t.Tensor:
    if isinstance(result, (Number, Expr, int, float)):
        return numbers.to_tensor(result, numbers.dtype_of(result))
    return t.Tensor((result.content if isinstance(result, TorchTensor) else result).value)
