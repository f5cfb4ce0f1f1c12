"""Convolution, padding, and images cut into columns."""

from __future__ import annotations

from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Ignored, Ints, Scalar, Sizes, per_axis
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.dtypes import convert
from fuseline.ops.composites import pooling
from fuseline.ops.composites.convolution import conv_transpose
from fuseline.ops.composites.padding import pad_with_mode
from fuseline.trace import Tensor

_DECLARED: dict[str, Any] = {"layout": layouts.convolution, "stand_ins": {"bias": None}}
_PADDING_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@aten("convolution", "_convolution", **_DECLARED)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Sizes | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    *_: Ignored,
    **__: Ignored,
) -> Tensor:
    if x.rank == weight.rank - 1:
        return convolution(x[None], weight, bias, stride, padding, dilation, transposed, output_padding, groups)[0]
    rank = weight.rank - 2
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    if padding == "same":
        reach = [(size - 1) * step for size, step in zip(weight.shape[2:], dilation, strict=True)]
        before, after = [amount // 2 for amount in reach], [amount - amount // 2 for amount in reach]
    elif isinstance(padding, str) and padding != "valid":
        raise OperandError(f"padding must be 'same', 'valid' or sizes, not '{padding}'")
    else:
        before = after = per_axis([0] if isinstance(padding, str) else padding, rank)
    if transposed:
        after = [amount - extra for amount, extra in zip(after, per_axis(output_padding, rank), strict=True)]
    if x.dtype != weight.dtype or (bias is not None and bias.dtype != x.dtype):
        raise OperandError(f"the weight and the bias must have the input's dtype, which is {x.dtype}")
    y = (conv_transpose if transposed else t.conv)(t.widen(x), t.widen(weight), stride, dilation, before, after, groups)
    return t.cast(y if bias is None else y + t.reshape(t.widen(bias), [y.shape[1], *[1] * rank]), x.dtype)


@aten("conv1d", "conv2d", "conv3d", "_convolution_mode", **_DECLARED)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints | None = None,
    padding: Sizes | str = "valid",
    dilation: Ints | None = None,
    groups: int = 1,
) -> Tensor:
    return convolution(x, weight, bias, stride or [1], padding, dilation or [1], False, [0], groups)


@aten("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", **_DECLARED)
def conv_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints | None = None,
    padding: Sizes | None = None,
    output_padding: Sizes | None = None,
    groups: int = 1,
    dilation: Ints | None = None,
) -> Tensor:
    return convolution(
        x, weight, bias, stride or [1], padding or [0], dilation or [1], True, output_padding or [0], groups
    )


@aten("pad", layout=layouts.padded, linear=True)
def pad_(x: Tensor, pad: Sizes, mode: str = "constant", value: Scalar | None = None) -> Tensor:
    """`pad` has two amounts for each of the last axes, the innermost first."""
    if len(pad) % 2 or len(pad) > 2 * x.rank or mode not in _PADDING_MODES:
        raise OperandError(f"cannot pad shape {x.shape} by {pad} in mode '{mode}'")
    unpadded: list[Dim] = [0] * (x.rank - len(pad) // 2)
    before, after = unpadded + pad[0::2][::-1], unpadded + pad[1::2][::-1]
    if mode in ("constant", "circular"):
        return pad_with_mode(x, before, after, _PADDING_MODES[mode], convert(0 if value is None else value, x.dtype))
    # A negative amount crops after the other side is padded.
    grown = ([dims.maximum(amount, 0) for amount in side] for side in (before, after))
    crops = [[dims.minimum(amount, 0) for amount in side] for side in (before, after)]
    return t.pad(pad_with_mode(x, next(grown), next(grown), _PADDING_MODES[mode]), crops[0], crops[1])


@aten("constant_pad_nd", layout=layouts.image, linear=True)
def constant_pad(x: Tensor, pad: Sizes, value: Scalar = 0) -> Tensor:
    return pad_(x, pad, "constant", value)


@aten("_pad_circular", linear=True)
def circular_pad(x: Tensor, pad: Sizes) -> Tensor:
    return pad_(x, pad, "circular")


@aten("reflection_pad1d", "reflection_pad2d", "reflection_pad3d", layout=layouts.image, linear=True)
def reflection_pad(x: Tensor, padding: Sizes) -> Tensor:
    return pad_(x, padding, "reflect")


@aten("replication_pad1d", "replication_pad2d", "replication_pad3d", layout=layouts.image, linear=True)
def replication_pad(x: Tensor, padding: Sizes) -> Tensor:
    return pad_(x, padding, "replicate")


def _patch(kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> pooling.Window:
    sides = per_axis(padding, 2)
    return pooling.Window(per_axis(kernel_size, 2), per_axis(stride, 2), per_axis(dilation, 2), sides, sides)


@aten("im2col", linear=True)
def im2col(x: Tensor, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    patches = pooling.slide(x, _patch(kernel_size, dilation, padding, stride))
    *batch, channels, rows, columns, height, width = patches.shape
    taps_first = t.transpose(patches, [*range(len(batch) + 1), -2, -1, -4, -3])
    return t.reshape(taps_first, [*batch, channels * height * width, rows * columns])


@aten("col2im", linear=True)
def col2im(x: Tensor, output_size: Sizes, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    window = _patch(kernel_size, dilation, padding, stride)
    y = pooling.fold(x if x.rank == 3 else x[None], per_axis(output_size, 2), window)
    return y if x.rank == 3 else y[0]
