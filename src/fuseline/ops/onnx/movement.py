"""Operators that reshape, slice, join and repeat."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ops.composites.padding import pad_with_mode
from fuseline.ops.onnx.define import Ints, ints, on_host_too, onnx, pick, scalar, size_of
from fuseline.prims.define import replace_axes
from fuseline.trace import Tensor

on_host_too("Identity")(lambda x: x)


@onnx("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = list(t.to_dims(shape))
    for axis, size in enumerate([] if allowzero else sizes[: x.rank]):
        if size != x.shape[axis]:
            copies = dims.equal(size, 0)
            known = t.holds(copies)
            sizes[axis] = dims.choose(copies if known is None else int(known), x.shape[axis], size)
    inferred = [t.holds(dims.equal(size, -1)) for size in sizes]
    if None not in inferred:
        return t.reshape(x, [-1 if flag else size for flag, size in zip(inferred, sizes, strict=True)])
    # Which size is -1 is known only at run time. Fresh symbols keep what follows simple.
    asked = t.from_dims(sizes)
    rest = t.reduce(t.where(t.equal(asked, -1), 1, asked), "mul")
    settled = t.where(t.equal(asked, -1), x.size / rest, asked)
    t.require_all((settled >= 0) & (settled <= dims.LARGEST_SIZE), "a reshape's sizes are out of range")
    bound = t.bind(settled, 0, dims.LARGEST_SIZE, "size")
    return t.reshape(x, [old if flag is False else new for old, new, flag in zip(sizes, bound, inferred, strict=True)])


@onnx("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else x.axis(axis)
    return t.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@onnx("Squeeze")
def squeeze(x: Tensor, given: Tensor | None = None, *, axes: Ints | None = None) -> Tensor:
    axes = ints(axes if given is None else given)
    if not axes:
        axes = [axis for axis, size in enumerate(x.shape) if t.decide(dims.equal(size, 1))]
    return t.squeeze(x, *axes)


@onnx("Unsqueeze")
def unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: Ints = ()) -> Tensor:
    return t.unsqueeze(x, *(axes if given is None else t.to_ints(given)))


@onnx("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return t.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@onnx("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return t.broadcast_to(x, t.broadcast_shapes(x.shape, t.to_dims(shape)))


@onnx("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = t.to_dims(repeats)
    if len(counts) != x.rank:
        raise OperandError(f"there are {len(counts)} repeats for a tensor of rank {x.rank}")
    pairs = list(zip(counts, x.shape, strict=True))
    spread = t.broadcast_to(t.unsqueeze(x, *range(0, 2 * x.rank, 2)), list(itertools.chain(*pairs)))
    return t.reshape(spread, [count * size for count, size in pairs])


@onnx("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    # onnxruntime skips an empty operand whatever its other sizes, and exported models rely on that.
    kept = [part for part in parts if part.size != 0] or parts
    # An empty operand that fits needs no guard: a cache that starts empty is compiled once.
    fits = dims.product([_fits(part, kept[0], axis) for part in kept])
    if dims.hint(fits) == 0 and not t.current().guesses_sizes and not t.holds(fits):
        kept = [part for part in kept if not t.holds(dims.equal(part.size, 0))] or kept[:1]
    if dims.hint(fits) != 1 and (like := next((part for part in kept if dims.hint(part.size)), None)) is not None:
        kept = [_emptied_unless_fitting(part, like, axis) for part in kept]
    return t.concat(kept, axis)


def _fits(part: Tensor, like: Tensor, axis: int) -> Dim:
    """Whether the two agree on every axis but `axis`."""
    if part.rank != like.rank:
        return 0
    pairs = enumerate(zip(part.shape, like.shape, strict=True))
    return dims.product([dims.equal(*sizes) for place, sizes in pairs if place != like.axis(axis)])


def _emptied_unless_fitting(part: Tensor, like: Tensor, axis: int) -> Tensor:
    """For a `part` whose length comes from computed data, so that only the run can tell whether it is empty."""
    fits = _fits(part, like, axis)
    if part.rank != like.rank or dims.hint(fits) == 1 or dims.hint(length := part.shape[part.axis(axis)]) is not None:
        return part
    t.require(dims.maximum(fits, dims.equal(part.size, 0)), "cannot join shapes {} and {}", like.shape, part.shape)
    return t.reshape(part, replace_axes(like.shape, {like.axis(axis): length * fits}))


def split_by(x: Tensor, sizes: Sequence[Dim], axis: int) -> list[Tensor]:
    length = x.shape[x.axis(axis)]
    t.require(dims.equal(sum(sizes), length), "cannot split an axis of size {} into {}", length, tuple(sizes))
    starts: list[Dim] = [0, *itertools.accumulate(sizes)]
    return [t.narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@onnx("Split")
def split(
    x: Tensor,
    given: Tensor | None = None,
    *,
    outputs: int,
    axis: int = 0,
    split: Ints = (),
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    sizes, length = list(split if given is None else t.to_dims(given)), x.shape[x.axis(axis)]
    if not sizes and num_outputs is None:
        sizes = [length // outputs] * outputs
    elif not sizes:
        chunk = dims.ceil_divide(length, outputs)
        sizes = [dims.minimum(chunk, dims.maximum(length - place * chunk, 0)) for place in range(outputs)]
    return tuple(split_by(x, sizes, axis))


def _with_known_sign(position: Dim) -> Dim:
    """Which end a position counts from rarely varies, and a guard on it keeps the result's size a short expression."""
    negative = t.holds(dims.less(position, 0))
    return position if negative is None else dims.minimum(position, -1) if negative else dims.maximum(position, 0)


def _slice(x: Tensor, starts: Sequence[Dim], ends: Sequence[Dim], axes: Ints | None, steps: Ints | None) -> Tensor:
    axes, steps = range(len(starts)) if axes is None else axes, steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(steps) == len(axes) == len(set(map(x.axis, axes))):
        raise OperandError("a slice needs one start, end and step for each of its axes, which must differ")
    regions = {}
    for axis, start, end, step in zip(map(x.axis, axes), starts, ends, steps, strict=True):
        # Unlike in Python, a backward slice that starts before the first element still takes it.
        start = dims.maximum(start, -x.shape[axis]) if step < 0 and start != -1 else start
        step = max(-dims.LARGEST_SIZE, min(step, dims.LARGEST_SIZE))
        regions[axis] = t.slice_region(x.shape[axis], _with_known_sign(start), _with_known_sign(end), step)
    return t.strided_slice(x, regions)


@onnx("Slice")
def slice_by_attributes(x: Tensor, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Tensor:
    return _slice(x, starts, ends, axes, None)


@onnx("Slice", since=10)
def slice_by_inputs(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    # In a loop, a start is often itself a slice of one element, whose size is known only at run time.
    count = axes.size if axes is not None else 1 if dims.hint(starts.size) is None else starts.size
    starts, ends = t.reshape(starts, [count]), t.reshape(ends, [count])
    return _slice(x, t.to_dims(starts), t.to_dims(ends), ints(axes), ints(steps))


def _pad(x: Tensor, pads: Sequence[Dim], axes: Ints, mode: str, fill: t.Operand) -> Tensor:
    if len(pads) != 2 * len(axes):
        raise OperandError(f"there are {len(pads)} pads for {len(axes)} axes, which need two each")
    sides = (dict(zip(map(x.axis, axes), side, strict=True)) for side in (pads[: len(axes)], pads[len(axes) :]))
    before, after = (replace_axes((0,) * x.rank, side) for side in sides)
    return pad_with_mode(x, before, after, mode, fill)


@onnx("Pad")
def pad_by_attributes(x: Tensor, *, pads: Ints, mode: str = "constant", value: float = 0.0) -> Tensor:
    return _pad(x, pads, range(x.rank), mode, value)


@onnx("Pad", since=11)
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    fill = 0 if value is None or value.size == 0 else scalar(value)
    return _pad(x, t.to_dims(pads), range(x.rank) if axes is None else t.to_ints(axes), mode, fill)


@onnx("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Ints | None = None) -> Tensor:
    axes = range(x.rank) if axes is None else axes
    growth = [size - x.shape[x.axis(axis)] for axis, size in zip(axes, t.to_dims(shape), strict=True)]
    before = [dims.maximum(amount, 0) // 2 - dims.maximum(-amount, 0) // 2 for amount in growth]
    return _pad(x, before + [total - first for total, first in zip(growth, before, strict=True)], axes, "constant", 0)


@onnx("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if pick("mode", mode, {"DCR": True, "CRD": False}):
        x = t.transpose(t.reshape(x, [batch, blocksize, blocksize, depth, height, width]), [0, 3, 4, 1, 5, 2])
    else:
        x = t.transpose(t.reshape(x, [batch, depth, blocksize, blocksize, height, width]), [0, 1, 4, 2, 5, 3])
    return t.reshape(x, [batch, depth, height * blocksize, width * blocksize])


@onnx("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    x = t.reshape(x, [batch, channels, rows, blocksize, columns, blocksize])
    x = t.transpose(x, pick("mode", mode, {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]}))
    return t.reshape(x, [batch, channels * blocksize**2, rows, columns])


@onnx("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal, first = t.positions(x.shape[-2:], 1) - t.positions(x.shape[-2:], 0), 0 if k is None else size_of(k)
    return t.where(diagonal >= first if upper else diagonal <= first, x, 0)
