"""Resizing and sampling images, and torchvision's operators on boxes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOAT32, FLOAT64, FLOATS, INT64, DType
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Floats, Sizes, per_axis
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.pooling import adaptive_average
from fuseline.ops.composites import nms, resize, sampling
from fuseline.trace import Tensor, strides, views

_SAMPLING_MODES = ("linear", "nearest", "cubic")
_PADDING_MODES = ("zeros", "border", "reflection")
_SMALL_IMAGE = 128  # Height plus width.


def _scaled_size(size: Dim, factor: float) -> Dim:
    """`floor(size * factor)` in float64.

    A factor that is a little below a simple ratio, as 0.7 is, may or may not fall short of a whole product: 10 gives 7,
    but 90 gives 62. Integers cannot say which, so an exported model computes that size as it runs.
    """
    ratio = Fraction(factor).limit_denominator(2**10)
    is_simple, scaled = float(ratio) == factor, size * ratio.numerator // ratio.denominator
    if is_simple and factor >= ratio:
        return scaled
    if not isinstance(size, int) and (t.current().for_export or dims.hint(size) is None):
        return t.bind_size(t.cast(t.as_tensor(size, FLOAT64) * factor, INT64), "scaled")
    if is_simple and t.holds(dims.less(0, size % ratio.denominator)):
        return scaled
    return math.floor(t.specialize(size) * factor)


def _targets(
    x: Tensor, rank: int, sizes: Sizes | None, factors: Sequence[Floats | float | None]
) -> list[tuple[Dim, float]]:
    """Each spatial axis's new size, with the factor that was asked for, or else 0."""
    given = factors[0] if isinstance(factors[0], list) else factors[:rank]
    scales = [factor if isinstance(factor, float) and factor > 0 else 0.0 for factor in given]
    if x.rank != rank + 2 or len(scales) != rank or (len(sizes) != rank if sizes else not all(scales)):
        raise OperandError(f"cannot resize {rank} axes of shape {x.shape} to {sizes} or by {list(given)}")
    sizes = sizes or list(map(_scaled_size, x.shape[2:], scales))
    for size in (*sizes, *x.shape[2:]):
        t.require(dims.less(0, size), "cannot resize shape {} to {}", x.shape, tuple(sizes))
    return list(zip(sizes, scales, strict=True))


def _step(dtype: DType, size: Dim, length: Dim, factor: float, align_corners: bool) -> Tensor:
    """How far apart the samples are, rounded as PyTorch rounds it."""
    if align_corners:
        return t.as_tensor((size - 1) * dims.less(1, length), dtype) / dims.maximum(length - 1, 1)
    return t.constant(1 / factor, dtype) if factor else t.as_tensor(size, dtype) / length


def _goes_by_pixels(x: Tensor, lengths: Sequence[Dim]) -> Dim:
    """Whether PyTorch would use the nearest kernel that copies whole pixels, rather than its generic one."""
    steps = views.observed_strides(views.as_torch(x))
    is_channels_last = x.rank > 3 and dims.product(strides.agreement(x.shape, steps, strides.channels_last(x.shape)))
    is_small = x.rank == 4 and dims.at_most(sum(lengths), _SMALL_IMAGE)
    return dims.maximum(is_channels_last * dims.less(3, x.shape[1]), is_small * 1)


def _nearest(x: Tensor, targets: list[tuple[Dim, float]], exact: bool) -> Tensor:
    """PyTorch's two kernels round differently, which decides the pixel where a sample lies on a border."""
    by_pixels = functools.cache(functools.partial(_goes_by_pixels, x, [length for length, _ in targets]))
    y, dtype, shift = x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32, 0.5 * exact
    for axis, (length, factor) in enumerate(targets, 2):
        size = x.shape[axis]
        whole = dims.nominal(length) // max(dims.nominal(size), 1)
        if length == size * whole and (factor in (0, whole) or (whole <= 2 and not exact and t.holds(by_pixels()))):
            y = resize.repeat(y, axis, whole)
            continue
        places = (t.iota(length, FLOAT32) + shift) * _step(FLOAT32, size, length, factor, False)
        if exact or dtype == FLOAT64:
            step = t.cast(_step(dtype, size, length, factor, False), FLOAT64)
            centres = t.cast((t.iota(length, FLOAT64) + shift) * step - shift, dtype)  # One rounding, as it is fused.
            places = t.where(t.from_dims(by_pixels()) > 0, places, t.cast(centres + shift, FLOAT32))
        y = resize.nearest(y, axis, places)
    return y


def _filtered(x: Tensor, targets: list[tuple[Dim, float]], cubic: bool, antialias: bool, align_corners: bool) -> Tensor:
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"interpolating {x.dtype} is not supported")
    y, filter = t.widen(x), resize.cubic(-0.5 if antialias else -0.75) if cubic else resize.LINEAR
    for place in resize.cheapest_order(x.shape[2:], [length for length, _ in targets]):
        axis, (length, factor) = place + 2, targets[place]
        is_kept = dims.equal(length, x.shape[axis]) * (antialias or not cubic or not factor)
        may_guard = isinstance(is_kept, int) or not t.current().for_export
        if answer := t.holds(is_kept) if may_guard else None:
            continue
        step = _step(y.dtype, x.shape[axis], length, factor, align_corners)
        places = t.iota(length, step.dtype)
        places = places * step if align_corners and not antialias else (places + 0.5) * step - 0.5
        if answer is None and factor:  # Without a factor, equal sizes give these places anyway.
            places = t.where(t.from_dims(is_kept) > 0, t.iota(length, step.dtype), places)
        stretch = max(float(t.to_array(step)), 1.0) if antialias else 1.0
        y = resize.interpolate(y, axis, places, filter, stretch, exclude_outside=antialias)
    return t.cast(y, x.dtype)


# The `vec` overloads pass a list of factors where the others pass the first of several.
def _declare_nearest(name: str, rank: int) -> None:
    @aten(name, layout=layouts.image)
    def operator(
        x: Tensor,
        output_size: Sizes | None,
        scale_factors: Floats | float | None = None,
        second: float | None = None,
        third: float | None = None,
    ) -> Tensor:
        return _nearest(x, _targets(x, rank, output_size, (scale_factors, second, third)), "exact" in name)


def _declare_filtered(name: str, rank: int) -> None:
    @aten(name, layout=layouts.image)
    def operator(
        x: Tensor,
        output_size: Sizes | None,
        align_corners: bool,
        scale_factors: Floats | float | None = None,
        second: float | None = None,
        third: float | None = None,
    ) -> Tensor:
        targets = _targets(x, rank, output_size, (scale_factors, second, third))
        return _filtered(x, targets, "cubic" in name, name.endswith("_aa"), align_corners)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _declare_nearest(f"upsample_nearest{_rank}d", _rank)
    _declare_nearest(f"_upsample_nearest_exact{_rank}d", _rank)
    _declare_filtered(f"upsample_{_linear}{_rank}d", _rank)
for _name in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _declare_filtered(_name, 2)


@aten("__interpolate", layout=layouts.image)
def interpolate(
    x: Tensor,
    size: Sizes | None = None,
    scale_factor: Floats | float | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """What older releases script `F.interpolate` into."""
    rank = x.rank - 2
    factors = scale_factor if isinstance(scale_factor, list) else [scale_factor] * rank
    targets = _targets(x, rank, size and per_axis(size, rank), factors)
    targets = [(length, 0.0 if recompute_scale_factor else factor) for length, factor in targets]
    if mode == "area":
        return adaptive_average(x, [length for length, _ in targets])
    if mode in ("nearest", "nearest-exact"):
        return _nearest(x, targets, mode != "nearest")
    if mode not in ("linear", "bilinear", "trilinear", "bicubic"):
        raise UnsupportedError(f"interpolating in mode '{mode}' is not supported")
    return _filtered(x, targets, mode == "bicubic", antialias, bool(align_corners))


@aten("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    if interpolation_mode not in range(3) or padding_mode not in range(3):
        raise OperandError(f"cannot sample with mode {interpolation_mode} and padding {padding_mode}")
    mode, padding = _SAMPLING_MODES[interpolation_mode], _PADDING_MODES[padding_mode]
    return sampling.grid_sample(x, grid, mode, padding, align_corners)


@aten("affine_grid_generator")
def affine_grid_generator(theta: Tensor, size: Sizes, align_corners: bool) -> Tensor:
    return sampling.affine_grid(theta, size[2:], align_corners)


@aten("torchvision::nms")
def non_max_suppression(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return nms.non_max_suppression(dets, scores, iou_threshold)


@aten("torchvision::roi_align")
def roi_align(
    x: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: Dim,
    pooled_width: Dim,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    images, sizes = t.cast(rois[:, 0], INT64), (pooled_height, pooled_width)
    return sampling.roi_align(x, rois[:, 1:], images, sizes, spatial_scale, sampling_ratio, aligned)
