"""Other forms for the convolutions that would leave most of a tile, or of a vector, idle.

Each gives the result in its form, or None if that does not suit the convolution.
"""

from __future__ import annotations

import math
from typing import Any

from fuseline import trace as t
from fuseline.cpu.depthwise import MOST_UNROLLED, fills_vectors, is_depthwise
from fuseline.ir import dims
from fuseline.ir.graph import Node
from fuseline.passes.simplifications.views import reshaped
from fuseline.trace import Tensor

_FEW_CHANNELS = 8
_FILTER_CHANNELS = 3
_MOST_FILTER_STRIDE = 2  # Pixels further apart cost more to bring together than the idle lanes do.
_FEW_GROUP_OUTPUTS = 8
_COPIES_PER_TAP = 4  # What a tile spends on a tap of one group, in elements that could be copied instead.
_MOST_HEAD_OUTPUTS = 4
_LEAST_HEAD_INPUTS = 16
_LEAST_HEAD_WIDTH = 16
_MOST_PLANES_PER_INPUT = 4  # A head's planes go through memory.


def _again(node: Node, x: Tensor, weight: Tensor, **changes: Any) -> Tensor:
    return t.emit("conv", x, weight, **node.attrs | changes)


def _padded(node: Node, x: Tensor) -> Tensor:
    return t.pad(x, (0, *node.attrs["before"], 0), (0, *node.attrs["after"], 0))


def _windows(node: Node, planes: Tensor) -> Tensor:
    """The convolution's windows over the last axes of `planes`."""
    attrs, kernel = node.attrs, node.inputs[1].shape[:-2]
    leading = (0,) * (planes.rank - len(kernel))
    return t.emit(
        "window",
        t.pad(planes, (*leading, *attrs["before"]), (*leading, *attrs["after"])),
        axes=tuple(range(len(leading), planes.rank)),
        counts=node.output.shape[1:-1],
        sizes=kernel,
        strides=attrs["strides"],
        dilations=attrs["dilations"],
    )


def _uneven_groups(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    """Small groups that no vector holds a whole number of would each take a tile, and leave most of it idle.

    With each output channel's inputs copied into planes, it is a depthwise convolution with an axis across those.
    """
    if (groups := node.attrs["groups"]) == 1:
        return None
    attrs, (*kernel, depth, channels) = node.attrs, map(dims.estimate, weight.shape)
    outputs, pixels = channels // groups, x.shape[:-1]
    if outputs >= _FEW_GROUP_OUTPUTS or fills_vectors(depth, outputs, _FEW_GROUP_OUTPUTS):
        return None
    if depth * outputs > _COPIES_PER_TAP * (math.prod(kernel) + 2):
        return None
    copies = t.emit("broadcast", reshaped(x, (*pixels, groups, 1, depth)), shape=(*pixels, groups, outputs, depth))
    planes = t.move_axis(reshaped(copies, (*pixels, channels, depth)), -1, 1)
    across = {name: (1, *attrs[name]) for name in ("strides", "dilations")}
    across |= {name: (0, *attrs[name]) for name in ("before", "after")}
    factors = t.unsqueeze(t.move_axis(weight, -2, 0), -2)
    return reshaped(_again(node, planes, factors, groups=channels, **across), node.output.shape)


def _long_depthwise(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    kernel = weight.shape[:-2]
    if not is_depthwise(node) or dims.estimate(kernel[-1]) <= MOST_UNROLLED:
        return None
    windows = t.windows(_padded(node, x), range(1, x.rank - 1), kernel, node.attrs["strides"], node.attrs["dilations"])
    total = t.reduce(
        t.move_axis(windows, x.rank - 1, -1) * t.squeeze(weight, -2), "add", range(x.rank - 1, windows.rank - 1)
    )
    return t.assume_shape(total, node.output.shape)


def _filter(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    """So few channels would leave most lanes idle, as in filtering an image or a sound. Pixels fill them instead."""
    if max(map(dims.estimate, (x.shape[-1], weight.shape[-1]))) > _FILTER_CHANNELS:
        return None
    if node.attrs["strides"][-1] > _MOST_FILTER_STRIDE:
        return None
    (*kernel, depth, channels), pixels = weight.shape, node.output.shape[1:-1]
    groups, rank, windows = node.attrs["groups"], len(kernel), _windows(node, t.move_axis(x, -1, 1))
    windows = t.emit("reshape", windows, shape=(x.shape[0], groups, 1, depth, *pixels, *kernel))
    factors = t.transpose(weight, (rank + 1, rank, *range(rank)))
    factors = t.emit("reshape", factors, shape=(groups, channels // groups, depth, *[1] * rank, *kernel))
    total = t.reduce(windows * factors, "add", (3, *range(-rank, 0)))
    return t.move_axis(t.emit("reshape", total, shape=(x.shape[0], channels, *pixels)), 1, -1)


def _head(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    """Many channels go into a few, as in the last layer of a model that makes an image or a sound.

    One product with pixels across the lanes gives a plane for each tap and output. The planes are shifted and added.
    """
    (*kernel, depth, channels), (batch, *image, _) = map(dims.estimate, weight.shape), x.shape
    pixels, taps = node.output.shape[1:-1], math.prod(kernel)
    if node.attrs["groups"] > 1 or set(node.attrs["strides"]) != {1} or dims.estimate(pixels[-1]) < _LEAST_HEAD_WIDTH:
        return None
    if channels > _MOST_HEAD_OUTPUTS or depth < max(_LEAST_HEAD_INPUTS, taps * channels / _MOST_PLANES_PER_INPUT):
        return None
    factors = reshaped(t.move_axis(weight, -1, 0), (1, channels * taps, depth))
    columns = t.move_axis(reshaped(x, (batch, dims.product(image), depth)), -1, 1)
    planes = reshaped(t.emit("matmul", factors, columns), (batch, channels, taps, *image))
    windows = t.move_axis(_windows(node, planes), 2, planes.rank - 1)
    pairs = t.emit("reshape", windows, shape=(batch, channels, *pixels, taps * taps))
    own = t.strided_slice(pairs, {pairs.rank - 1: (0, taps + 1, taps)})  # Each plane at its own tap's place.
    return t.move_axis(t.reduce(own, "add", [-1]), 1, -1)


def _pad_thin_input(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    """With real zeros around it, a whole row of taps over an image's few channels is one run of memory."""
    if node.attrs["groups"] > 1 or dims.estimate(x.shape[-1]) > _FEW_CHANNELS:
        return None
    none = (0,) * (x.rank - 2)
    if node.attrs["before"] == node.attrs["after"] == none:
        return None
    return _again(node, _padded(node, x), weight, before=none, after=none)


CONVOLUTION_FORMS = (_filter, _head, _uneven_groups, _long_depthwise, _pad_thin_input)
