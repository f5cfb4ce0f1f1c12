"""Scaled dot-product attention, its masks and its heads."""

from __future__ import annotations

import math

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import DType
from fuseline.ops.composites.normalization import softmax
from fuseline.ops.composites.resize import repeat
from fuseline.trace import Tensor, composite


def attention_scores(query: Tensor, key: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
    """They are widened: in half precision a product could overflow before it is scaled."""
    scores = (t.widen(query) @ t.swap_axes(t.widen(key), -1, -2)) * scale
    return scores if bias is None else scores + t.cast(bias, scores.dtype)


@composite
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    zero_masked_rows: bool,
    fill: float | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + bias) @ value` over the last two axes; the others broadcast.

    A row whose scores are all minus infinity gives NaN, as the formula does, or zeros with `zero_masked_rows`.
    A bias of `fill` or less replaces its score, so that it hides even an infinity or NaN.
    """
    scores = attention_scores(query, key, scale, bias)
    if bias is not None and fill is not None:
        bias = t.cast(bias, scores.dtype)
        scores = t.where(bias <= fill, bias, scores)
    weights = softmax(scores, axis=scores.rank - 1)
    if zero_masked_rows:
        weights = t.where(t.equal(t.reduce(scores, "max", [-1], keepdims=True), -math.inf), 0, weights)
    return t.cast(weights @ t.widen(value), query.dtype)


def default_scale(query: Tensor) -> float:
    return 1 / math.sqrt(max(t.specialize(query.shape[-1]), 1))


def causal_mask(positions: Tensor, keys: Dim) -> Tensor:
    """Which keys, along a new last axis, stand at or before each query's position."""
    return t.iota(keys) <= positions[..., None]


def masked_bias(allowed: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """`bias`, or zeros of `dtype`, with minus infinity for each key that is not allowed."""
    return t.where(allowed, t.constant(0, dtype) if bias is None else bias, -math.inf)


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """(batch, length, heads * size) as (batch, heads, length, size), unless it is that already."""
    if x.rank == 4:
        return x
    if x.rank != 3 or not heads:
        raise OperandError(f"an input of shape {x.shape} needs rank 4, or rank 3 and a count of heads")
    return t.swap_axes(t.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 1, 2)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return t.reshape(t.swap_axes(x, 1, 2), [batch, length, heads * size])


def _sharing(heads: Dim, shared: Tensor) -> Dim:
    """How many of the query's `heads` read each head of a key or value."""
    count = shared.shape[-3]
    t.require(dims.equal(heads % count, 0), "{} key or value heads do not divide {} query heads", count, heads)
    return heads // count


def repeat_heads(x: Tensor, heads: Dim) -> Tensor:
    """A key or value with a copy of its head for each of the query's `heads`."""
    return x if x.shape[-3] == heads else repeat(x, -3, _sharing(heads, x))


def grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *, scale: float, zero_masked_rows: bool
) -> Tensor:
    """Several query heads may share a head of keys and values, which is broadcast and not copied."""
    heads, groups = query.shape[-3], key.shape[-3]
    if not t.decide(dims.equal(value.shape[-3], groups)):
        key, value, groups = repeat_heads(key, heads), repeat_heads(value, heads), heads
    if t.decide(dims.equal(heads, groups)):
        return attention(query, key, value, bias, scale=scale, zero_masked_rows=zero_masked_rows)
    sharing = _sharing(heads, key)

    def grouped(x: Tensor) -> Tensor:
        if x.rank < 3 or t.decide(dims.equal(x.shape[-3], 1)):
            return t.unsqueeze(x, max(x.rank - 2, 0))
        return t.reshape(x, [*x.shape[:-3], groups, sharing, *x.shape[-2:]])

    operands = grouped(query), t.unsqueeze(key, -3), t.unsqueeze(value, -3), None if bias is None else grouped(bias)
    y = attention(*operands, scale=scale, zero_masked_rows=zero_masked_rows)
    return t.reshape(y, [*y.shape[:-4], heads, *y.shape[-2:]])
