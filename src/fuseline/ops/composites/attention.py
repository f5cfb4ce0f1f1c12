"""Scaled dot-product attention, its masks and its heads."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import INT64, DType
from fuseline.ops.composites.normalization import softmax
from fuseline.ops.composites.resize import repeat
from fuseline.trace import Tensor, composite

ATTENTIONS = ("fsl::attention", "fsl::span_attention")


class Span(NamedTuple):
    """The keys that each query sees, from `first` up to but not including `end`: a causal mask, a length, a window.

    Both are int64, and broadcast against the scores with a last axis of 1. They may lie outside the keys.
    """

    first: Tensor
    end: Tensor

    @classmethod
    def up_to(cls, end: Tensor) -> Span:
        return cls(t.constant(0, INT64), end)

    def mask(self, keys: Dim) -> Tensor:
        return (self.first <= t.iota(keys)) & (t.iota(keys) < self.end)


def causal_span(queries: Dim, earlier: Dim = 0) -> Span:
    """Each query sees the keys up to its own. The first stands after `earlier` keys."""
    return Span.up_to(t.iota(queries)[:, None] + (earlier + 1))


def attention_scores(query: Tensor, key: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
    """They are widened: in half precision a product could overflow before it is scaled."""
    scores = (t.widen(query) @ t.swap_axes(t.widen(key), -1, -2)) * scale
    return scores if bias is None else scores + t.cast(bias, scores.dtype)


def _mixed(scores: Tensor, value: Tensor, zero_masked_rows: bool, zero_nan_weights: bool | None = None) -> Tensor:
    weights = softmax(scores, axis=scores.rank - 1)
    if zero_masked_rows:
        weights = t.where(t.equal(t.reduce(scores, "max", [-1], keepdims=True), -math.inf), 0, weights)
    if zero_nan_weights:
        weights = t.where(t.is_nan(weights), 0, weights)
    return weights @ t.widen(value)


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
    zero_nan_weights: bool | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + bias) @ value` over the last two axes; the others broadcast.

    A row whose scores are all minus infinity gives NaN, as the formula does, or zeros with `zero_masked_rows`.
    A bias of `fill` or less replaces its score, so that it hides even an infinity or NaN.
    """
    scores = attention_scores(query, key, scale, bias)
    if bias is not None and fill is not None:
        bias = t.cast(bias, scores.dtype)
        scores = t.where(bias <= fill, bias, scores)
    return t.cast(_mixed(scores, value, zero_masked_rows, zero_nan_weights), query.dtype)


@composite
def span_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first: Tensor,
    end: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float,
    zero_masked_rows: bool,
) -> Tensor:
    """As `attention`, with each query seeing only the keys of its `Span`."""
    scores = t.where(Span(first, end).mask(key.shape[-2]), attention_scores(query, key, scale, bias), -math.inf)
    return t.cast(_mixed(scores, value, zero_masked_rows), query.dtype)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    span: Span | None,
    *,
    scale: float,
    zero_masked_rows: bool,
) -> Tensor:
    """Whichever of the two composites is needed, in the precision that it computes in."""
    operands, bias = (t.widen(query), t.widen(key), t.widen(value)), None if bias is None else t.widen(bias)
    if span is None:
        y = attention(*operands, bias, scale=scale, zero_masked_rows=zero_masked_rows)
    else:
        y = span_attention(*operands, *span, bias, scale=scale, zero_masked_rows=zero_masked_rows)
    return t.cast(y, query.dtype)


@composite
def extend_cache(past: Tensor, new: Tensor, filled: Tensor, *, capacity: Dim) -> Tensor:
    """The first `filled` positions of each row of `past`, then `new`, then zeros up to `capacity`.

    The operands are (batch, heads, positions, size). Nothing reads the zeros, so a cache in place does without them.
    """
    grown = t.pad(past, [0] * 4, [0, 0, capacity - past.shape[2], 0])
    return write_cache(t.where(t.iota(capacity)[:, None] < filled[:, None, None, None], grown, 0), new, filled)


def write_cache(cache: Tensor, new: Tensor, filled: Tensor) -> Tensor:
    """`cache` with each row of `new` written from its position in `filled` on."""
    rows = new.shape[:3]
    return t.scatter(cache, [t.positions(rows, 0), t.positions(rows, 1), filled[:, None, None] + t.iota(rows[2])], new)


def default_scale(query: Tensor) -> float:
    return 1 / math.sqrt(max(t.specialize(query.shape[-1]), 1))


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


def group_heads(x: Tensor, groups: Dim, sharing: Dim) -> Tensor:
    """A query, or what broadcasts against its scores, with its axis of heads split in two."""
    if x.rank < 3:
        return x
    if t.decide(dims.equal(x.shape[-3], 1)):
        return t.unsqueeze(x, x.rank - 2)
    return t.reshape(x, [*x.shape[:-3], groups, sharing, *x.shape[-2:]])


def grouped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    span: Span | None,
    *,
    scale: float,
    zero_masked_rows: bool,
) -> Tensor:
    """Several query heads may share a head of keys and values, which is broadcast and not copied."""
    heads, groups = query.shape[-3], key.shape[-3]
    if not t.decide(dims.equal(value.shape[-3], groups)):
        key, value, groups = repeat_heads(key, heads), repeat_heads(value, heads), heads
    if t.decide(dims.equal(heads, groups)):
        return attend(query, key, value, bias, span, scale=scale, zero_masked_rows=zero_masked_rows)
    grouped = partial(group_heads, groups=groups, sharing=_sharing(heads, key))
    operands = grouped(query), t.unsqueeze(key, -3), t.unsqueeze(value, -3), None if bias is None else grouped(bias)
    y = attend(*operands, span and Span(*map(grouped, span)), scale=scale, zero_masked_rows=zero_masked_rows)
    return t.reshape(y, [*y.shape[:-4], heads, *y.shape[-2:]])
