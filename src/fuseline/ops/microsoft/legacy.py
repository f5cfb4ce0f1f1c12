"""Operators of older files: those that ONNX has dropped, and those that onnxruntime had before ONNX did."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ops.composites import arithmetic
from fuseline.ops.microsoft.define import microsoft
from fuseline.ops.microsoft.layers import fused_matmul
from fuseline.ops.onnx import constants, images, indexing, movement
from fuseline.ops.onnx.define import Ints, along, onnx
from fuseline.trace import Tensor

microsoft("ExpandDims")(lambda x, axis: movement.unsqueeze(x, axis))
microsoft("GatherND")(indexing.gather_nd)
microsoft("GridSample")(images.grid_sample)
microsoft("TransposeMatMul")(fused_matmul)
microsoft("Trilu")(movement.trilu)
onnx("DynamicSlice")(movement.slice_by_inputs)


@microsoft("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor | None = None) -> Tensor:
    return constants.arange(start, limit, t.constant(1, start.dtype) if delta is None else delta)


@onnx("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@onnx("Scale")
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@onnx("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return t.tanh(x * beta) * alpha


@onnx("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return arithmetic.softplus(x * beta) * alpha


@onnx("ImageScaler")
def image_scaler(x: Tensor, *, bias: Sequence[float], scale: float = 1.0) -> Tensor:
    return x * scale + along(t.assume_shape(t.constant(bias, x.dtype), x.shape[1:2]), 1, x.rank)


@onnx("Crop")
def crop(x: Tensor, *, border: Ints, scale: Ints = ()) -> Tensor:
    """`border` is left, top, right and bottom. `scale` is a height and a width, which take the last two's place."""
    if x.rank != 4 or len(border) != 4 or len(scale) not in (0, 2):
        raise OperandError("it takes an image of rank 4, a border of 4 sizes, and a scale of 2 or none")
    left, top, right, bottom = border
    sizes = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for axis, start, size in zip((2, 3), (top, left), sizes, strict=True):
        fits = dims.at_most(0, dims.minimum(start, size)) * dims.at_most(start + size, x.shape[axis])
        t.require(fits, "the crop does not fit in shape {}", x.shape)
        x = t.narrow(x, axis, start, size)
    return x
