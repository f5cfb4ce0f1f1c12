"""Operators on bytes. Each dequantises its operands, does what its float twin does, and quantises the result."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ops.composites import arithmetic, pooling
from fuseline.ops.composites.normalization import softmax
from fuseline.ops.composites.quantization import centred, dequantize, quantize
from fuseline.ops.microsoft.define import in_channels_last, microsoft
from fuseline.ops.microsoft.normalization import EPSILON, embed_layer_norm
from fuseline.ops.onnx import quantization, windows
from fuseline.ops.onnx.define import Ints
from fuseline.ops.onnx.movement import concat, flatten
from fuseline.ops.onnx.quantization import per_tensor, require_quantized, require_scales, rescaled, spread
from fuseline.trace import Tensor
from fuseline.trace.movement import align

microsoft("QuantizeLinear")(quantization.quantize)
microsoft("DequantizeLinear")(quantization.dequantize)


def _real(x: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    if scale is None:
        raise OperandError("a quantised input has no scale")
    require_quantized(x.dtype, zero)
    require_scales(scale)
    return dequantize(x, per_tensor("scale", scale), None if zero is None else per_tensor("zero point", zero))


def _stored(y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    """`y` quantised to the dtype of the input `like`."""
    require_quantized(like.dtype, zero)
    require_scales(scale)
    zero = t.constant(0, like.dtype) if zero is None else per_tensor("output's zero point", zero)
    return quantize(y, per_tensor("output's scale", scale), zero)


def _define_binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @microsoft(name)
    def binary(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        return _stored(function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a)


_define_binary("QLinearAdd", lambda a, b: a + b)
_define_binary("QLinearMul", lambda a, b: a * b)


@microsoft("QLinearSigmoid")
def sigmoid(x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return _stored(t.sigmoid(_real(x, x_scale, x_zero)), scale, zero, x)


@microsoft("QLinearLeakyRelu")
def leaky_relu(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None, *, alpha: float = 0.01
) -> Tensor:
    return _stored(arithmetic.leaky_relu(_real(x, x_scale, x_zero), alpha), scale, zero, x)


@microsoft("QLinearSoftmax")
def quantized_softmax(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor, *, own_opset: int, axis: int = -1
) -> Tensor:
    """`own_opset` is the file's attribute `opset`. Before 13, a softmax spans all the axes from `axis` on."""
    real = _real(x, x_scale, x_zero)
    y = softmax(real, axis=x.axis(axis)) if own_opset >= 13 else softmax(flatten(real, axis=x.axis(axis)), axis=1)
    return _stored(t.reshape(y, x.shape), scale, zero, x)


@microsoft("QLinearWhere")
def where(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    choices = _real(x, x_scale, x_zero), _real(y, y_scale, y_zero)
    return t.where(condition, *(_stored(choice, scale, zero, x) for choice in choices))


@microsoft("QLinearConcat")
def quantized_concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise OperandError("each part must come with its scale and its zero point")
    parts = map(_real, inputs[::3], inputs[1::3], inputs[2::3])
    return concat(*(_stored(part, scale, zero, inputs[0]) for part in parts), axis=axis)


@microsoft("QLinearGlobalAveragePool")
def global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    y = in_channels_last(windows.global_average_pool, _real(x, x_scale, x_zero), channels_last)
    return _stored(y, scale, zero, x)


@microsoft("QLinearAveragePool")
def average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    def pool(image: Tensor) -> Tensor:
        window = windows.window_of(
            image.shape[2:],
            kernel_shape=kernel_shape,
            strides=strides,
            pads=pads,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
        )
        if count_include_pad:  # Unlike AveragePool, this counts the overhang of ceil mode too.
            return windows.pooled(pooling.sum_pool, image, window) / math.prod(kernel_shape)
        return windows.pooled(partial(pooling.average_pool, count_padding=False), image, window)

    return _stored(in_channels_last(pool, _real(x, x_scale, x_zero), channels_last), scale, zero, x)


@microsoft("QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """`c` is int32, in the units of the sums. Without a `scale` and `zero`, the result is float32."""
    if a.rank != 2 or b.rank != 2:
        raise OperandError(f"the operands must be matrices, but have shapes {a.shape} and {b.shape}")
    if (scale is None) != (zero is None):
        raise OperandError("the output's scale and zero point must be given together")
    require_quantized(a.dtype, a_zero)
    require_quantized(b.dtype, b_zero)
    require_scales(a_scale, b_scale)
    a, b = t.swap_axes(a, 0, 1) if transA else a, t.swap_axes(b, 0, 1) if transB else b
    sums = centred(a, per_tensor("zero point of A", a_zero)) @ centred(b, spread("zero point of B", b_zero, b, 1))
    sums = sums if c is None else sums + align(c, sums.shape)
    y = rescaled(sums, alpha * per_tensor("scale of A", a_scale) * spread("scale of B", b_scale, b, 1))
    return y if scale is None or zero is None else _stored(y, scale, zero, zero)


@microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    *parameters: Tensor | None,
    epsilon: float = EPSILON,
) -> tuple[Tensor, ...]:
    """`parameters` are the scales of the five weights, and then their zero points."""
    if len(parameters) != 10:
        raise OperandError(f"it takes 5 scales and 5 zero points, but has {len(parameters)} in all")
    weights = zip((words, positions, segments, gamma, beta), parameters[:5], parameters[5:], strict=True)
    operands: list[Any] = [None if x is None else _real(x, scale, zero) for x, scale, zero in weights]
    operands.append(mask)
    return embed_layer_norm(ids, segment_ids, *operands, epsilon=epsilon)[:2]
