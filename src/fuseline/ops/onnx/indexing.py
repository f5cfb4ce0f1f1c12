"""Operators that read or write at positions that come from data."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.types import FLOAT64, FLOATS, INT64, INTEGERS, UINT64
from fuseline.ops.composites import arithmetic
from fuseline.ops.onnx.define import along, onnx, pick, size_of
from fuseline.prims.define import replace_axes
from fuseline.trace import Tensor

_REDUCTIONS = {"none": "replace", "add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "mean"}


@onnx("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    known = t.known_dims(indices) if indices.size == 1 else None
    if indices.size == 1 and x.shape[axis] == 1 and indices.dtype in INTEGERS:
        t.wrap_position((known or t.bind(indices))[0], 1)  # There is one choice, so the index needs only its check.
        picked = x
    elif known is None:
        return t.gather(x, [indices], axis)
    else:
        picked = t.strided_slice(x, {axis: (t.wrap_position(known[0], x.shape[axis]), 1, 1)})
    return t.reshape(picked, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _indices_along(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    if indices.rank != x.rank:
        raise OperandError(f"the indices have rank {indices.rank}, but the data has rank {x.rank}")
    return t.indices_along(indices, axis)


@onnx("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return t.gather(x, _indices_along(x, indices, axis))


def _scatter(x: Tensor, indices: list[Tensor], updates: Tensor, reduction: str) -> Tensor:
    picked = t.broadcast_shapes(*(index.shape for index in indices))
    updates = t.assume_shape(updates, picked + x.shape[len(indices) :])
    if reduction != "mean":
        return t.scatter(x, indices, updates, 0, pick("reduction", reduction, _REDUCTIONS))
    wide = FLOAT64 if x.dtype in FLOATS else UINT64 if x.dtype == UINT64 else INT64
    totals = t.scatter(t.cast(x, wide), indices, t.cast(updates, wide), 0, "add")
    counts = t.scatter(t.full(x.shape, 1, wide), indices, t.constant(1, wide), 0, "add")
    return t.cast(totals / counts if x.dtype in FLOATS else arithmetic.floor_divide(totals, counts), x.dtype)


@onnx("Scatter")
@onnx("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return _scatter(x, _indices_along(x, indices, axis), updates, reduction)


def _coordinates(indices: Tensor) -> list[Tensor]:
    return [indices[..., place] for place in range(t.specialize(indices.shape[-1]))]


@onnx("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    indices = t.assume_shape(indices, x.shape[:batch_dims] + indices.shape[batch_dims:])
    batches = [t.positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return t.gather(x, batches + _coordinates(indices))


@onnx("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scatter(x, _coordinates(indices), updates, reduction)


@onnx("NonZero")
def non_zero(x: Tensor) -> Tensor:
    flat = t.true_positions(x)
    if x.rank == 0:
        return t.full([0, flat.size], 0, INT64)
    rows = []
    for size in x.shape[:0:-1]:
        rows.append(t.fmod(flat, size))
        flat = flat / size
    return t.stack([flat, *reversed(rows)])


@onnx("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    condition = t.assume_shape(condition, [condition.size])
    return t.gather(t.reshape(x, [x.size]) if axis is None else x, [t.true_positions(condition)], axis or 0)


@onnx("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = size_of(t.cast(depth, INT64) if depth.dtype in FLOATS else depth)
    t.require(dims.at_most(0, count), "the depth, {}, is negative", count)
    indices = t.unsqueeze(t.cast(indices, INT64), axis)
    hot = t.equal(t.where(indices < 0, indices + count, indices), along(t.iota(count), axis, indices.rank))
    off, on = (t.reshape(values, [2])[place] for place in range(2))
    return t.where(hot, on, off)


@onnx("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    lengths = t.assume_shape(lengths, [x.shape[batch_axis]])
    steps, lengths = t.positions(x.shape[:2], time_axis), along(lengths, batch_axis, 2)
    t.require_all(lengths >= 0, "a sequence's length is negative")
    return t.gather(x, t.indices_along(t.where(steps < lengths, lengths - 1 - steps, steps), time_axis))


@onnx("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = cache.axis(axis)
    update = t.assume_shape(update, replace_axes(cache.shape, {axis: update.shape[axis]}))
    leading = update.shape[: axis + 1]
    first = 0 if starts is None else along(t.assume_shape(starts, leading[:1]), 0, axis + 1)
    slots = t.positions(leading, axis) + first
    if pick("mode", mode, {"linear": False, "circular": True}):
        slots = t.fmod(slots, cache.shape[axis])
    return t.scatter(cache, [*(t.positions(leading, other) for other in range(axis)), slots], update)
