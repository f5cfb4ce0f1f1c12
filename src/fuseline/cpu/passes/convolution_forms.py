"""Other forms for the convolutions that would leave most of a tile, or of a vector, idle.

The cost model picks one. No guard depends on the choice, since an image's size hardly changes it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fuseline import trace as t
from fuseline.cpu import cost
from fuseline.cpu.kernels.depthwise import MOST_UNROLLED, has_narrow_groups
from fuseline.cpu.size_classes import without_class
from fuseline.ir import dims
from fuseline.ir.graph import Node
from fuseline.passes.simplifications.views import reshaped
from fuseline.target import Target
from fuseline.trace import Tensor

_MOST_PLANES_PER_INPUT = 2  # It limits the memory that tap planes take.

Form = Callable[[Node, Tensor, Tensor], Tensor]


def form_cycles(target: Target, conv: cost.Convolution) -> dict[Form | None, float]:
    """The cost of each form that `conv` can take. None leaves it as it is."""
    is_narrow = has_narrow_groups(target, conv)
    cycles: dict[Form | None, float] = {None: (cost.across_channels if is_narrow else cost.tiled)(target, conv)}
    cycles[_filter] = cost.across_pixels(target, conv)
    if conv.groups == 1 and conv.is_padded:
        cycles[_padded_copy] = cost.padded_copy(target, conv)
    if conv.groups == 1 and set(conv.strides) == {1} and conv.outputs < conv.lanes(target):
        room = _MOST_PLANES_PER_INPUT * conv.depth
        if conv.taps * conv.channels <= room:
            cycles[_planes_of_every_tap] = cost.tap_planes(target, conv, of_every_tap=True)
        elif conv.kernel[-1] * conv.channels <= room and conv.kernel[-1] > 1:
            cycles[_planes_of_a_row_of_taps] = cost.tap_planes(target, conv, of_every_tap=False)
    if conv.groups > 1 and conv.depth == conv.outputs == 1 and conv.kernel[-1] > MOST_UNROLLED:
        cycles[_long_depthwise] = cost.across_channels(target, conv)
    elif conv.groups > 1 and not is_narrow and conv.outputs < conv.lanes(target):
        cycles[_copied_groups] = cost.copied_groups(target, conv)
    return cycles


def in_cheapest_form(node: Node, target: Target) -> Tensor | None:
    cycles = form_cycles(target, cost.Convolution.of(node, without_class))
    form = min(cycles, key=cycles.__getitem__)
    return None if form is None else form(node, *map(Tensor, node.inputs))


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


def _copied_groups(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    """Small groups that no vector holds a whole number of would each take a tile, and leave most of it idle.

    With each output channel's inputs copied into planes, it is a depthwise convolution with an axis across those.
    """
    attrs, groups, (depth, channels) = node.attrs, node.attrs["groups"], weight.shape[-2:]
    outputs, pixels = channels // groups, x.shape[:-1]
    copies = t.emit("broadcast", reshaped(x, (*pixels, groups, 1, depth)), shape=(*pixels, groups, outputs, depth))
    planes = t.move_axis(reshaped(copies, (*pixels, channels, depth)), -1, 1)
    across = {name: (1, *attrs[name]) for name in ("strides", "dilations")}
    across |= {name: (0, *attrs[name]) for name in ("before", "after")}
    factors = t.unsqueeze(t.move_axis(weight, -2, 0), -2)
    return reshaped(_again(node, planes, factors, groups=channels, **across), node.output.shape)


def _long_depthwise(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    """The depthwise kernel unrolls the last axis of taps. One that is too long becomes a sum over windows."""
    kernel = weight.shape[:-2]
    windows = t.windows(_padded(node, x), range(1, x.rank - 1), kernel, node.attrs["strides"], node.attrs["dilations"])
    total = t.reduce(
        t.move_axis(windows, x.rank - 1, -1) * t.squeeze(weight, -2), "add", range(x.rank - 1, windows.rank - 1)
    )
    return t.assume_shape(total, node.output.shape)


def _filter(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    """A few channels would leave most lanes idle, as in filtering an image or a sound. Pixels fill them instead."""
    (*kernel, depth, channels), pixels = weight.shape, node.output.shape[1:-1]
    groups, rank = node.attrs["groups"], len(kernel)
    windows = _windows(node, t.move_axis(x, -1, 1), rank)
    windows = t.emit("reshape", windows, shape=(x.shape[0], groups, 1, depth, *pixels, *kernel))
    factors = t.transpose(weight, (rank + 1, rank, *range(rank)))
    factors = t.emit("reshape", factors, shape=(groups, channels // groups, depth, *[1] * rank, *kernel))
    total = t.reduce(windows * factors, "add", (3, *range(-rank, 0)))
    return t.move_axis(t.emit("reshape", total, shape=(x.shape[0], channels, *pixels)), 1, -1)


def _add_planes(node: Node, windows: Tensor) -> Tensor:
    """The result, from windows over planes of shape (batch, output, tap, *pixel)."""
    (batch, *pixels, channels), rank = node.output.shape, len(node.output.shape)
    taps = windows.shape[2]
    pairs = t.emit("reshape", t.move_axis(windows, 2, rank), shape=(batch, channels, *pixels, taps * taps))
    own = t.strided_slice(pairs, {pairs.rank - 1: (0, taps + 1, taps)})  # Each plane at its own tap's place.
    return t.move_axis(t.reduce(own, "add", [-1]), 1, -1)


def _planes_of_every_tap(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    """For many channels that go into a few, as in the last layer of a model that makes an image or a sound.

    One product, with pixels across the lanes, makes a plane for each tap of each output.
    """
    (*kernel, depth, channels), (batch, *image, _) = weight.shape, x.shape
    factors = reshaped(t.move_axis(weight, -1, 0), (1, channels * dims.product(kernel), depth))
    columns = t.move_axis(reshaped(x, (batch, dims.product(image), depth)), -1, 1)
    planes = reshaped(t.emit("matmul", factors, columns), (batch, channels, dims.product(kernel), *image))
    return _add_planes(node, _windows(node, planes, len(kernel)))


def _planes_of_a_row_of_taps(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    """The same for the taps along the last axis, from a convolution along the others."""
    *others, taps, depth, channels = weight.shape
    factors = reshaped(t.move_axis(weight, -3, -1), (*others, 1, depth, channels * taps))
    sums = _again(node, x, factors, **{side: (*node.attrs[side][:-1], 0) for side in ("before", "after")})
    planes = reshaped(t.move_axis(sums, -1, 1), (x.shape[0], channels, taps, *sums.shape[1:-1]))
    return _add_planes(node, _windows(node, planes, 1))


def _padded_copy(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    """With real zeros around the image, a whole row of taps is one run of memory, and needs one pointer."""
    none = (0,) * (x.rank - 2)
    return _again(node, _padded(node, x), weight, before=none, after=none)
