"""The primitives that make, move and index elements, as ONNX."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline import trace as t
from fuseline.export.define import Site, are_static, made_by, op, reshaped, translates
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Shape
from fuseline.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64
from fuseline.prims.define import Array, common_shape, replace_axes
from fuseline.trace import Tensor

_VIEWS = ("broadcast", "reshape", "slice", "transpose")


def _fill_of(x: Tensor) -> Array | None:
    """The one constant that `x` holds everywhere."""
    while view := made_by(x, *_VIEWS):
        x = Tensor(view.inputs[0])
    return x.array.reshape(1) if x.array is not None and x.array.size == 1 else None


def _filled(site: Site, x: Tensor) -> Tensor | None:
    fill = _fill_of(x)
    return None if fill is None else site.op("ConstantOfShape", t.from_dims(site.node.output.shape), value=fill)


def _broadcast(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return x if x.shape == tuple(shape) else t.emit("broadcast", x, shape=tuple(shape))


@translates("iota")
def iota(site: Site, size: Dim) -> Tensor:
    if site.opset >= 11:
        return site.op("Range", t.constant(0), t.from_dims(size), t.constant(1))
    return reshaped(op("NonZero", INT64, [1, size], _broadcast(t.constant(True), [size])), [size])


@translates("broadcast")
def broadcast(site: Site, x: Tensor, shape: Shape) -> Tensor:
    filled = _filled(site, x)
    return site.op("Expand", x, t.from_dims(shape)) if filled is None else filled


@translates("reshape")
def reshape(site: Site, x: Tensor, shape: Shape) -> Tensor:
    if (filled := _filled(site, x)) is not None:
        return filled
    while inner := made_by(x, "reshape"):
        x = Tensor(inner.inputs[0])
    if x.shape == shape:
        return x
    if 0 in shape:
        return _broadcast(t.constant(0, x.dtype), shape)
    # Reshape reads a size of 0 as "copy the operand's", so prefer Squeeze and Unsqueeze, which take no sizes.
    for name, short, long in ("Unsqueeze", x.shape, shape), ("Squeeze", shape, x.shape):
        if axes := _extra_axes(short, long):
            return site.op(name, x, t.from_dims(axes)) if site.opset >= 13 else site.op(name, x, axes=axes)
    literal = {"allowzero": 1} if site.opset >= 14 and not are_static(*shape) else {}
    return site.op("Reshape", x, t.from_dims(shape), **literal)


def _extra_axes(short: Shape, long: Shape) -> list[int]:
    """The axes of size 1 without which `long` is `short`, if there are such."""
    rest, extra = list(short), []
    for axis, size in enumerate(long):
        if rest and rest[0] == size:
            del rest[0]
        else:
            extra.append(axis)
    return extra if not rest and all(long[axis] == 1 for axis in extra) else []


@translates("transpose")
def transpose(site: Site, x: Tensor, axes: Sequence[int]) -> Tensor:
    while inner := made_by(x, "transpose"):
        x, axes = Tensor(inner.inputs[0]), [inner.attrs["axes"][axis] for axis in axes]
    return x if list(axes) == list(range(x.rank)) else site.op("Transpose", x, perm=axes)


@translates("slice")
def strided_slice(site: Site, x: Tensor, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    if (filled := _filled(site, x)) is not None:
        return filled
    regions = {}
    for axis, (start, step, count) in enumerate(zip(starts, steps, shape, strict=True)):
        if (start, step, count) == (0, 1, x.shape[axis]):
            continue
        if isinstance(step, int) and step and (site.opset >= 10 or (step == 1 and are_static(start, count))):
            # Going backwards, the end is counted from the back, so that it can lie before the first element.
            regions[axis] = start, start + step * count - (x.shape[axis] if step < 0 else 0), step
        else:
            x = t.emit("gather", x, t.iota(count) * step + start, axis=axis)
    if not regions:
        return x
    firsts, ends, strides = zip(*regions.values(), strict=True)
    if site.opset < 10:
        return site.op("Slice", x, starts=firsts, ends=ends, axes=list(regions))
    return site.op("Slice", x, *map(t.from_dims, (firsts, ends, list(regions), strides)))


@translates("concat")
def concat(site: Site, *parts: Tensor, axis: int) -> Tensor:
    return site.op("Concat", *parts, axis=axis)


@translates("pad")
def pad(site: Site, x: Tensor, fill: Tensor, before: Shape, after: Shape) -> Tensor:
    if site.opset >= 11 and x.dtype in (FLOAT32, FLOAT64, INT32, INT64):
        return site.op("Pad", x, t.from_dims(before + after), fill)
    if x.dtype == FLOAT32 and fill.array is not None and are_static(*before, *after):
        return site.op("Pad", x, pads=before + after, value=float(fill.array))
    for axis, amounts in enumerate(zip(before, after, strict=True)):
        first, last = (_broadcast(fill, replace_axes(x.shape, {axis: amount})) for amount in amounts)
        x = t.concat([first, x, last], axis)
    return x


@translates("window")
def window(
    site: Site, x: Tensor, axes: Sequence[int], counts: Shape, sizes: Shape, strides: Shape, dilations: Shape
) -> Tensor:
    for axis, count, size, stride, dilation in zip(axes, counts, sizes, strides, dilations, strict=True):
        taps = reshaped(t.iota(count), [count, 1]) * stride + t.iota(size) * dilation
        x = t.move_axis(t.emit("gather", x, taps, axis=axis), axis + 1, -1)
    return x


@translates("update")
def update(site: Site, x: Tensor, patch: Tensor, starts: Shape, steps: Shape) -> Tensor:
    partial = [
        axis for axis in range(x.rank) if (starts[axis], steps[axis], patch.shape[axis]) != (0, 1, x.shape[axis])
    ]
    if not partial:
        return patch
    axis, end = partial[0], starts[partial[0]] + patch.shape[partial[0]]
    if len(partial) == 1 and steps[axis] == 1:
        first, last = (
            t.strided_slice(x, {axis: part}) for part in ((0, 1, starts[axis]), (end, 1, x.shape[axis] - end))
        )
        return t.concat([first, patch, last], axis)
    axes = range(axis, partial[-1] + 1)
    indices = [
        t.positions(patch.shape[axis : axes.stop], other - axis) * steps[other] + starts[other] for other in axes
    ]
    return t.emit("scatter", x, patch, *indices, axis=axis, combine="replace")


def _flat_index(x: Tensor, indices: Sequence[Tensor], axis: int) -> Tensor:
    """An index into the indexed axes once they are flattened. It is out of range wherever one of `indices` is."""
    sizes = x.shape[axis : axis + len(indices)]
    flat, valid = t.constant(0), t.constant(True)
    for index, size in zip(indices, sizes, strict=True):
        index = t.where(index < 0, index + size, index)
        flat, valid = flat * size + index, valid & ~(index < 0) & (index < size)
    return t.where(valid, flat, dims.product(sizes))


@translates("gather")
def gather(site: Site, x: Tensor, *indices: Tensor, axis: int) -> Tensor:
    if len(indices) == 1 and site.opset >= 11:  # Before it, an index may not be negative.
        return site.op("Gather", x, indices[0], axis=axis)
    end = axis + len(indices)
    merged = reshaped(x, [*x.shape[:axis], dims.product(x.shape[axis:end]), *x.shape[end:]])
    return site.op("Gather", merged, _flat_index(x, indices, axis), axis=axis)


@translates("scatter")
def scatter(site: Site, x: Tensor, updates: Tensor, *indices: Tensor, axis: int, combine: str) -> Tensor:
    if combine != "replace":
        site.need(16 if combine in ("add", "mul") else 18, f"a scatter that combines by {combine}")
    end, count = axis + len(indices), dims.product(common_shape(*(index.shape for index in indices)))
    outer, size, inner = map(dims.product, (x.shape[:axis], x.shape[axis:end], x.shape[end:]))
    places = _broadcast(reshaped(_flat_index(x, indices, axis), [count, 1]), [outer, count, inner])
    dtype = INT32 if x.dtype == BOOL else x.dtype
    target, source = (t.cast(reshaped(y, [outer, n, inner]), dtype) for y, n in ((x, size), (updates, count)))
    name = "ScatterElements" if site.opset >= 11 else "Scatter"
    attrs = {} if combine == "replace" else {"reduction": combine}
    return reshaped(t.cast(op(name, dtype, target.shape, target, places, source, axis=1, **attrs), x.dtype), x.shape)
