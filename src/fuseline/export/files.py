"""Saving a model: checked first, and then put in place whole."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, checker, helper, numpy_helper, shape_inference

from fuseline import files
from fuseline.errors import FormatError, UnsupportedError
from fuseline.formats.external import data_folders
from fuseline.ir.onnx_dtypes import code_of
from fuseline.prims.define import Array

LARGEST_FILE = 2**31 - 2**20  # Protobuf's limit, less room for the weights' names and shapes.
_SMALLEST_EXTERNAL = 1024  # Bytes. Shape inference must be able to read axes and sizes.
_ALIGNMENT = 4096  # Lets a runtime map the weights.
_FIRST_IR_WITH_CONSTANT_WEIGHTS = 4


def save(graph: GraphProto, weights: Mapping[str, Array], opset: int, path: str | os.PathLike[str]) -> None:
    imports = [helper.make_opsetid("", opset)]
    version = max(helper.find_min_ir_version_for(imports), _FIRST_IR_WITH_CONSTANT_WEIGHTS)
    model = helper.make_model(graph, opset_imports=imports, ir_version=version, producer_name="fuseline")
    large = {name: array for name, array in weights.items() if array.nbytes >= _SMALLEST_EXTERNAL}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items() if name not in large)
    _check(model, large, opset)
    if large and model.ByteSize() + sum(array.nbytes for array in large.values()) > LARGEST_FILE:
        with files.reporting_failure(path):
            _save_with_external_data(model, large, Path(path))
        return
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in large.items())
    with files.writing(path) as file:
        file.write(model.SerializeToString())


def _check(model: ModelProto, large: Mapping[str, Array], opset: int) -> None:
    """The large weights are declared as inputs, since the checker needs only their types."""
    outline = ModelProto.FromString(model.SerializeToString())
    outline.graph.input.extend(helper.make_tensor_value_info(n, code_of(x.dtype), x.shape) for n, x in large.items())
    try:
        checker.check_model(outline, full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        raise UnsupportedError(f"the model cannot be written in opset {opset}: {str(error).strip()}") from None


def _save_with_external_data(model: ModelProto, large: Mapping[str, Array], path: Path) -> None:
    """Two files cannot be replaced at once, so a data file is never replaced while the model on disk names it.

    Over an old pair, the new one is written twice: with its data under a spare name, and then under the usual one.
    """
    target, folders = files.destination(path), data_folders(path)
    data = target.with_name(f"{target.name}.data")
    real_data, alias = files.destination(data), folders[0] / data.name
    if not real_data.is_relative_to(target.parent):
        raise FormatError(f"cannot write '{data}': it links out of the model's folder, where no runtime would read it")
    if os.path.lexists(alias) and Path(os.path.realpath(alias)) != real_data:
        raise FormatError(f"cannot write '{path}': its data goes to '{data}', but '{alias}' is another file. Move it")
    if not (target.exists() and data.exists()):
        _write_pair(model, large, path, data, like=data if data.exists() else target)
        return
    spare = target.with_name(f"{target.name}.{os.urandom(8).hex()}.data")
    try:
        _write_pair(model, large, path, spare, like=data)
        _write_pair(model, large, path, data, like=data)
    finally:
        with suppress(OSError):
            if not _refers_to(target, spare):
                for folder in folders:
                    (folder / spare.name).unlink(missing_ok=True)


def _refers_to(model: Path, data: Path) -> bool:
    """Whether a model's file holds the name of `data`, which is too random to be there by chance."""
    return os.fsencode(data.name) in model.read_bytes()


def _write_pair(model: ModelProto, large: Mapping[str, Array], path: Path, data: Path, like: Path) -> None:
    """The data first, with the permissions of `like`, and then the model that names it."""
    model = ModelProto.FromString(model.SerializeToString())
    with files.writing(data, like) as file:
        for name, array in large.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor = model.graph.initializer.add(
                name=name, dims=array.shape, data_type=code_of(array.dtype), data_location=TensorProto.EXTERNAL
            )
            for key, value in ("location", data.name), ("offset", file.tell()), ("length", array.nbytes):
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array).view(np.uint8).data)
    alias = path.with_name(data.name)
    if not os.path.lexists(alias):  # `path` is a link into another folder, and a runtime looks beside the link.
        alias.symlink_to(os.path.relpath(data, os.path.realpath(alias.parent)))
    with files.writing(path) as file:
        file.write(model.SerializeToString())
