"""`OrtValue` and `IOBinding`, over arrays in the CPU's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline.errors import FuselineError
from fuseline.ir.types import DType
from fuseline.onnxruntime._bound_call import call_in_place
from fuseline.onnxruntime._errors import Refused, translate
from fuseline.onnxruntime._metadata import tensor_type
from fuseline.ops.onnx.dtypes import code_of, dtype_of
from fuseline.prims.define import Array
from fuseline.runtime.model import Model


def _require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise Refused(f"cannot use memory on device '{device_type}': Fuseline runs on the CPU")


def _dtype(element_type: Any) -> DType:
    """A NumPy type, or the number of an ONNX one."""
    return dtype_of(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or (size and not address):
        raise Refused(f"cannot bind a tensor of {dtype} at address {address}")
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)) if size else None)


class OrtValue:
    """A tensor that shares the memory of the array that it was made from."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        return cls(np.asarray(data, order="C").view(dtype_of(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return tensor_type(self._array.dtype)

    def element_type(self) -> int:
        return code_of(self._array.dtype)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._array is not None

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._array, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        array = np.asarray(data)
        if (array.size, array.dtype) != (self._array.size, self._array.dtype):
            raise Refused(f"cannot put {_describe(array)} in a value that holds {_describe(self._array)}")
        np.copyto(self._array, array.reshape(self._array.shape))


def _describe(array: Array) -> str:
    return f"{array.dtype}{array.shape}"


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
        _require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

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
        _require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise Refused(f"output '{name}' is given memory, so it needs an element_type and a shape")
        else:
            self._outputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result) for result in self._results]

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
                raise Refused(f"output '{name}' is {_describe(results[place])}, but is bound to {_describe(target)}")
            np.copyto(target, results[place])
            results[place] = target
        self._results = results
