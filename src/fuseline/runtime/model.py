"""What `fuseline.load` and `fuseline.compile` return."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fuseline.errors import FuselineError, UnsupportedError
from fuseline.runtime.saved import file

if TYPE_CHECKING:
    from fuseline.formats.source import Port, Source
    from fuseline.ir.graph import Graph
    from fuseline.runtime.export import Dynamic
    from fuseline.runtime.session import Session, Stats
    from fuseline.runtime.shelf import Compiled


class Model:
    """A callable model. It is compiled on its first call, and is safe to call from many threads.

    NumPy in gives NumPy out, and torch in gives torch out. One result comes bare, and several as a tuple.
    """

    def __init__(self, session: Session, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._session = session
        self._inputs, self._outputs = tuple(inputs), tuple(outputs)

    @property
    def stats(self) -> Stats:
        return self._session.stats

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.fsl` file: the graph and its weights as they are now, and the code for the calls made so far."""
        file.save(path, *self._to_save(), self._session)

    def export_onnx(
        self, path: str | os.PathLike[str], example_inputs: Any, opset: int | None = None, dynamic: Dynamic = None
    ) -> None:
        """Write the model as ONNX. `dynamic` names the axes that may vary, by input name or position: {"x": {0: "n"}}.

        `example_inputs` are a tuple, or a dictionary by name. Those that are not tensors become constants.
        """
        from fuseline.export import write_onnx

        if not isinstance(path, (str, os.PathLike)):
            raise FuselineError(f"a model is exported to a path, not to {type(path).__name__}")
        graph, output_names = self._to_export(example_inputs, dynamic)
        write_onnx(graph, path, opset, output_names)

    def _to_export(self, examples: Any, dynamic: Dynamic) -> tuple[Graph, list[str]]:
        raise UnsupportedError("this kind of model cannot be exported")

    def __reduce__(self) -> tuple[Any, ...]:
        from fuseline.runtime.loading import load

        return load, (self._to_bytes(), self._session.requested_threads, None, self._session.strict)

    def _to_bytes(self) -> bytes:
        stream = io.BytesIO()
        file.write(stream, *self._to_save(), self._session)
        return stream.getvalue()

    def _to_save(self) -> tuple[Source, list[Compiled]]:
        raise UnsupportedError("this kind of model cannot be saved")


def source_of(model: Model) -> Source:
    """Its graph and weights as they are now. A model that started from stored code reads them for this."""
    return model._to_save()[0]


def ports_of(model: Model) -> list[Port]:
    """The inputs, with those that a module's `forward` has a default for made optional."""
    from fuseline.formats.program import ModuleSource

    source = source_of(model)
    forward = source.root.script_class.methods.get("forward") if isinstance(source, ModuleSource) else None
    defaults = forward.defaults if forward else {}
    return [replace(port, containers=("optional",)) if port.name in defaults else port for port in model._inputs]


def primitives_of(model: Model, examples: Any, dynamic: Dynamic) -> Graph:
    """The graph that `export_onnx` would write, still as primitives."""
    return model._to_export(examples, dynamic)[0]
