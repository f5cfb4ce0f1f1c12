"""Applying the `SessionOptions` that change an ONNX model itself."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import Error as ProtobufError  # type: ignore[import-untyped, unused-ignore]
from google.protobuf.message import Message
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from fuseline import files
from fuseline.formats.external import data_folders
from fuseline.formats.onnx.functions import define_operators
from fuseline.formats.onnx.parsed import ParsedModel
from fuseline.formats.onnx.reader import read_onnx
from fuseline.formats.onnx.tensors import TensorReader
from fuseline.formats.source import Source
from fuseline.ir.onnx_dtypes import dtype_of
from fuseline.onnxruntime._options import Edits
from fuseline.onnxruntime.capi import onnxruntime_pybind11_state as state
from fuseline.prims.define import Array


class EditedModel:
    """An ONNX model with its sizes fixed and its weights replaced. Those stay out of it, as it may hold only 2 GB."""

    def __init__(self, model: str | bytes, edits: Edits, data_folder: str | None) -> None:
        own_folders = data_folders(Path(model)) if isinstance(model, str) else ()
        self._folders = [Path(os.path.realpath(data_folder))] if data_folder else own_folders
        try:
            self._proto = ModelProto.FromString(Path(model).read_bytes() if isinstance(model, str) else model)
        except (ProtobufError, OSError) as error:
            raise state.InvalidProtobuf(f"these session options need an ONNX model: {error}") from None
        _fix_sizes(self._proto.graph, edits)
        self._in_memory = edits.external_files | _replace_weights(self._proto.graph, edits)

    def source(self) -> Source:
        source = read_onnx(ParsedModel(io.BytesIO(self._proto.SerializeToString()), self._folders, self._in_memory))
        define_operators(source.graph)
        return source

    def save(self, path: str) -> None:
        """As one file, with the external data brought in."""
        reader = TensorReader(None, self._folders, self._in_memory)
        for tensor in _tensors_in(self._proto):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(reader.read(tensor), tensor.name))
        try:
            data = self._proto.SerializeToString()
        except (ProtobufError, ValueError) as error:
            raise state.Fail(f"optimized_model_filepath needs a model under 2 GB: {error}") from None
        with files.writing(path) as file:
            file.write(data)


def _fix_sizes(graph: GraphProto, edits: Edits) -> None:
    """An override that matches nothing is ignored, as in onnxruntime, where one set of options serves many models."""
    for is_input, infos in (True, graph.input), (False, graph.output):
        for info in infos:
            for axis, size in enumerate(info.type.tensor_type.shape.dim):
                keys = (edits.sizes_by_name, size.dim_param), (edits.sizes_by_denotation, size.denotation.lower())
                wanted = {sizes[key] for sizes, key in keys if key and key in sizes}
                if size.HasField("dim_value") and size.dim_value >= 0:
                    wanted.add(size.dim_value)
                if len(wanted) == 1:
                    size.dim_value = wanted.pop()
                elif wanted and is_input:
                    raise state.InvalidArgument(
                        f"a free dimension override conflicts: axis {axis} of '{info.name}' has sizes {sorted(wanted)}"
                    )


def _replace_weights(graph: GraphProto, edits: Edits) -> dict[str, bytes]:
    """Gives the new weights' bytes, by their locations."""
    in_memory: dict[str, bytes] = {}
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:  # onnxruntime takes a constant for an initializer.
        if node.op_type == "Constant" and node.output:
            weights.update((node.output[0], x.t) for x in node.attribute if x.name == "value")
    for name, array in edits.external_weights.items():
        if name not in weights:
            raise state.Fail(f"cannot replace initializer '{name}': the model's main graph has none of that name")
        if array.shape != (shape := tuple(weights[name].dims)):
            raise state.Fail(f"cannot replace initializer '{name}': its shape is {shape}, not {array.shape}")
    for name, array in (edits.external_weights | edits.shared_weights).items():
        if name in weights:
            if array.dtype != (dtype := dtype_of(weights[name].data_type)):
                raise state.Fail(f"cannot replace initializer '{name}': it holds {dtype}, not {array.dtype}")
            _store_outside(weights[name], array, name, in_memory)
        elif any(sparse.values.name == name for sparse in graph.sparse_initializer):
            raise state.Fail(f"cannot replace initializer '{name}': it is sparse")
    return in_memory


def _store_outside(tensor: TensorProto, array: Array, name: str, in_memory: dict[str, bytes]) -> None:
    tensor.CopyFrom(numpy_helper.from_array(array, name))
    if data := tensor.raw_data:
        location = f"initializer {len(in_memory)}"
        in_memory[location] = data
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location)


def _tensors_in(message: Message) -> Iterator[TensorProto]:
    """At any depth: in subgraphs, functions, attributes and sparse tensors."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for member in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(member)
