"""An ONNX model in memory, as its weights and the protobuf without them. This imports none of the compiler."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from fuseline.errors import FormatError, UnsupportedError
from fuseline.formats.onnx.messages import protos
from fuseline.formats.onnx.tensors import TensorReader
from fuseline.formats.onnx.wire import parse_model
from fuseline.ir.registry import NEWEST_OPSET

_NO_WEIGHTS = protos.TensorProto.INT64, protos.TensorProto.BOOL, protos.TensorProto.STRING
_TENSOR, _TENSORS = protos.AttributeProto.TENSOR, protos.AttributeProto.TENSORS
_SPARSE, _GRAPH = protos.AttributeProto.SPARSE_TENSOR, protos.AttributeProto.GRAPH
_HOLD_TENSORS = frozenset((_TENSOR, _TENSORS, _SPARSE, _GRAPH))


class ParsedModel:
    """It needs its files no more. `arrays` are the tensors that may be weights, and all that are large or external."""

    def __init__(
        self, file: BinaryIO, folders: Sequence[Path], in_memory: Mapping[str, bytes] | None = None, threads: int = 1
    ) -> None:
        self.proto = model = parse_model(file)
        if not model.HasField("graph"):
            raise FormatError("it has no graph: it is truncated, or not an ONNX model")
        if not model.opset_import:
            raise FormatError("it names no opset: it is truncated, or not a valid ONNX model")
        self.opsets = opsets_of(model.opset_import)
        reader = TensorReader(file, folders, in_memory, threads)
        tensors = (x for x in _in_model(model) if x.data_type not in _NO_WEIGHTS or x.external_data or x.data_location)
        self.arrays = reader.take_out(list(tensors))
        self.external_files = tuple(sorted(reader.external_files))

    def architecture(self) -> bytes:
        """A digest of all that decides the results, other than the values of `arrays`."""
        model, digest = self.proto, hashlib.sha256()
        digest.update(b"%d %d " % (model.ir_version, len(model.opset_import)))
        for message in (model.graph, *model.opset_import, *model.functions):
            content = message.SerializeToString()
            digest.update(b"%d:%b" % (len(content), content))
        return digest.digest()

    def metadata(self) -> dict[str, str]:
        model = self.proto
        return {entry.key: entry.value for entry in model.metadata_props} | {
            "onnx.producer_name": model.producer_name,
            "onnx.graph_name": model.graph.name,
            "onnx.domain": model.domain,
            "onnx.description": model.doc_string,
            "onnx.graph_description": model.graph.doc_string,
            "onnx.version": str(model.model_version),
        }


def domain_of(name: str) -> str:
    return "onnx" if name in ("", "ai.onnx") else name


def opsets_of(imports: Iterable[protos.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(entry.domain): entry.version for entry in imports}
    if opsets.get("onnx", 0) > NEWEST_OPSET:
        raise UnsupportedError(f"it uses opset {opsets['onnx']}, and the newest supported is {NEWEST_OPSET}")
    return opsets


def _in_model(model: protos.ModelProto) -> Iterator[protos.TensorProto]:
    yield from _in_graph(model.graph)
    for function in model.functions:
        yield from _in_attributes(function.attribute_proto)
        yield from _in_attributes(attribute for node in function.node for attribute in node.attribute)


def _in_graph(graph: protos.GraphProto) -> Iterator[protos.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _in_attributes([x for node in graph.node for x in node.attribute if x.type in _HOLD_TENSORS])


def _in_attributes(attributes: Iterable[protos.AttributeProto]) -> Iterator[protos.TensorProto]:
    """An attribute of a function's node may only refer to one of the call's."""
    for attribute in attributes:
        if attribute.ref_attr_name:
            continue
        if (kind := attribute.type) == _TENSOR:
            yield attribute.t
        elif kind == _TENSORS:
            yield from attribute.tensors
        elif kind == _SPARSE:
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        elif kind == _GRAPH:
            yield from _in_graph(attribute.g)
