"""Applying the `SessionOptions` that change an ONNX model itself."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import Error as ProtobufError  # type: ignore[import-untyped, unused-ignore]
from google.protobuf.message import Message
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from fuseline.errors import FuselineError
from fuseline.formats.external import data_folders
from fuseline.formats.onnx.tensors import TensorReader
from fuseline.onnxruntime._errors import translate
from fuseline.onnxruntime._options import Edits
from fuseline.onnxruntime.capi import onnxruntime_pybind11_state as state
from fuseline.ops.onnx.dtypes import dtype_of


def edit(model: str | bytes, edits: Edits, data_folder: str | None) -> bytes:
    """An ONNX model with its sizes fixed, its weights replaced, and its external data brought in."""
    own_folders = data_folders(Path(model)) if isinstance(model, str) else ()
    reader = TensorReader(folders=[Path(os.path.realpath(data_folder))] if data_folder else own_folders)
    try:
        proto = ModelProto.FromString(Path(model).read_bytes() if isinstance(model, str) else model)
        _fix_sizes(proto.graph, edits)
        _replace_weights(proto.graph, edits)
        _bring_in_external_data(proto, reader)
        return bytes(proto.SerializeToString())
    except (ProtobufError, OSError, ValueError) as error:
        raise state.Fail(f"these session options need an ONNX model under 2 GB: {error}") from None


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


def _replace_weights(graph: GraphProto, edits: Edits) -> None:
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
            weights[name].CopyFrom(numpy_helper.from_array(array, name))
        elif any(sparse.values.name == name for sparse in graph.sparse_initializer):
            raise state.Fail(f"cannot replace initializer '{name}': it is sparse")


def _bring_in_external_data(model: ModelProto, reader: TensorReader) -> None:
    for tensor in _tensors_in(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            try:
                tensor.CopyFrom(numpy_helper.from_array(reader.read(tensor), tensor.name))
            except FuselineError as error:
                raise translate(error) from None


def _tensors_in(message: Message) -> Iterator[TensorProto]:
    """At any depth: in subgraphs, functions, attributes and sparse tensors."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for member in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(member)
