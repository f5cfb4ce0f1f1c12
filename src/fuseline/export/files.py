"""Saving a model: checked first, and then put in place whole."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import GraphProto, TensorProto, checker, helper, numpy_helper, shape_inference

from fuseline.errors import FormatError, UnsupportedError
from fuseline.ops.onnx.dtypes import code_of
from fuseline.prims.define import Array

LARGEST_FILE = 2**31 - 2**20  # Protobuf's limit, less room for the weights' names and shapes.
_SMALLEST_EXTERNAL = 1024  # Bytes. Shape inference must be able to read axes and sizes.
_ALIGNMENT = 4096  # Lets a runtime map the weights.
_FIRST_IR_WITH_CONSTANT_WEIGHTS = 4


def save(graph: GraphProto, weights: Mapping[str, Array], opset: int, destination: str | os.PathLike[str]) -> None:
    path, imports = Path(destination), [helper.make_opsetid("", opset)]
    version = max(helper.find_min_ir_version_for(imports), _FIRST_IR_WITH_CONSTANT_WEIGHTS)
    model = helper.make_model(graph, opset_imports=imports, ir_version=version, producer_name="fuseline")
    external = model.ByteSize() + sum(array.nbytes for array in weights.values()) > LARGEST_FILE
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".fuseline-") as folder:
            draft, data = Path(folder, path.name), Path(folder, f"{path.name}.data")
            for name, array in weights.items():
                apart = external and array.nbytes >= _SMALLEST_EXTERNAL
                model.graph.initializer.append(
                    _append(data, name, array) if apart else numpy_helper.from_array(array, name)
                )
            draft.write_bytes(model.SerializeToString())
            del model
            _check(draft, opset)
            if data.exists():
                data.replace(path.with_name(data.name))
            draft.replace(path)
    except OSError as error:
        raise FormatError(f"cannot write '{path}': {error.strerror or error}") from None


def _append(data: Path, name: str, array: Array) -> TensorProto:
    with data.open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        file.write(np.ascontiguousarray(array).view(np.uint8).data)
    tensor = TensorProto(
        name=name, dims=array.shape, data_type=code_of(array.dtype), data_location=TensorProto.EXTERNAL
    )
    for key, value in ("location", data.name), ("offset", offset), ("length", array.nbytes):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _check(draft: Path, opset: int) -> None:
    try:
        checker.check_model(draft, full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        raise UnsupportedError(f"the model cannot be written in opset {opset}: {str(error).strip()}") from None
