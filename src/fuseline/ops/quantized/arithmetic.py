"""Arithmetic, activations, averages and norms of quantised tensors."""

from __future__ import annotations

from functools import partial

import numpy as np

from fuseline import trace as t
from fuseline.ir.objects import Item
from fuseline.ir.quantized import QuantizedTensor
from fuseline.ir.types import FLOAT32
from fuseline.ops.composites.quantization import centred, quantize
from fuseline.ops.quantized.define import (
    checked,
    from_floats,
    parameters,
    quantized,
    through_floats,
    to_floats,
    to_steps,
)
from fuseline.ops.script.define import aten, concrete
from fuseline.trace import views
from fuseline.trace.numbers import to_tensor

_AVERAGES = "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d mean"


def _stored(x: Item, y: Item) -> Item:
    """`x` after a write of `y`, which has the same scale and zero point."""
    aten("copy_", x.int_repr, y.int_repr)
    t.current().sees_strides = True  # The strides decide which other tensors a write reaches.
    return x


@quantized("clamp aten::clamp")
def clamp(x: Item, min: Item = None, max: Item = None) -> Item:
    values = checked(x).int_repr.content
    scale, zero = parameters(x.scale, x.zero_point, values.dtype)
    for bound, limit in (min, t.maximum), (max, t.minimum):
        if bound is not None:
            values = limit(values, to_steps(to_tensor(bound, FLOAT32), scale, zero))
    return x._replace(int_repr=views.wrap(values, x.int_repr.strides))


@quantized("aten::hardtanh")
def hardtanh(x: Item, min_val: Item = -1, max_val: Item = 1) -> Item:
    return clamp(x, min_val, max_val)


@quantized("relu6 aten::relu6")
def relu6(x: Item, inplace: bool = False) -> Item:
    return _stored(x, clamp(x, 0, 6)) if inplace else clamp(x, 0, 6)


quantized("aten::relu")(lambda x: clamp(x, 0))
quantized("aten::relu_")(lambda x: _stored(x, clamp(x, 0)))
quantized("aten::relu6_")(lambda x: relu6(x, inplace=True))
quantized("aten::hardtanh_")(lambda x, *bounds: _stored(x, hardtanh(x, *bounds)))


def _add_number(x: Item, number: float) -> Item:
    """The zero point moves. Where that would leave the dtype's range, the scale grows."""
    dtype, scale = x.int_repr.dtype, concrete(x.scale)
    least, most, zero = np.iinfo(dtype).min, np.iinfo(dtype).max, concrete(x.zero_point) - round(number / scale)
    if least <= zero <= most:
        return QuantizedTensor(aten("clone", x.int_repr), scale, zero, None)
    growth = (max(most, zero) - min(least, zero)) / (most - least)
    y = (t.cast(x.int_repr, FLOAT32) - zero) * scale
    return from_floats(y, scale * growth, least if zero < least else most, dtype)


def _multiply_by_number(x: Item, number: float) -> Item:
    """The scale changes, and a negative number mirrors the integers."""
    if number == 0:
        return QuantizedTensor(aten("zeros_like", x.int_repr), 1.0, 0, None)
    limits, scale = np.iinfo(x.int_repr.dtype), concrete(x.scale) * abs(number)
    if number > 0:
        return QuantizedTensor(aten("clone", x.int_repr), scale, x.zero_point, None)
    return QuantizedTensor(aten("bitwise_not", x.int_repr), scale, limits.max + limits.min - x.zero_point, None)


def _binary(name: str, relu: bool, a: Item, b: Item, scale: Item = None, zero_point: Item = None) -> Item:
    if scale is not None:
        y = aten(name, to_floats(checked(a)), to_floats(checked(b)))
        return from_floats(aten("relu", y) if relu else y, scale, zero_point, a.int_repr.dtype)
    x, number = (a, b) if type(a) is QuantizedTensor else (b, a)
    y = (_add_number if name == "add" else _multiply_by_number)(checked(x), concrete(number))
    return clamp(y, 0) if relu else y


for _name in "add", "mul":
    quantized(f"{_name} {_name}_scalar")(partial(_binary, _name, False))
    quantized(f"{_name}_relu {_name}_scalar_relu")(partial(_binary, _name, True))
quantized("matmul")(partial(_binary, "matmul", False))


def _average(name: str, x: Item, *args: Item, **kwargs: Item) -> Item:
    """In steps of the scale, where sums are exact and so a tie is seen to be one.

    PyTorch rounds with the zero point added, except in the vector loop of a pool over channels that lie last.
    """
    values = checked(x).int_repr
    _, zero = parameters(x.scale, x.zero_point, values.dtype)
    y, one = aten(name, t.cast(centred(values.content, zero), FLOAT32), *args, **kwargs).content, t.constant(1.0)
    in_vectors = name == "avg_pool2d" and values.rank == 4 and values.strides[1] == 1 and values.shape[1] % 8 == 0
    return x._replace(int_repr=views.wrap((quantize if in_vectors else to_steps)(y, one, zero)))


def _at_same_scale(name: str, x: Item, *args: Item, **kwargs: Item) -> Item:
    return through_floats(name, checked(x), x.scale, x.zero_point, *args, **kwargs)


def _squash(name: str, low: int, x: Item) -> Item:
    """The result's 256 levels cover the function's range, from `low` to 1."""
    return through_floats(name, x, (1 - low) / 256, np.iinfo(x.int_repr.dtype).min - 128 * low)


def _scale_last(name: str, x: Item, *args: Item) -> Item:
    return through_floats(name, x, *args[-2:], *args[:-2])


for _name in (*_AVERAGES.split(), "upsample_bilinear2d"):
    quantized(f"aten::{_name}")(partial(_average, _name))
for _name in "leaky_relu", "gelu":
    quantized(f"aten::{_name}")(partial(_at_same_scale, _name))
for _name, _low in ("sigmoid", 0), ("hardsigmoid", 0), ("tanh", -1):
    quantized(f"aten::{_name}")(partial(_squash, _name, _low))
for _name in "hardswish", "sigmoid", "softmax", "layer_norm", "group_norm":
    quantized(_name)(partial(_scale_last, _name))
for _name in "elu", "celu":
    quantized(_name)(partial(through_floats, _name))
quantized("aten::leaky_relu_")(lambda x, *slope: _stored(x, _at_same_scale("leaky_relu", x, *slope)))
quantized("leaky_relu")(lambda x, slope, inplace, scale, zero: through_floats("leaky_relu", x, scale, zero, slope))


@quantized("instance_norm")
def instance_norm(x: Item, weight: Item, bias: Item, eps: float, scale: Item, zero_point: Item) -> Item:
    return through_floats("group_norm", x, scale, zero_point, x.int_repr.shape[1], weight, bias, eps)


@quantized("batch_norm batch_norm1d batch_norm2d batch_norm3d")
def batch_norm(x: Item, weight: Item, bias: Item, mean: Item, var: Item, eps: float, scale: Item, zero: Item) -> Item:
    return through_floats("batch_norm", x, scale, zero, weight, bias, mean, var, False, 0.0, eps, False)


quantized("batch_norm_relu batch_norm1d_relu batch_norm2d_relu batch_norm3d_relu")(
    lambda *args: clamp(batch_norm(*args), 0)
)
