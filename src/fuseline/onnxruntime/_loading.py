"""Loading a model as its `SessionOptions` ask."""

from __future__ import annotations

import os
from pathlib import Path

from fuseline.errors import FuselineError
from fuseline.formats.source import Port
from fuseline.ir.types import TupleType
from fuseline.onnxruntime._errors import translate
from fuseline.onnxruntime._options import Edits, SessionOptions
from fuseline.onnxruntime.capi import onnxruntime_pybind11_state as state
from fuseline.runtime.loading import load
from fuseline.runtime.model import Model, source_of


def open_model(model: str | bytes, options: SessionOptions) -> Model:
    if isinstance(model, str) and not os.path.exists(model):
        raise state.NoSuchFile(f"cannot load '{model}': the file doesn't exist")
    if options._entries.get("session.disable_cpu_ep_fallback") == "1":
        raise state.Fail("session.disable_cpu_ep_fallback forbids running on the CPU, which is the only provider")
    if options._edits or options.optimized_model_filepath:
        model = _edit(model, options._edits)
    try:
        loaded = load(model, threads=options.intra_op_num_threads if options.intra_op_num_threads > 0 else None)
    except FuselineError as error:
        raise translate(error) from None
    if options.optimized_model_filepath and isinstance(model, bytes):
        try:  # Callers load this file next time, so it must exist. Fuseline has no use for a rewritten one.
            Path(options.optimized_model_filepath).write_bytes(model)
        except OSError as error:
            raise state.Fail(f"cannot write '{options.optimized_model_filepath}': {error.strerror}") from None
    return loaded


def output_ports(model: Model) -> tuple[Port, ...]:
    """A module's one result may be a tuple, whose members are then the outputs."""
    if len(model._outputs) == 1 and model._outputs[0].dtype is None:
        result = source_of(model).graph.outputs[0].type
        if isinstance(result, TupleType):
            return tuple(Port(f"output{place}") for place in range(len(result.elements)))
    return model._outputs


def _edit(model: str | bytes, edits: Edits) -> bytes:
    """An ONNX model with its sizes fixed, its weights replaced, and its external data brought in."""
    import onnx
    from google.protobuf.message import Error as ProtobufError  # type: ignore[import-untyped, unused-ignore]

    try:
        proto = onnx.load_model_from_string(Path(model).read_bytes() if isinstance(model, str) else model)
        for info in (*proto.graph.input, *proto.graph.output):
            for size in info.type.tensor_type.shape.dim:
                fixed = edits.sizes_by_name.get(size.dim_param, edits.sizes_by_denotation.get(size.denotation.lower()))
                if fixed is not None and not size.HasField("dim_value"):
                    size.dim_value = fixed
        for tensor in proto.graph.initializer:
            if tensor.name in edits.weights:
                tensor.CopyFrom(onnx.numpy_helper.from_array(edits.weights[tensor.name], tensor.name))
        if isinstance(model, str):
            onnx.load_external_data_for_model(proto, os.path.dirname(model))
        return bytes(proto.SerializeToString())
    except (ProtobufError, OSError, ValueError, onnx.checker.ValidationError) as error:
        raise state.Fail(
            f"size overrides, added initializers and optimized_model_filepath need an ONNX model under 2 GB: {error}"
        ) from None
