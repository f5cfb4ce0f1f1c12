"""Resizing, sampling and the operators of object detection."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOAT32, FLOAT64, FLOATS, INT64, DType
from fuseline.ops.composites import nms, resize, sampling
from fuseline.ops.onnx.define import Ints, along, onnx, pick, scalar
from fuseline.ops.onnx.windows import window_of, with_bias
from fuseline.trace import Tensor

# With a whole scale, these pairs of a coordinate transformation and a rounding only repeat each element.
_REPEATS = {("asymmetric", "floor")} | {
    (transformation, rounding)
    for transformation in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


def _is_exact(scale: float) -> bool:
    """Whether `scale` is a plain fraction such as 1.5, and not a rounded one such as 0.6."""
    return scale.as_integer_ratio()[1] <= 256


def _scaled_size(size: Dim, scale: float) -> Dim:
    if not 0 < scale < math.inf:
        raise OperandError(f"a scale must be positive, not {scale}")
    if _is_exact(scale):
        numerator, denominator = scale.as_integer_ratio()
        return size * numerator // denominator
    return t.bind_size(t.cast(t.as_tensor(size, FLOAT32) * scale, INT64), "size")


def _ratio(length: Dim, size: Dim, dtype: DType) -> Tensor:
    whole = 1 if length == size or size == 0 else length // size
    return t.as_tensor(whole, dtype) if whole * size == length else t.as_tensor(length, dtype) / size


def _positions(transformation: str, size: Dim, length: Dim, scale: Tensor, box: list[Tensor]) -> Tensor:
    steps = t.iota(length, scale.dtype)
    match transformation:
        case "pytorch_half_pixel":
            return t.where(t.from_dims(length) > 1, resize.source_positions(size, length, scale, "half_pixel"), 0)
        case "half_pixel_symmetric":
            offset = t.cast((1 - length / (scale * size)) * size * 0.5, FLOAT64)  # The dtypes are onnxruntime's.
            centres = resize.source_positions(size, length, t.cast(scale, FLOAT64), "half_pixel")
            return t.cast(offset + centres, scale.dtype)
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) / scale
        case "tf_crop_and_resize":
            start, end = box
            across = steps * (end - start) * (size - 1) / (length - 1) + start * (size - 1)
            return t.where(t.from_dims(length) > 1, across, (start + end) * 0.5 * (size - 1))
    return resize.source_positions(size, length, scale, transformation)


@onnx("Resize", since=11)
def resize_axes(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    axes, transformation = list(map(x.axis, range(x.rank) if axes is None else axes)), coordinate_transformation_mode
    kernel = pick("mode", mode, {"nearest": None, "linear": resize.LINEAR, "cubic": resize.cubic(cubic_coeff_a)})
    pick("nearest_mode", nearest_mode, resize.ROUNDINGS)
    crops = transformation == "tf_crop_and_resize"
    roi = t.constant([0.0] * len(axes) + [1.0] * len(axes)) if roi is None or roi.size == 0 else roi
    y = (
        x
        if kernel is None
        else t.widen(x)
        if x.dtype in FLOATS
        else t.cast(x, FLOAT64 if x.dtype.itemsize > 2 else FLOAT32)
    )
    before = [x.shape[axis] for axis in axes]
    # In float32, 7 columns shrunk to 2 put a sample just short of 3.5. Where ties do not matter, onnxruntime's float32
    # positions are kept, and with them its choice of pixels.
    precision = FLOAT64 if kernel is None and nearest_mode.startswith("round") else FLOAT32
    plans = _plan(before, scales, sizes, keep_aspect_ratio_policy, precision)
    order = range(len(axes)) if kernel is None else resize.cheapest_order(before, [length for length, _ in plans])
    outside = []
    for place in order:
        axis, (length, scale) = axes[place], plans[place]
        size, factor = x.shape[axis], math.nan if scale.array is None else float(scale.array)
        box = [t.cast(roi[place + side * len(axes)], scale.dtype) for side in (0, 1) if crops]
        if factor == 1 and all(end.array == side for side, end in enumerate(box)):
            continue
        if kernel is None and factor.is_integer() and (transformation, nearest_mode) in _REPEATS:
            y = resize.repeat(y, axis, int(factor))
            continue
        positions = _positions(transformation, size, length, scale, box)
        if kernel is None:
            y = resize.nearest(y, axis, positions, nearest_mode)
        else:
            stretch = max(1 / float(t.to_array(scale)), 1.0) if antialias else 1.0
            y = resize.interpolate(y, axis, positions, kernel, stretch, bool(exclude_outside))
        outside += [along((positions < 0) | (positions > size - 1), axis, x.rank)] if crops else []
    for mask in outside:
        y = t.where(mask, t.constant(extrapolation_value, y.dtype), y)
    if y.dtype in FLOATS and x.dtype not in FLOATS:
        y = t.clamp(t.round_even(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return t.cast(y, x.dtype)


def _plan(
    before: Sequence[Dim], scales: Tensor | None, sizes: Tensor | None, policy: str, precision: DType
) -> list[tuple[Dim, Tensor]]:
    """Each axis's new length and its scale, which is in `precision` unless it came rounded to float32."""
    by_scales, by_sizes = (given is not None and given.size != 0 for given in (scales, sizes))
    given = scales if by_scales else sizes
    if given is None or by_scales == by_sizes or given.size != len(before):
        raise OperandError(f"either scales or sizes must be given, with an element for each of {len(before)} axes")
    if by_scales:
        values = [float(value) for value in t.to_array(given).flat]
        lengths = list(map(_scaled_size, before, values))
        ratios = [t.constant(value, precision if _is_exact(value) else FLOAT32) for value in values]
    else:
        lengths = list(t.to_dims(given))
        # A batch or channel count is often written out, or read from another tensor's shape.
        lengths[:2] = [
            old if t.holds(dims.equal(old, new)) else new for old, new in zip(before, lengths[:2], strict=False)
        ]
        for length, size in zip(lengths, before, strict=True):
            if size == 0:  # A symbol that turns out to be 0 fails where the elements are gathered.
                t.require(dims.equal(length, 0), "cannot resize an empty axis to {} elements", length)
        ratios = [_ratio(length, size, precision) for length, size in zip(lengths, before, strict=True)]
        policies = {"stretch": None, "not_larger": t.minimum, "not_smaller": t.maximum}
        if extreme := pick("keep_aspect_ratio_policy", policy, policies):
            ratios = [functools.reduce(extreme, ratios)] * len(before)
            common = t.cast(t.maximum(ratios[0], 0), FLOAT32)
            lengths = [t.bind_size(t.cast(common * size + 0.5, INT64), "size") for size in before]
    return list(zip(lengths, ratios, strict=True))


@onnx("Upsample")
def upsample(x: Tensor, given: Tensor | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()) -> Tensor:
    factors = t.constant(scales, FLOAT32) if given is None else given
    mode = "linear" if mode == "bilinear" else mode
    return resize_axes(x, None, factors, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor")


@onnx("Resize", since=10)
def resize_by_scales(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    factors = t.to_array(scales)
    if mode == "nearest" and factors.min() < 1:  # This opset leaves the rounding open, and onnxruntime's is upwards.
        shrunk = t.constant(np.minimum(factors, 1))
        x = resize_axes(x, None, shrunk, coordinate_transformation_mode="asymmetric", nearest_mode="ceil")
        factors = np.maximum(factors, 1)
    return upsample(x, t.constant(factors), mode=mode)


@onnx("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    return sampling.grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


@onnx("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    return sampling.affine_grid(theta, t.to_dims(size)[2:], bool(align_corners))


@onnx("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    alignments = {"half_pixel": True, "output_half_pixel": False}
    aligned = pick("coordinate_transformation_mode", coordinate_transformation_mode, alignments)
    combine, sizes = pick("mode", mode, {"avg": "mean", "max": "max"}), (output_height, output_width)
    return sampling.roi_align(x, boxes, images, sizes, spatial_scale, sampling_ratio, aligned, combine)


onnx("RoiAlign", since=10)(functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


@onnx("MaxRoiPool")
def max_roi_pool(x: Tensor, boxes: Tensor, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Tensor:
    scaled = t.widen(boxes) * spatial_scale
    corners = t.trunc(scaled + t.where(scaled < 0, -0.5, t.constant(0.5, scaled.dtype)))
    y = t.gather(x, [t.cast(boxes[:, 0], INT64)])
    for axis, bins in enumerate(pooled_shape):
        start = corners[:, 2 - axis, None, None]
        step = t.maximum(corners[:, 4 - axis, None, None] - start + 1, 1) / bins
        places, offsets = t.iota(bins, step.dtype)[:, None], t.iota(x.shape[2 + axis], step.dtype) - start
        inside = (offsets >= t.floor(places * step)) & (offsets < t.ceil((places + 1) * step))
        y = t.reduce(t.where(inside[:, None, None], t.swap_axes(y, 2, 3)[..., None, :], -math.inf), "max", [4])
    return t.where(t.equal(y, -math.inf), 0, y)


@onnx("DeformConv")
def deformable_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints = (),
    **spacing: Any,
) -> Tensor:
    (batch, channels, *sizes), kernel = x.shape, weight.shape[2:]
    window, rank, sets = window_of(sizes, kernel_shape=kernel, **spacing), len(sizes), batch * offset_group
    counts = window.counts(sizes)
    offsets = t.move_axis(t.reshape(t.widen(offsets), [sets, *kernel, rank, *counts]), rank + 1, 0)
    positions = []
    for axis, count in enumerate(counts):
        others = [place for place in range(2 * rank) if place % rank != axis]
        regular = t.unsqueeze(t.swap_axes(window.taps(axis, count), 0, 1), *others)
        positions.append(offsets[axis] + t.cast(regular, offsets.dtype))
    columns = sampling.sample(t.reshape(x, [sets, channels // offset_group, *sizes]), positions)
    columns = columns if mask is None else columns * t.reshape(mask, [sets, 1, *kernel, *counts])
    depth = dims.product(weight.shape[1:])
    rows = t.reshape(weight, [group, weight.shape[0] // group, depth])
    y = t.reshape(
        rows @ t.reshape(columns, [batch, group, depth, dims.product(counts)]), [batch, weight.shape[0], *counts]
    )
    return with_bias(y, bias)


@onnx("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None = None,
    threshold: Tensor | None = None,
    floor: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    batch, classes, count = scores.shape
    boxes = t.assume_shape(boxes, [batch, count, 4])
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second * 0.5, first + second * 0.5
    boxes = t.concat([t.minimum(first, second), t.maximum(first, second)], 2)
    most, overlap = (0 if x is None else scalar(x) for x in (limit, threshold))
    least = None if floor is None else scalar(floor)

    def select(step: Tensor, carried: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        image, label = step / classes, t.fmod(step, classes)
        kept = nms.non_max_suppression(t.gather(boxes, [image]), t.gather(scores, [image, label]), overlap, most, least)
        rows = t.stack([t.broadcast_to(image, kept.shape), t.broadcast_to(label, kept.shape), kept], 1)
        return None, [t.concat([carried[0], rows], 0)], []

    return t.loop(batch * classes, None, [t.full([0, 3], 0, INT64)], select)[0][0]
