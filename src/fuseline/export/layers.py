"""Contractions, pools and the composites that ONNX has an operator for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fuseline import trace as t
from fuseline.export.define import Site, are_static, made_by, op, ops, reshaped, translates
from fuseline.ir.dims import Shape
from fuseline.ir.types import FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, TensorType
from fuseline.ops.composites.recurrent import reorder_gates
from fuseline.prims.movement import Sizes
from fuseline.trace import Tensor


@translates("matmul")
def matmul(site: Site, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in FLOATS or a.dtype.itemsize >= 4:
        return site.op("MatMul", a, b)
    return t.cast(t.cast(a, INT32) @ t.cast(b, INT32), a.dtype)


@translates("conv")
def conv(
    site: Site, x: Tensor, weight: Tensor, strides: Sizes, dilations: Sizes, before: Shape, after: Shape, groups: int
) -> Tensor:
    dtype, (batch, *counts, channels) = x.dtype, site.node.output.shape
    x, weight = t.move_axis(x, -1, 1), t.transpose(weight, [-1, -2, *range(x.rank - 2)])
    if not are_static(*before, *after):
        x = t.emit("pad", x, t.constant(0, dtype), before=(0, 0, *before), after=(0, 0, *after))
        before = after = (0,) * len(counts)
    attrs = {"strides": strides, "dilations": dilations, "pads": before + after, "kernel_shape": weight.shape[2:]}
    if dtype not in FLOATS:
        return _integer_conv(site, x, weight, groups, attrs)
    return t.move_axis(op("Conv", dtype, [batch, channels, *counts], x, weight, group=groups, **attrs), 1, -1)


def _integer_conv(site: Site, x: Tensor, weight: Tensor, groups: int, attrs: dict[str, Any]) -> Tensor:
    """ONNX convolves only floats and bytes, so other integers go through a matrix product."""
    rank, shape = x.rank - 2, site.node.output.shape
    padded = t.pad(x, [0, 0, *attrs["pads"][:rank]], [0, 0, *attrs["pads"][rank:]])
    taps = t.windows(padded, range(2, x.rank), weight.shape[2:], attrs["strides"], attrs["dilations"])
    depth = weight.size // shape[-1]
    rows = reshaped(t.move_axis(taps, 1, rank + 1), [*shape[:-1], groups, 1, depth])
    return reshaped(rows @ t.swap_axes(reshaped(weight, [groups, shape[-1] // groups, depth]), 1, 2), shape)


def as_pool(site: Site, x: Tensor, combine: str, axes: Sizes) -> Tensor | None:
    """The maximum or sum over sliding windows, as a pooling operator."""
    crop = made_by(x, "slice")
    window = made_by(Tensor(crop.inputs[0]) if crop else x, "window")
    if window is None or combine not in ("max", "add") or x.dtype not in (FLOAT16, FLOAT32):
        return None
    image, kernel, dilations = Tensor(window.inputs[0]), window.attrs["sizes"], window.attrs["dilations"]
    within = tuple(axis for axis in range(image.rank, x.rank) if x.shape[axis] != 1)
    if tuple(axes) != within or window.attrs["axes"] != tuple(range(2, image.rank)) or image.rank > 5:
        return None
    if not are_static(*kernel) or x.shape[image.rank :] != kernel:
        return None
    attrs = {"kernel_shape": kernel, "strides": window.attrs["strides"]}
    if set(dilations) != {1}:
        if site.opset < (10 if combine == "max" else 19):
            return None
        attrs["dilations"] = dilations
    pad = made_by(image, "pad")
    if pad and Tensor(pad.inputs[1]).array == (-math.inf if combine == "max" else 0):
        before, after = pad.attrs["before"], pad.attrs["after"]
        amounts = before[2:] + after[2:]
        fits = are_static(*amounts) and all(amount < size for amount, size in zip(amounts, kernel * 2, strict=True))
        if fits and before[:2] == after[:2] == (0, 0):
            image, attrs["pads"] = Tensor(pad.inputs[0]), amounts
    shape = window.output.shape[: image.rank]
    if combine == "max":
        y = op("MaxPool", x.dtype, shape, image, **attrs)
    else:
        y = op("AveragePool", x.dtype, shape, image, count_include_pad=1, **attrs) * math.prod(kernel)
    if crop:
        y = t.emit("slice", y, **{name: sizes[: image.rank] for name, sizes in crop.attrs.items()})
    return reshaped(y, site.node.output.shape)


def _define_softmax(name: str, onnx_name: str) -> None:
    @translates(name)
    def softmax(site: Site, x: Tensor, axis: int) -> Tensor:
        if site.opset >= 13:
            return site.op(onnx_name, x, axis=axis)
        x = t.move_axis(x, axis, -1)  # The older operator spans every axis from its own on.
        return t.move_axis(op(onnx_name, x.dtype, x.shape, x, axis=x.rank - 1), -1, axis)


_define_softmax("softmax", "Softmax")
_define_softmax("log_softmax", "LogSoftmax")


@translates("gelu")
def gelu(site: Site, x: Tensor, approximate: bool) -> Tensor | None:
    return site.op("Gelu", x, approximate="tanh" if approximate else "none") if site.opset >= 20 else None


@translates("layer_norm")
def layer_norm(site: Site, x: Tensor, *affine: Tensor, axis: int, epsilon: float) -> Tensor | None:
    if site.opset < 17 or any(part.rank > x.rank - axis for part in affine):
        return None
    parts = [t.broadcast_to(t.cast(part, x.dtype), x.shape[axis:]) for part in affine or [t.constant(1.0)]]
    return site.op("LayerNormalization", x, *parts, axis=axis, epsilon=float(epsilon))


def _recurrent(
    name: str, operands: Sequence[Tensor], order: Sequence[int], reverse: bool, **attrs: Any
) -> list[Tensor] | None:
    count = 2 if name == "LSTM" else 1
    x, states, lengths = operands[0], operands[1 : 1 + count], operands[5 + count :]
    if x.dtype == FLOAT64 or not are_static(states[0].shape[1]):  # Runtimes have these operators only in float32.
        return None
    weight, recurrence, bias, recurrent_bias = (reorder_gates(part, order) for part in operands[1 + count : 5 + count])
    parameters = [part[None] for part in (weight, recurrence, t.concat([bias, recurrent_bias], 0))]
    state = (1, x.shape[1], states[0].shape[1])
    types = [TensorType(x.dtype, (x.shape[0], *state)), *[TensorType(x.dtype, state)] * count]
    given = t.cast(lengths[0], INT32) if lengths else None
    attrs |= {"hidden_size": state[2], "direction": "reverse" if reverse else "forward"}
    y, *last = ops(name, types, x, *parameters, given, *(reshaped(part, (1, *part.shape)) for part in states), **attrs)
    last = [reshaped(part, state[1:]) for part in last]
    if lengths:  # onnxruntime zeroes the state of an empty sequence.
        last = [t.where(lengths[0][:, None] > 0, new, old) for new, old in zip(last, states, strict=True)]
    return [reshaped(y, (x.shape[0], *state[1:])), *last]


@translates("rnn")
def rnn(site: Site, *operands: Tensor, reverse: bool, activation: str) -> list[Tensor] | None:
    return _recurrent("RNN", operands, [0], reverse, activations=[activation.title()])


@translates("gru")
def gru(site: Site, *operands: Tensor, reverse: bool, linear_before_reset: bool) -> list[Tensor] | None:
    return _recurrent("GRU", operands, [1, 0, 2], reverse, linear_before_reset=int(linear_before_reset))


@translates("lstm")
def lstm(site: Site, *operands: Tensor, reverse: bool) -> list[Tensor] | None:
    return _recurrent("LSTM", operands, [0, 3, 1, 2], reverse)
