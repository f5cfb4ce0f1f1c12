"""Fully connected layers, and Tile."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape
from fuseline.ops.onnx.define import onnx, size_of
from fuseline.trace import Tensor


def matrix_shape(shape: Shape, axis: int) -> tuple[Dim, Dim]:
    """The products of the sizes before `axis`, and from it on."""
    axis = t.normalize_axis(axis, len(shape))
    return dims.product(shape[:axis]), dims.product(shape[axis:])


def _connect(x: Tensor, matrix: Tensor, bias: Tensor, axis: int) -> Tensor:
    rows = t.reshape(x, [*x.shape[: x.axis(axis)], matrix_shape(x.shape, axis)[1]])
    return rows @ matrix + t.reshape(bias, [matrix.shape[1]])


@onnx("caffe2::FC")
def fully_connected(x: Tensor, weight: Tensor, bias: Tensor, *, axis: int = 1, axis_w: int = 1) -> Tensor:
    return _connect(x, t.swap_axes(t.reshape(weight, matrix_shape(weight.shape, axis_w)), 0, 1), bias, axis)


@onnx("caffe2::FCTransposed")
def fully_connected_transposed(x: Tensor, weight: Tensor, bias: Tensor, *, axis: int = 1, axis_w: int = 1) -> Tensor:
    return _connect(x, t.reshape(weight, matrix_shape(weight.shape, axis_w)), bias, axis)


@onnx("caffe2::Tile")
def tile(
    x: Tensor, count: Tensor | None = None, along: Tensor | None = None, *, tiles: int = 1, axis: int = 0
) -> Tensor:
    """Copies of `x`, joined along one axis. The inputs `count` and `along` override the attributes."""
    copies = tiles if count is None else size_of(count)
    axis = x.axis(axis if along is None else t.to_ints(along)[0])
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = t.broadcast_to(t.unsqueeze(x, axis), [*before, copies, size, *after])
    return t.reshape(spread, [*before, copies * size, *after])
