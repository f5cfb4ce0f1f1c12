"""Softmax and normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline import trace as t
from fuseline.trace import Tensor, composite


def _below_peak(x: Tensor, axis: int) -> Tensor:
    return t.widen(x) - t.reduce(t.widen(x), "max", [axis], keepdims=True)


@composite
def softmax(x: Tensor, *, axis: int) -> Tensor:
    """`axis` is counted from the front, here and in every composite."""
    weights = t.exp(_below_peak(x, axis))
    return t.cast(weights * (1 / t.reduce(weights, "add", [axis], keepdims=True)), x.dtype)


def log_sum_exp_below_peak(shifted: Tensor, axes: Sequence[int]) -> Tensor:
    """For values whose largest is zero. That one's term is kept apart, since adding 1 would round small ones away."""
    is_peak = t.equal(shifted, 0)
    rest = t.reduce(t.where(is_peak, 0, t.exp(shifted)), "add", axes, keepdims=True)
    return t.log1p(rest + (t.reduce(t.cast(is_peak, shifted.dtype), "add", axes, keepdims=True) - 1))


@composite
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    shifted = _below_peak(x, axis)
    return t.cast(shifted - log_sum_exp_below_peak(shifted, [axis]), x.dtype)


@composite
def layer_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, axis: int, epsilon: float
) -> Tensor:
    """Normalises over every axis from `axis` on."""
    axes = range(axis, x.rank)
    centred = t.widen(x) - t.mean(t.widen(x), axes, keepdims=True)
    y = centred * (1 / t.sqrt(t.mean(centred * centred, axes, keepdims=True) + epsilon))
    y = y if scale is None else y * t.cast(scale, y.dtype)
    return t.cast(y if bias is None else y + t.cast(bias, y.dtype), x.dtype)
