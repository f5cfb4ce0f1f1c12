"""Softmax and normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOAT64
from fuseline.trace import Tensor, composite


def _below_peak(x: Tensor, axis: int) -> Tensor:
    return t.widen(x) - t.reduce(t.widen(x), "max", [axis], keepdims=True)


@composite
def softmax(x: Tensor, *, axis: int) -> Tensor:
    """`axis` is counted from the front, here and in every composite."""
    weights = t.exp(_below_peak(x, axis))
    return t.cast(weights * (1 / t.reduce(weights, "add", [axis], keepdims=True)), x.dtype)


def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The reduced axes stay."""
    peak = t.reduce(x, "max", axes, keepdims=True)
    peak = t.where(abs(peak) < math.inf, peak, 0)
    return t.log(t.reduce(t.exp(x - peak), "add", axes, keepdims=True)) + peak


def log_sum_exp_below_peak(shifted: Tensor, axes: Sequence[int]) -> Tensor:
    """For values whose largest is zero. That one's term is kept apart, since adding 1 would round small ones away."""
    is_peak = t.equal(shifted, 0)
    rest = t.reduce(t.where(is_peak, 0, t.exp(shifted)), "add", axes, keepdims=True)
    return t.log1p(rest + (t.reduce(t.cast(is_peak, shifted.dtype), "add", axes, keepdims=True) - 1))


@composite
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    shifted = _below_peak(x, axis)
    return t.cast(shifted - log_sum_exp_below_peak(shifted, [axis]), x.dtype)


def _float64_mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Equal numbers have exactly that mean. A norm would blow any rounding error up to the size of a real signal."""
    mean = t.mean(t.cast(x, FLOAT64), axes, keepdims=True)
    return mean + t.mean(x - mean, axes, keepdims=True) if x.dtype == FLOAT64 else mean


def precise_mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The mean to centre `x` on. The reduced axes stay, here and in the statistics below."""
    return t.cast(_float64_mean(x, axes), x.dtype)


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, in float64, where no square of a float32 overflows."""
    mean = _float64_mean(x, axes)
    # Negating first keeps this cast apart from the mean's. A cast that two kernels shared would be stored.
    deviations = t.cast(-x, FLOAT64) + mean
    return mean, t.mean(deviations * deviations, axes, keepdims=True)


def inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """One over the root mean square, taken over every axis from `axis` on."""
    wide = t.widen(x)
    return 1 / t.sqrt(t.mean(wide * wide, range(axis, x.rank), keepdims=True) + epsilon)


def _inverse_deviation(centred: Tensor, axis: int, epsilon: float) -> Tensor:
    """In float64, since a square that overflowed would turn the whole row into zeros."""
    return t.cast(inverse_rms(t.cast(centred, FLOAT64), axis, epsilon), centred.dtype)


def layer_statistics(x: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean that `layer_norm` subtracts, and the inverse deviation that it multiplies by."""
    wide = t.widen(x)
    mean = precise_mean(wide, range(axis, x.rank))
    return mean, _inverse_deviation(wide - mean, axis, epsilon)


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if scale is None else x * t.cast(scale, x.dtype)
    return x if bias is None else x + t.cast(bias, x.dtype)


@composite
def layer_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, axis: int, epsilon: float
) -> Tensor:
    """Normalises over every axis from `axis` on."""
    wide = t.widen(x)
    centred = wide - precise_mean(wide, range(axis, x.rank))
    return t.cast(_affine(centred * _inverse_deviation(centred, axis, epsilon), scale, bias), x.dtype)


def rms_norm(x: Tensor, scale: Tensor | None, axis: int, epsilon: float) -> Tensor:
    """The result is widened, since frontends differ on the dtype that it then takes."""
    return _affine(t.widen(x) * inverse_rms(x, axis, epsilon), scale, None)


def _channels_of(x: Tensor) -> Dim:
    if x.rank < 2:
        raise OperandError(f"expected (batch, channels, ...), but got shape {x.shape}")
    return x.shape[1]


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    channels = _channels_of(x)
    t.require(dims.equal(vector.size, channels), "shape {} does not suit {} channels", vector.shape, channels)
    return t.reshape(vector, [vector.size, *[1] * (x.rank - 2)])


def channel_affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """`x * scale + bias`, where each has a value for each position along axis 1."""
    return _affine(x, *(None if vector is None else _per_channel(vector, x) for vector in (scale, bias)))


def split_groups(x: Tensor, groups: Dim) -> Tensor:
    """(batch, channels, ...) as (batch, groups, channels in a group, ...)."""
    channels = _channels_of(x)
    t.require(dims.equal(channels % groups, 0), "{} groups do not divide {} channels", groups, channels)
    return t.reshape(x, [x.shape[0], groups, channels // groups, *x.shape[2:]])


def group_norm(x: Tensor, groups: Dim, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    y = layer_norm(split_groups(t.widen(x), groups), axis=2, epsilon=epsilon)
    return t.cast(channel_affine(t.reshape(y, x.shape), scale, bias), x.dtype)


def batch_norm(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """With stored statistics it is one product and one sum, which fold into a convolution before it."""
    wide = t.widen(x)
    scale, bias = (None if vector is None else _per_channel(vector, x) for vector in (scale, bias))
    mean, variance = _per_channel(mean, x), _per_channel(variance, x)
    gain = _affine(1 / t.sqrt(t.cast(variance, wide.dtype) + epsilon), scale, None)
    shift = _affine(-t.cast(mean, wide.dtype), gain, bias)
    return t.cast(_affine(wide, gain, shift), x.dtype)


def batch_norm_in_training(
    x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each channel's mean and biased variance in float64."""
    wide, channels = t.widen(x), _channels_of(x)
    mean, variance = (t.reshape(moment, [channels]) for moment in moments(wide, [0, *range(2, x.rank)]))
    y = channel_affine(channel_affine(wide, None, -mean), 1 / t.sqrt(variance + epsilon), None)
    return t.cast(channel_affine(y, scale, bias), x.dtype), mean, variance


def running_average(running: Tensor, observed: Tensor, weight: float) -> Tensor:
    """`running`, moved by the fraction `weight` of the way to `observed`."""
    return t.cast(t.cast(running, observed.dtype) * (1 - weight) + observed * weight, running.dtype)
