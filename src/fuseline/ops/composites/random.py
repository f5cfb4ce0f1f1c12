"""Random numbers: each element hashes its position with a key, so any thread can compute any of them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType
from fuseline.random_streams import TORCH
from fuseline.trace import Operand, Tensor

_SIGNIFICANT_BITS = {BFLOAT16: 8, FLOAT16: 11, FLOAT32: 24, FLOAT64: 53}


def _mix(z: Tensor) -> Tensor:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014), with Stafford's constants."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


def bits(shape: Sequence[Dim], stream: str = TORCH) -> Tensor:
    """Uniform uint64 values, new on every run."""
    key = t.emit("entropy", stream=stream)
    return t.reshape(_mix(t.iota(dims.product(shape), UINT64) * 0x9E3779B97F4A7C15 + key), shape)


def uniform(shape: Sequence[Dim], dtype: DType, stream: str = TORCH) -> Tensor:
    """Uniform on [0, 1). Only as many bits are drawn as `dtype` holds, so that none rounds up to 1."""
    count = _SIGNIFICANT_BITS[dtype]
    whole = t.cast(bits(shape, stream) >> (64 - count), INT64 if dtype == FLOAT64 else INT32)
    return t.cast(t.cast(whole, FLOAT64 if dtype == FLOAT64 else FLOAT32) * 2.0**-count, dtype)


def exponential(shape: Sequence[Dim], dtype: DType, stream: str = TORCH) -> Tensor:
    """Exponential with rate 1, and never zero."""
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
    return t.cast(-t.log1p(-t.maximum(uniform(shape, wide, stream), 2.0**-24)), dtype)


def normal(shape: Sequence[Dim], dtype: DType, stream: str = TORCH) -> Tensor:
    """Standard normal, by the Box-Muller transform."""
    draws = uniform([2, *shape], FLOAT64 if dtype == FLOAT64 else FLOAT32, stream)
    return t.cast(t.sqrt(t.log1p(-draws[0]) * -2) * t.cos(draws[1] * (2 * math.pi)), dtype)


def integers(shape: Sequence[Dim], low: Dim, high: Dim, stream: str = TORCH) -> Tensor:
    """Uniform int64 values from `low` up to, but not including, `high`."""
    t.require(dims.less(low, high), "there is no integer from {} up to {}", low, high)
    return t.cast(t.fmod(bits(shape, stream), high - low), INT64) + low


def bernoulli(shape: Sequence[Dim], probability: Operand, stream: str = TORCH) -> Tensor:
    """A bool tensor that is true with this probability."""
    if isinstance(probability, Tensor):
        probability = t.cast(probability, FLOAT32)
    return uniform(shape, FLOAT32, stream) < probability


def categorical(weights: Tensor, count: Dim, stream: str = TORCH) -> Tensor:
    """`count` positions along the last axis, drawn with replacement in proportion to `weights`."""
    totals = t.scan(t.widen(weights), "add", -1)
    targets = uniform([*weights.shape[:-1], count], totals.dtype, stream) * totals[..., -1:]
    return t.reduce(t.cast(totals[..., None, :-1] <= targets[..., None], INT64), "add", [-1])
