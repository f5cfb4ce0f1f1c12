"""Other forms for the convolutions that would leave most of a tile, or of a vector, idle.

Each gives the result in its form, or None if that does not suit the convolution.
"""

from __future__ import annotations

import math
from typing import Any

from fuseline import trace as t
from fuseline.cpu.kernels.depthwise import MOST_UNROLLED, fills_vectors, is_depthwise
from fuseline.ir import dims
from fuseline.ir.graph import Node
from fuseline.passes.simplifications.views import reshaped
from fuseline.trace import Tensor

_FEW_CHANNELS = 8
_NARROW_CHANNELS = 32
_MANY_TAPS = 7
_FILTER_CHANNELS = 3
_MOST_FILTER_STRIDE = 2  # Pixels further apart cost more to bring together than the idle lanes do.
_FEW_GROUP_OUTPUTS = 8
_COPIES_PER_TAP = 4  # What a tile spends on a tap of one group, in elements that could be copied instead.
_MOST_HEAD_OUTPUTS = 4
_LEAST_HEAD_INPUTS = 16
_LEAST_HEAD_WIDTH = 16
_MOST_PLANES_PER_INPUT = 2  # A head's planes go through memory.


def _again(node: Node, x: Tensor, weight: Tensor, **changes: Any) -> Tensor:
    return t.emit("conv", x, weight, **node.attrs | changes)


def _padded(node: Node, x: Tensor) -> Tensor:
    return t.pad(x, (0, *node.attrs["before"], 0), (0, *node.attrs["after"], 0))


def _windows(node: Node, planes: Tensor, rank: int) -> Tensor:
    """The convolution's windows along its last `rank` axes, over those of `planes`."""
    attrs = {name: node.attrs[name][-rank:] for name in ("strides", "dilations", "before", "after")}
    leading = (0,) * (planes.rank - rank)
    return t.emit(
        "window",
        t.pad(planes, (*leading, *attrs.pop("before")), (*leading, *attrs.pop("after"))),
        axes=tuple(range(len(leading), planes.rank)),
        counts=node.output.shape[-1 - rank : -1],
        sizes=node.inputs[1].shape[-2 - rank : -2],
        **attrs,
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
    groups, rank = node.attrs["groups"], len(kernel)
    windows = _windows(node, t.move_axis(x, -1, 1), rank)
    windows = t.emit("reshape", windows, shape=(x.shape[0], groups, 1, depth, *pixels, *kernel))
    factors = t.transpose(weight, (rank + 1, rank, *range(rank)))
    factors = t.emit("reshape", factors, shape=(groups, channels // groups, depth, *[1] * rank, *kernel))
    total = t.reduce(windows * factors, "add", (3, *range(-rank, 0)))
    return t.move_axis(t.emit("reshape", total, shape=(x.shape[0], channels, *pixels)), 1, -1)


def _head(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    """Many channels go into a few, as in the last layer of a model that makes an image or a sound.

    Each tap of each output gets a plane of its own, which fills the lanes. The planes are then shifted and added.
    """
    (*kernel, depth, channels), (batch, *pixels, _) = map(dims.estimate, weight.shape), node.output.shape
    if node.attrs["groups"] > 1 or set(node.attrs["strides"]) != {1} or dims.estimate(pixels[-1]) < _LEAST_HEAD_WIDTH:
        return None
    if channels > _MOST_HEAD_OUTPUTS or depth < max(_LEAST_HEAD_INPUTS, kernel[-1] * channels / _MOST_PLANES_PER_INPUT):
        return None
    if math.prod(kernel) * channels <= _MOST_PLANES_PER_INPUT * depth:
        windows = _windows(node, _planes_of_every_tap(x, weight), len(kernel))
    else:
        windows = _windows(node, _planes_of_a_row_of_taps(node, x, weight), 1)
    taps = windows.shape[2]
    pairs = t.emit("reshape", t.move_axis(windows, 2, x.rank), shape=(batch, channels, *pixels, taps * taps))
    own = t.strided_slice(pairs, {pairs.rank - 1: (0, taps + 1, taps)})  # Each plane at its own tap's place.
    return t.move_axis(t.reduce(own, "add", [-1]), 1, -1)


def _planes_of_every_tap(x: Tensor, weight: Tensor) -> Tensor:
    """As (batch, output, tap, *pixel), from one product with pixels across the lanes."""
    (*kernel, depth, channels), (batch, *image, _) = weight.shape, x.shape
    factors = reshaped(t.move_axis(weight, -1, 0), (1, channels * dims.product(kernel), depth))
    columns = t.move_axis(reshaped(x, (batch, dims.product(image), depth)), -1, 1)
    return reshaped(t.emit("matmul", factors, columns), (batch, channels, dims.product(kernel), *image))


def _planes_of_a_row_of_taps(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    """The same for the taps along the last axis, from a convolution along the others."""
    *others, taps, depth, channels = weight.shape
    factors = reshaped(t.move_axis(weight, -3, -1), (*others, 1, depth, channels * taps))
    sums = _again(node, x, factors, **{side: (*node.attrs[side][:-1], 0) for side in ("before", "after")})
    return reshaped(t.move_axis(sums, -1, 1), (x.shape[0], channels, taps, *sums.shape[1:-1]))


def _pad_thin_input(node: Node, x: Tensor, weight: Tensor) -> Tensor | None:
    """With real zeros around it, a whole row of taps over an image's few channels is one run of memory.

    With few outputs as well, finding each tap's source would take about as long as multiplying it.
    """
    attrs, (*kernel, depth, channels) = node.attrs, map(dims.estimate, weight.shape)
    is_narrow = max(depth, channels) <= _NARROW_CHANNELS and math.prod(kernel) >= _MANY_TAPS
    is_dense = set(attrs["strides"]) == {attrs["dilations"][-1]} == {1}
    if attrs["groups"] > 1 or not (depth <= _FEW_CHANNELS or (is_narrow and is_dense)):
        return None
    none = (0,) * (x.rank - 2)
    if attrs["before"] == attrs["after"] == none:
        return None
    return _again(node, _padded(node, x), weight, before=none, after=none)


# The most particular first. `_head` and `_uneven_groups` leave convolutions, which the forms after them may take.
CONVOLUTION_FORMS = (_filter, _head, _uneven_groups, _long_depthwise, _pad_thin_input)
