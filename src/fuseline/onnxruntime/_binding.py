"""`IOBinding`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline.errors import FuselineError
from fuseline.onnxruntime._bound_call import call_in_place
from fuseline.onnxruntime._devices import require_cpu
from fuseline.onnxruntime._errors import Refused, translate
from fuseline.onnxruntime._values import OrtValue, array_at, describe
from fuseline.prims.define import Array
from fuseline.runtime.model import Model


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._input_names = dict.fromkeys(argument.name for argument in session.get_inputs())
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Array | None] = {}
        self._results: list[Array] = []
        self._refused: set[str] = set()

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names and all(x.name != name for x in self._session.get_overridable_initializers()):
            raise Refused(f"there is no input '{name}': the model takes {', '.join(map(repr, self._input_names))}")
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.numpy())

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise Refused(f"output '{name}' is given memory, so it needs an element_type and a shape")
        else:
            self._outputs[name] = array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result) for result in self._results]

    def get_outputs_as_ortvaluevector(self) -> list[OrtValue]:
        return self.get_outputs()

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [result.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """The CPU has nothing to wait for."""

    def run(self, model: Model, run: Callable[[list[str], dict[str, Any]], list[Array]]) -> None:
        """For the session. If the model cannot work in place, what `run(output_names, feed)` gives is copied."""
        if not self._outputs:
            raise Refused("no output is bound: call bind_output for at least one")
        try:
            if (results := call_in_place(model, self._inputs, self._outputs, self._refused)) is not None:
                self._results = results
                return
            results = run(list(self._outputs), self._inputs)
        except FuselineError as error:
            raise Refused(*translate(error).args) from None
        for place, (name, target) in enumerate(self._outputs.items()):
            if target is None:
                continue
            if (target.shape, target.dtype) != (results[place].shape, results[place].dtype):
                raise Refused(f"output '{name}' is {describe(results[place])}, but is bound to {describe(target)}")
            np.copyto(target, results[place])
            results[place] = target
        self._results = results
