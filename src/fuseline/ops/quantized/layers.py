"""Quantised linear layers, convolutions and embeddings. Packing only gathers a layer's parameters into a tuple."""

from __future__ import annotations

from functools import partial

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.objects import Item
from fuseline.ir.quantized import PackedConv, PackedLinear, QuantizedTensor
from fuseline.ir.types import FLOAT16, FLOAT32
from fuseline.ops.aten.convolution import convolution
from fuseline.ops.quantized.define import checked, from_floats, quantized, rounded_dynamically, to_floats
from fuseline.ops.script.define import aten
from fuseline.trace import Tensor, strides, views

_LARGEST_HALF = float(np.finfo(FLOAT16).max)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.rank != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise OperandError(f"a packed weight of shape {weight.shape} is not a matrix with one bias for each row")
    y = x @ t.swap_axes(weight, 0, 1)
    return y if bias is None else y + bias


def dynamic_linear(x: Tensor, packed: Item, reduce_range: bool = False) -> Tensor:
    if type(packed.weight) is QuantizedTensor:
        return _linear(rounded_dynamically(x, reduce_range), to_floats(packed.weight), packed.bias)
    weight = t.cast(t.minimum(t.maximum(packed.weight, -_LARGEST_HALF), _LARGEST_HALF), FLOAT16)
    return _linear(x, t.cast(weight, FLOAT32), packed.bias)


def _static_linear(relu: bool, x: Item, packed: Item, scale: Item, zero_point: Item) -> Item:
    y = _linear(to_floats(checked(x)), to_floats(packed.weight), packed.bias)
    return from_floats(t.maximum(y, 0) if relu else y, scale, zero_point, x.int_repr.dtype)


quantized("linear")(partial(_static_linear, False))
quantized("linear_relu")(partial(_static_linear, True))
quantized("linear_dynamic linear_dynamic_fp16")(lambda *args: views.wrap(dynamic_linear(*args)))
quantized("linear_relu_dynamic linear_relu_dynamic_fp16")(lambda *args: aten("relu", dynamic_linear(*args)))
quantized("linear_prepack linear_prepack_fp16", computes=False)(lambda weight, bias=None: PackedLinear(weight, bias))


def _convolve(rank: int, transposed: bool, relu: bool, x: Item, packed: Item, scale: Item, zero_point: Item) -> Item:
    image, weight = to_floats(checked(x)), to_floats(packed.weight)
    if rank == 1 and weight.rank == 4:  # It was stored as a 2-D convolution of height 1.
        weight = t.reshape(weight, [*weight.shape[:2], weight.shape[3]])
    if not image.rank == weight.rank == rank + 2:
        raise OperandError(f"the input and the weight must have {rank + 2} axes, not {image.rank} and {weight.rank}")
    stride, padding, dilation, extra = (list(sizes[-rank:]) for sizes in packed[2:6])
    y = convolution(image, weight, packed.bias, stride, padding, dilation, transposed, extra, packed.groups)
    y = views.wrap(t.maximum(y, 0) if relu else y, strides.dense(y.shape, (0, *range(2, y.rank), 1)))
    return from_floats(y, scale, zero_point, x.int_repr.dtype)


@quantized("conv_transpose1d_prepack conv_transpose2d_prepack conv_transpose3d_prepack", computes=False)
def pack_transposed(
    weight: Item, bias: Item, stride: Item, padding: Item, output_padding: Item, dilation: Item, groups: int
) -> Item:
    return PackedConv(weight, bias, *map(tuple, (stride, padding, dilation, output_padding)), groups)


@quantized("conv_prepack conv1d_prepack conv2d_prepack conv3d_prepack", computes=False)
def pack_convolution(weight: Item, bias: Item, stride: Item, padding: Item, dilation: Item, groups: int) -> Item:
    return pack_transposed(weight, bias, stride, padding, [0] * len(stride), dilation, groups)


for _rank in 1, 2, 3:
    quantized(f"conv{_rank}d")(partial(_convolve, _rank, False, False))
    quantized(f"conv{_rank}d_relu")(partial(_convolve, _rank, False, True))
    quantized(f"conv_transpose{_rank}d")(partial(_convolve, _rank, True, False))


@quantized("embedding_byte")
def embedding(packed: Item, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    """Rows are picked first, so the table stays in bytes."""
    table = checked(packed.weight, per_tensor=False)
    columns = (t.cast(vector, FLOAT32)[:, None] for vector in (table.scale, table.zero_point))
    rows, scale, zero = (aten("embedding", part, indices) for part in (table.int_repr, *columns))
    return views.wrap((t.cast(rows, FLOAT32) - zero) * scale)
