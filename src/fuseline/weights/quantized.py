"""Quantised weights and their scales, as integer kernels take them. Where a form does not apply, there is no result."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from fuseline.ir.types import FLOAT32, INT8, INT16, INT32, UINT8

if TYPE_CHECKING:
    from fuseline.prims.define import Array, Axes

LEAST_PEAK = 2.0**-118  # 255 divided by it is still finite.
_LARGEST_RATIO = 64  # Of an addend's scale to its sum's, up to which the zero points cancel well in float32.


def as_one_number(array: Array) -> list[Array]:
    return [np.asarray(array.flat[0])] if array.size and np.all(array == array.flat[0]) else []


def signed_bytes(values: Array, zero: Array, may_be_wide: bool) -> list[Array]:
    """A weight as int8, or as int16 if it may be, and what is left of its zero point for each output."""
    zero = zero.reshape(-1).astype(INT16)
    if zero.any() and may_be_wide:
        values, zero = values - zero, zero * 0
    elif values.dtype == UINT8:  # Flipping the top bit subtracts 128.
        values, zero = (values ^ np.uint8(128)).view(INT8), zero - 128
    return [values, zero.astype(INT32)]


def whole_steps(bias: Array, axes: Axes, step: Array, room: int) -> list[Array]:
    """How many times `step` goes into `bias`, if that is whole and below `room`. `axes` are undone on `bias` first."""
    ratios = bias.reshape((1,) * (len(axes) - bias.ndim) + bias.shape).transpose(np.argsort(axes)) / step
    is_whole = np.all(abs(ratios) < room) and np.allclose(np.rint(ratios), ratios, rtol=2**-21, atol=0)
    return [np.asarray(np.rint(ratios), INT32)] if is_whole else []


def sum_factors(a_scale: Array, a_zero: Array, b_scale: Array, b_zero: Array, scale: Array, zero: Array) -> list[Array]:
    """A factor for each of two addends' bytes, and one constant that holds all three zero points."""
    first, second = a_scale / scale, b_scale / scale
    if not (abs(first) <= _LARGEST_RATIO and abs(second) <= _LARGEST_RATIO):
        return []
    zeros = np.float32(float(first) * int(a_zero) + float(second * b_zero))
    return [np.asarray(first), np.asarray(second), np.asarray(zero - zeros, FLOAT32)]


def rounded_to_bytes(weight: Array) -> list[Array]:
    """The bytes, and each output's scale, unless a weight is not finite, which no byte can say."""
    values = np.asarray(weight, FLOAT32)
    peaks = np.abs(values).max(tuple(range(values.ndim - 1)))
    if not np.isfinite(peaks).all():
        return []
    scales = np.maximum(peaks, LEAST_PEAK) / 127
    taps = math.prod(values.shape[:-2])
    steps = (values / scales).reshape(taps if taps > 1 else values.shape[-2], -1)
    return [_round_keeping_sums(steps).reshape(values.shape), scales]


def _round_keeping_sums(steps: Array) -> Array:
    """To the nearest int8, except that the values closest to a tie go the other way until each column keeps its sum.

    Neighbouring pixels are alike, and channels after a ReLU share a sign, so errors that lean one way would add up.
    """
    rounded = np.rint(steps)
    errors = steps - rounded
    shortfalls = np.rint(errors.sum(0))
    errors *= (directions := np.sign(shortfalls))
    last_kept = len(steps) - 1 - abs(shortfalls).astype(int)
    rounded += directions * (errors > np.take_along_axis(np.sort(errors, 0), last_kept[None], 0))
    return np.clip(rounded, -127, 127).astype(INT8)
