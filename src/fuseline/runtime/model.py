"""What `fuseline.load` and `fuseline.compile` return."""

from __future__ import annotations

import functools
import io
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from fuseline import files, log
from fuseline.errors import FuselineError, out_of_memory, reporting_memory
from fuseline.formats.source import Port
from fuseline.interrupts import whole_imports
from fuseline.ir.types import TupleType
from fuseline.runtime.compiler import compiling
from fuseline.runtime.function import Function
from fuseline.runtime.store import file
from fuseline.runtime.tensors import from_torch, is_torch_tensor, row_major, surrounding_autocast, to_tensors

if TYPE_CHECKING:
    from fuseline.export.examples import Dynamic
    from fuseline.formats.source import Source
    from fuseline.ir.graph import Graph
    from fuseline.runtime.runner import Runner
    from fuseline.runtime.session import Session, Stats
    from fuseline.runtime.tracer import Lower, Tracer


class Model:
    """A callable model. It is compiled on its first call, and is safe to call from many threads.

    NumPy in gives NumPy out, and torch in gives torch out. One result comes bare, and several as a tuple. A TorchScript
    model also has its module's methods, attributes and submodules.
    """

    _session: Session
    _inputs: tuple[Port, ...]
    _outputs: tuple[Port, ...]
    _function: Function
    _runner: Runner | None
    _read: Callable[[], Runner]
    _routes: dict[str, Function]
    _graph_metadata: Mapping[str, str] | None

    def __init__(
        self,
        session: Session,
        inputs: Iterable[Port],
        outputs: Iterable[Port],
        read: Callable[[], Runner],
        graph_metadata: Mapping[str, str] | None = None,
    ) -> None:
        """`read` is not called while stored code answers every call, so a warm start never parses the graph.

        `graph_metadata` is that of a stored source which is known to be a graph, and so takes inputs of any layout.
        """
        self._set(_session=session, _inputs=tuple(inputs), _outputs=tuple(outputs), _runner=None, _read=read)
        self._set(_function=Function(session, is_whole_call=True), _routes={}, _graph_metadata=graph_metadata)

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        if not named_inputs and (results := self._function.latest(*inputs)) is not None:
            return results
        try:
            if self._runner is None and (results := self._call_stored(inputs, named_inputs)) is not None:
                return results
            return (self._runner or self._start()).call(inputs, named_inputs)
        except MemoryError as error:
            raise out_of_memory(error) from None

    @property
    def stats(self) -> Stats:
        return self._session.stats

    @property
    def inputs(self) -> Any:
        """A `Port` for each input, with its `name`, `dtype` and `shape`. A module's own `inputs` takes its place."""
        return self._unless_shadowed("inputs", self._inputs)

    @property
    def outputs(self) -> Any:
        """As `inputs`, for the results."""
        return self._unless_shadowed("outputs", self._outputs)

    @property
    def stream(self) -> Any:
        """`stream(state=None, max_length=None)` gives a `Stream`, which feeds some outputs back as inputs."""
        with whole_imports():
            from fuseline.runtime.streams.stream import Stream

        return self._unless_shadowed("stream", functools.partial(Stream, self))

    @property
    def graph_for(self) -> Any:
        """`graph_for(*inputs, **named)` gives the profiled source graph of such a call, before any `passes`."""

        def graph_for(*inputs: Any, **named_inputs: Any) -> Graph:
            with whole_imports(), reporting_memory():
                return self._start().profiled(inputs, named_inputs, rewritten=False)[0]

        return self._unless_shadowed("graph_for", graph_for)

    @property
    def prepare(self) -> Any:
        """`prepare(*inputs, **named)` compiles now, for such a call or else for made-up inputs of the declared shapes.

        It changes no state, draws no random number and writes no input.
        """
        return self._unless_shadowed("prepare", functools.partial(_prepare, self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.fsl` file: the graph and its weights as they are now, and the code for the calls made so far."""
        with files.writing(path) as stream:
            write(self, stream)

    def export_onnx(
        self, path: str | os.PathLike[str], example_inputs: Any, opset: int | None = None, dynamic: Dynamic = None
    ) -> None:
        """Write the model as ONNX. `dynamic` names the axes that may vary, by input name or position: {"x": {0: "n"}}.

        `example_inputs` are a tuple, or a dictionary by name. Those that are not tensors become constants.
        """
        if not isinstance(path, (str, os.PathLike)):
            raise FuselineError(f"a model is exported to a path, not to {type(path).__name__}")
        with whole_imports(), reporting_memory():
            from fuseline.export import write_onnx
            from fuseline.runtime.extended import trace_for_export

            graph, output_names = trace_for_export(self._start(), example_inputs, dynamic)
            write_onnx(graph, path, opset, output_names)

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _start(self) -> Runner:
        if self._runner is None:
            with compiling():
                runner = self._runner or self._read()
                # The runner first: a thread that finds none takes the function for one that never compiles.
                self._set(_runner=runner, _function=runner.function, _read=None)
        assert self._runner is not None
        return self._runner

    def _plain_arrays(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> list[Any] | None:
        """None unless the source is unread, and the arguments are plain tensors, as a stored whole call takes them."""
        names = [port.name for port in self._inputs[len(inputs) :]]
        given = [*inputs, *map(named_inputs.get, names)]
        has_torch = any(map(is_torch_tensor, given))
        if self._runner or named_inputs.keys() != set(names) or (has_torch and surrounding_autocast()):
            return None
        arrays: list[Any] = [from_torch(value) if is_torch_tensor(value) else value for value in given]
        is_graph = self._graph_metadata is not None
        return arrays if all(type(x) is np.ndarray and (is_graph or x.flags.c_contiguous) for x in arrays) else None

    def _call_stored(self, inputs: tuple[Any, ...], named_inputs: dict[str, Any]) -> Any:
        """None unless a stored whole call takes the arguments."""
        function = self._function
        if (arrays := self._plain_arrays(inputs, named_inputs)) is None:
            return None
        if (found := function.run(arrays) or function.run(arrays := list(map(row_major, arrays)))) is None:
            function.prepare(arrays)
            found = function.run(arrays)
        has_torch = any(map(is_torch_tensor, (*inputs, *named_inputs.values())))
        return found and (to_tensors(found[1]) if has_torch else found[1])

    def _unless_shadowed(self, name: str, ours: Any) -> Any:
        """A module's own attribute, if it has one. Such a module is always read at once, so it has a runner."""
        return self._runner.attribute(name, self) if self._runner and name in self._runner.names() else ours

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in Model.__annotations__:
            raise AttributeError(name)
        return self._start().attribute(name, self)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._start().assign(name, value):
            super().__setattr__(name, value)

    def __getitem__(self, key: int | str) -> Any:
        """A member of a `Sequential`, a `ModuleList` or a `ModuleDict`."""
        return self._start().member(key)

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self._start().names()]

    def __repr__(self) -> str:
        return f"<Fuseline model of {self._runner or 'stored code'}>"


# The rest of the package reaches a model through these functions. As methods they would hide a module's own names.


def model_of(runner: Runner) -> Model:
    model = Model(runner.session, runner.inputs, runner.outputs, lambda: runner)
    model._set(_function=runner.function, _runner=runner)
    return model


def _prepare(model: Model, /, *inputs: Any, **named_inputs: Any) -> None:
    function = model._function
    with whole_imports(), reporting_memory():
        if not inputs and not named_inputs:
            if not function.link_stored():
                model._start().prepare_unprompted(ports_of(model))
            return
        arrays = model._plain_arrays(inputs, named_inputs)
        if arrays is None or not function.prepare(list(map(row_major, arrays))):
            model._start().prepare(inputs, named_inputs)


def compile_ahead(model: Model) -> None:
    """Do now what the first call would do first, if that can be told without one. It never fails."""
    try:
        if not model._function.link_stored(most=1) and model._runner:
            with whole_imports():
                model._runner.compile_ahead()
    except Exception as error:  # A real call that meets the same trouble reports it.
        log.write("guards", f"not compiled ahead, because {error}")


def session_of(model: Model) -> Session:
    return model._session


def inputs_of(model: Model) -> tuple[Port, ...]:
    return model._inputs


def outputs_of(model: Model) -> tuple[Port, ...]:
    return model._outputs


def route_of(model: Model, route: str, make_tracer: Callable[[Lower], Tracer]) -> Function:
    """The function for one way of running the whole model in place. Its source is read only if that must compile."""
    if route not in model._routes:
        weak = weakref.proxy(model)  # A cycle would keep the weights until the next collection.
        tracer = make_tracer(lambda inputs: weak._start().lower(inputs))
        model._routes.setdefault(route, Function(model._session, tracer, route=route))
    return model._routes[route]


def source_of(model: Model) -> Source:
    """Its graph and weights as they are now. A model that started from stored code reads them for this."""
    return model._start().source()


def metadata_of(model: Model) -> Mapping[str, str]:
    return source_of(model).metadata if model._graph_metadata is None else model._graph_metadata


def ports_of(model: Model) -> list[Port]:
    """The inputs, with those that a module's `forward` has a default for made optional."""
    from fuseline.formats.program import ModuleSource

    source = source_of(model)
    forward = source.root.script_class.methods.get("forward") if isinstance(source, ModuleSource) else None
    defaults = forward.defaults if forward else {}
    return [replace(port, containers=("optional",)) if port.name in defaults else port for port in model._inputs]


def output_ports(model: Model) -> tuple[Port, ...]:
    """A module's one result may be a tuple, whose members are then the outputs."""
    if len(outputs_of(model)) == 1 and outputs_of(model)[0].dtype is None:
        result = source_of(model).graph.outputs[0].type
        if isinstance(result, TupleType):
            return tuple(Port(f"output{place}") for place in range(len(result.elements)))
    return outputs_of(model)


def primitives_of(model: Model, examples: Any, dynamic: Dynamic) -> Graph:
    """The graph that `export_onnx` would write, still as primitives."""
    return model._start().trace(examples, dynamic)[0]


def write(model: Model, stream: BinaryIO, source: Source | None = None) -> None:
    """Write the model as a `.fsl` file. `source` stands in for its own, and must be what it was loaded from."""
    with whole_imports(), reporting_memory():
        from fuseline.runtime.extended import what_load_needs

        runner, session = model._start(), model._session
        whole_calls = runner.whole_call_keys() if source is None else session.code.whole_calls
        source = source or runner.source()
        file.write(stream, source, session.code.everything(), whole_calls, session, **what_load_needs(source, session))


def to_bytes(model: Model) -> bytes:
    stream = io.BytesIO()
    write(model, stream)
    return stream.getvalue()
