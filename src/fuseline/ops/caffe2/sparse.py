"""Pooled lookups: the rows that `indices` pick, summed in runs whose sizes are `lengths`."""

from __future__ import annotations

import functools
import operator

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.types import FLOAT32, INT64, INTEGERS, UINT8, UINT32
from fuseline.ops.aten.embedding import embedding, embedding_bag
from fuseline.ops.onnx.define import onnx
from fuseline.trace import Tensor

_TRAILER = 8  # A fused row ends in its float32 scale and bias.


def _pool(rows: Tensor, weights: Tensor | None, indices: Tensor, lengths: Tensor) -> Tensor:
    """Half-precision rows give float32 sums."""
    if (indices.rank, lengths.rank) != (1, 1) or lengths.dtype not in INTEGERS:
        raise OperandError(f"indices and lengths must be vectors of integers, but are {indices} and {lengths}")
    count, lengths = indices.size, t.cast(lengths, INT64)
    t.require_all(lengths >= 0, "lengths must not be negative")
    t.require_all(t.equal(t.reduce(lengths, "add"), count), "lengths must add up to the number of indices")
    table, starts = t.reshape(t.widen(rows), [count, dims.product(rows.shape[1:])]), t.scan(lengths, "add", 0) - lengths
    sums = embedding_bag(table, t.iota(count), starts, per_sample_weights=weights)[0]
    return t.reshape(sums, [lengths.size, *rows.shape[1:]])


def _float_at(table: Tensor, column: int, indices: Tensor) -> Tensor:
    """The little-endian float32 that starts at a column of each row that is picked."""
    parts = (t.cast(embedding(table[:, column + byte], indices), UINT32) << 8 * byte for byte in range(4))
    return t.bitcast(functools.reduce(operator.or_, parts), FLOAT32)[..., None]


def _dequantized(table: Tensor, indices: Tensor) -> Tensor:
    if table.dtype != UINT8 or table.rank != 2:
        raise OperandError(f"a fused table must be a matrix of uint8, but is {table}")
    t.require(dims.less(_TRAILER, table.shape[1]), "a row of {} bytes holds no data before its scale", table.shape[1])
    codes = t.cast(embedding(table[:, :-_TRAILER], indices), FLOAT32)
    return codes * _float_at(table, -_TRAILER, indices) + _float_at(table, -_TRAILER // 2, indices)


@onnx("caffe2::SparseLengthsSum")
def pooled(table: Tensor, indices: Tensor, lengths: Tensor) -> Tensor:
    return _pool(embedding(table, indices), None, indices, lengths)


@onnx("caffe2::SparseLengthsWeightedSum")
def weighted(table: Tensor, weights: Tensor, indices: Tensor, lengths: Tensor) -> Tensor:
    return _pool(embedding(table, indices), weights, indices, lengths)


@onnx("caffe2::SparseLengthsSumFused8BitRowwise")
def fused_pooled(table: Tensor, indices: Tensor, lengths: Tensor) -> Tensor:
    return _pool(_dequantized(table, indices), None, indices, lengths)


@onnx("caffe2::SparseLengthsWeightedSumFused8BitRowwise")
def fused_weighted(table: Tensor, weights: Tensor, indices: Tensor, lengths: Tensor) -> Tensor:
    return _pool(_dequantized(table, indices), weights, indices, lengths)
