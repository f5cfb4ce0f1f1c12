"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ops.composites import convolution, pooling
from fuseline.ops.composites.pooling import Window
from fuseline.ops.onnx.define import Ints, along, onnx, pick
from fuseline.trace import Tensor

_PADDINGS = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}


def _halves(totals: Sequence[Dim], extra_last: bool) -> tuple[list[Dim], list[Dim]]:
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (small, large) if extra_last else (large, small)


def window_of(
    sizes: Sequence[Dim],
    *,
    kernel_shape: Sequence[Dim],
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    """The attributes that every sliding operator has, for an input of these spatial sizes."""
    rank, auto_pad = len(sizes), pick("auto_pad", auto_pad or "NOTSET", _PADDINGS)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if not len(kernel_shape) == len(strides) == len(dilations) == len(pads) / 2 == rank > 0:
        given = f"kernel {tuple(kernel_shape)}, strides {tuple(strides)}, dilations {tuple(dilations)} and pads"
        raise OperandError(f"{given} {tuple(pads)} do not fit an input with {rank} spatial axes")
    if auto_pad == "NOTSET":
        return Window(kernel_shape, strides, dilations, pads[:rank], pads[rank:], bool(ceil_mode))
    totals = [
        dims.maximum((dims.ceil_divide(size, stride) - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
        for size, kernel, stride, dilation in zip(sizes, kernel_shape, strides, dilations, strict=True)
    ]
    before, after = _halves([0] * rank if auto_pad == "VALID" else totals, auto_pad == "SAME_UPPER")
    return Window(kernel_shape, strides, dilations, before, after, auto_pad == "VALID" and bool(ceil_mode))


def _kernel_of(weight: Tensor, stated: Ints) -> Sequence[Dim]:
    return (t.assume_shape(weight, [*weight.shape[:2], *stated]) if stated else weight).shape[2:]


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + along(t.assume_shape(t.reshape(bias, [bias.size]), y.shape[1:2]), 1, y.rank)


@onnx("Conv")
def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Ints = (), **spacing: Any
) -> Tensor:
    window = window_of(x.shape[2:], kernel_shape=_kernel_of(weight, kernel_shape), **spacing)
    return with_bias(t.conv(x, weight, window.strides, window.dilations, window.before, window.after, group), bias)


@onnx("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    auto_pad: str = "NOTSET",
    output_padding: Ints = (),
    output_shape: Ints = (),
    **spacing: Any,
) -> Tensor:
    sizes, auto_pad = x.shape[2:], pick("auto_pad", auto_pad or "NOTSET", _PADDINGS)
    window = window_of(sizes, kernel_shape=_kernel_of(weight, kernel_shape), **spacing)
    before, after, extra = window.before, window.after, output_padding or [0] * len(sizes)
    if output_shape or auto_pad.startswith("SAME"):
        wanted: Sequence[Dim] = [*output_shape[-len(sizes) :]] or [
            n * stride for n, stride in zip(sizes, window.strides, strict=True)
        ]
        whole = [
            (n - 1) * s + span + e for n, s, span, e in zip(sizes, window.strides, window.spans, extra, strict=True)
        ]
        totals = [have - want for have, want in zip(whole, wanted, strict=True)]
        before, _ = _halves([dims.maximum(total, 0) for total in totals], auto_pad == "SAME_UPPER")
        after = [total - first for total, first in zip(totals, before, strict=True)]
    after = [amount - kept for amount, kept in zip(after, extra, strict=True)]
    y = convolution.conv_transpose(x, weight, window.strides, window.dilations, before, after, group)
    return with_bias(y, bias)


def pooled(pool: Callable[[Tensor, Window], Tensor], x: Tensor, window: Window) -> Tensor:
    """`pool`, also of an input that is smaller than the window.

    onnxruntime rounds the number of strides towards zero. So an axis that is short by less than a stride gets one
    window, which overhangs, and one that is short by less than two gets none.
    """
    sizes = x.shape[2:]
    counts = window.counts(sizes)
    is_short = [t.holds(dims.less(0, count)) is False for count in counts]
    if not any(is_short):
        return pool(x, window)
    overhanging = replace(window, ceil_mode=True)
    for axis, count in enumerate(overhanging.counts(sizes)):
        if is_short[axis]:
            is_near = dims.less(0, sizes[axis]) * dims.at_most(0, count)
            t.require(is_near, "a window of {} does not fit in shape {}", tuple(window.kernel), x.shape)
            counts[axis] = t.specialize(count)
    # Whole windows of padding keep the pool valid where none of its results is wanted.
    extra = [span * (count == 0) for span, count in zip(window.spans, counts, strict=True)]
    y = pool(t.pad(x, [0] * x.rank, [0, 0, *extra], 0), overhanging)
    return t.strided_slice(y, {axis: (0, 1, count) for axis, count in enumerate(counts, 2)})


@onnx("MaxPool")
def max_pool(x: Tensor, *, outputs: int, storage_order: int = 0, **spacing: Any) -> tuple[Tensor, ...]:
    window = window_of(x.shape[2:], **spacing)
    y = pooled(pooling.max_pool, x, window)
    return (y,) if outputs == 1 else (y, pooled(partial(_max_indices, storage_order=storage_order), x, window))


def _max_indices(x: Tensor, window: Window, storage_order: int) -> Tensor:
    sizes = x.shape[2:]
    flat = t.reshape(t.iota(x.shape[0] * x.shape[1]), [*x.shape[:2], *[1] * len(sizes)])
    axes = list(zip(sizes, pooling.max_pool_coordinates(x, window), strict=True))
    for size, coordinate in reversed(axes) if storage_order else axes:
        flat = flat * size + coordinate
    return flat


@onnx("AveragePool")
def average_pool(x: Tensor, *, opset: int = 0, count_include_pad: int = 0, **spacing: Any) -> Tensor:
    window = window_of(x.shape[2:], **spacing)
    overhangs = window.counts(x.shape[2:]) != replace(window, ceil_mode=False).counts(x.shape[2:])
    if count_include_pad and overhangs and set(window.dilations) != {1}:
        raise UnsupportedError("ONNX and onnxruntime disagree on count_include_pad with both ceil_mode and dilations")
    if count_include_pad and not window.ceil_mode and opset < 19:  # Even a short input's overhang is counted.
        return t.cast(pooled(pooling.sum_pool, t.widen(x), window) / dims.product(window.kernel), x.dtype)
    return pooled(partial(pooling.average_pool, count_padding=bool(count_include_pad)), x, window)


@onnx("LpPool")
def lp_pool(x: Tensor, *, p: int = 2, **spacing: Any) -> Tensor:
    total = pooled(pooling.sum_pool, t.power(abs(t.widen(x)), p), window_of(x.shape[2:], **spacing))
    return t.cast(t.power(total, 1 / p), x.dtype)


@onnx("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return t.mean(x, range(2, x.rank), keepdims=True)


@onnx("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return t.reduce(x, "max", range(2, x.rank), keepdims=True)


@onnx("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    total = t.reduce(t.power(abs(t.widen(x)), p), "add", range(2, x.rank), keepdims=True)
    return t.cast(t.power(total, 1 / p), x.dtype)


@onnx("MaxUnpool")
def max_unpool(x: Tensor, indices: Tensor, output_shape: Tensor | None = None, **spacing: Any) -> Tensor:
    window = window_of(x.shape[2:], **spacing)
    geometry = zip(x.shape[2:], window.strides, window.spans, window.before, window.after, strict=True)
    shape = [*x.shape[:2], *((n - 1) * stride + span - low - high for n, stride, span, low, high in geometry)]
    shape = shape if output_shape is None else list(t.to_dims(output_shape))
    return t.reshape(t.scatter(t.full([dims.product(shape)], 0, x.dtype), [t.assume_shape(indices, x.shape)], x), shape)


@onnx("Col2Im")
def columns_to_image(x: Tensor, image_shape: Tensor, block_shape: Tensor, **spacing: Any) -> Tensor:
    sizes = t.to_dims(image_shape)
    return pooling.fold(x, sizes, window_of(sizes, kernel_shape=t.to_dims(block_shape), **spacing))
