"""Backward deduction: the type of an input that states none, from the layer that it feeds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias

from fuseline.ir import dims
from fuseline.ir.constants import CONSTANT
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import FLOAT32, INT32, INT64, DType, TensorType

# A size is fixed, or is "batch", "seq", or `BATCH_AND_ONE` for offsets that also mark the last bag's end.
DeclaredShape: TypeAlias = tuple[int | str, ...]
Deduced: TypeAlias = tuple[DType, DeclaredShape]
TypeOf: TypeAlias = Callable[[Value], tuple[DType, tuple[int, ...]] | None]

BATCH_AND_ONE = "batch+1"

_INDICES, _WEIGHTS, _LENGTHS = (INT64, ("seq",)), (FLOAT32, ("seq",)), (INT32, ("batch",))
_BAG: dict[int, Deduced] = {1: _INDICES, 2: (INT64, ("batch",)), 6: _WEIGHTS}
_LOOKUPS: dict[str, dict[int, Deduced]] = {
    "caffe2::SparseLengthsSum": {1: _INDICES, 2: _LENGTHS},
    "caffe2::SparseLengthsSumFused8BitRowwise": {1: _INDICES, 2: _LENGTHS},
    "caffe2::SparseLengthsWeightedSum": {1: _WEIGHTS, 2: _INDICES, 3: _LENGTHS},
    "caffe2::SparseLengthsWeightedSumFused8BitRowwise": {1: _WEIGHTS, 2: _INDICES, 3: _LENGTHS},
    "aten::embedding_bag": _BAG,
    "aten::_embedding_bag": _BAG,
    "aten::_embedding_bag_forward_only": _BAG,
}
_INCLUDE_LAST_OFFSET = 7
FULLY_CONNECTED = ("caffe2::FC", "caffe2::FCTransposed", "aten::linear", "onnx::Gemm")
_INDEX_OPERANDS = {("aten::embedding", 1), ("aten::index_select", 2), ("aten::gather", 2), ("onnx::Gather", 1)}

# These give a result of their first input's type, so what is deduced of the one holds for the other.
_KEEP_TYPE = {
    *(f"aten::{name}" for name in ("relu", "relu_", "sigmoid", "tanh", "log1p", "dropout", "clone", "contiguous")),
    *(f"onnx::{name}" for name in ("Relu", "Sigmoid", "Tanh", "Dropout", "Identity")),
}
_KEEP_DTYPE = {
    *(f"aten::{name}" for name in ("view", "reshape", "flatten", "slice", "select", "squeeze", "unsqueeze", "t")),
    *(f"onnx::{name}" for name in ("Reshape", "Flatten", "Slice", "Squeeze", "Unsqueeze")),
}


def _uses(value: Value, through: Collection[str], stopped: Collection[Node]) -> Iterator[tuple[Node, int]]:
    pending = [value]
    while pending:
        for node, position in pending.pop().uses:
            if node not in stopped:
                yield node, position
                pending += node.outputs[:1] if position == 0 and node.kind in through else ()


def as_lookup_operand(value: Value, stopped: Collection[Node] = ()) -> Deduced | None:
    """The type of `value`, if it is the indices, weights or lengths of a pooled lookup."""
    for node, position in _uses(value, _KEEP_TYPE, stopped):
        if (deduced := _LOOKUPS.get(node.kind, {}).get(position)) is not None:
            flags = [flag.node for flag in node.inputs[_INCLUDE_LAST_OFFSET:][:1]]
            has_end = any(flag and flag.kind == CONSTANT and flag.attrs.get("value") for flag in flags)
            return (deduced[0], (BATCH_AND_ONE,)) if has_end and position == 2 else deduced
    return None


def as_layer_input(
    value: Value, type_of: TypeOf, stopped: Collection[Node] = (), kinds: Collection[str] = FULLY_CONNECTED
) -> Deduced | None:
    """The type of `value`, if it feeds a fully connected layer whose weight `type_of` knows."""
    for node, position in _uses(value, _KEEP_TYPE, stopped):
        weight = type_of(node.inputs[1]) if node.kind in kinds and position == 0 and len(node.inputs) > 1 else None
        if weight is None:
            continue
        dtype, shape = weight
        axis, axis_w = node.attrs.get("axis", 1), node.attrs.get("axis_w", 1 if len(shape) > 1 else 0)
        transposed = node.kind == "caffe2::FCTransposed" or (node.kind == "onnx::Gemm" and not node.attrs.get("transB"))
        depth = dims.product(shape[:axis_w] if transposed else shape[axis_w:])
        assert isinstance(depth, int)
        return dtype, (depth, "batch") if node.attrs.get("transA") else (*[1] * (axis - 1), "batch", depth)
    return None


def bounded_shape(value: Value) -> DeclaredShape | None:
    """Which axes of an input a model's `bounds` apply to, if a pooled lookup or a Caffe2 FC shows that."""

    def stated(weight: Value) -> tuple[DType, tuple[int, ...]] | None:
        shape = weight.type.shape if isinstance(weight.type, TensorType) else None
        sizes = tuple(size for size in shape or () if isinstance(size, int))
        return (FLOAT32, sizes) if sizes == shape else None

    # The other fully connected layers also take inputs of a higher rank, whose second axis is the sequence.
    found = as_lookup_operand(value) or as_layer_input(value, stated, kinds=("caffe2::FC", "caffe2::FCTransposed"))
    return found[1] if found else None


def likely_dtype(value: Value) -> DType:
    """For a file that states none: int64 for what picks rows from a table, and otherwise float32."""
    for node, position in _uses(value, _KEEP_TYPE | _KEEP_DTYPE, ()):
        if deduced := _LOOKUPS.get(node.kind, {}).get(position):
            return deduced[0]
        if (node.kind, position) in _INDEX_OPERANDS:
            return INT64
    return FLOAT32
