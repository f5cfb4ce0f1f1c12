"""Scaled dot-product attention."""

from __future__ import annotations

import math

from fuseline import trace as t
from fuseline.ops.composites.normalization import softmax
from fuseline.trace import Tensor, composite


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
    scores = (t.widen(query) @ t.swap_axes(t.widen(key), -1, -2)) * scale
    if bias is not None:
        bias = t.cast(bias, scores.dtype)
        scores = scores + bias if fill is None else t.where(bias <= fill, bias, scores + bias)
    weights = softmax(scores, axis=scores.rank - 1)
    if zero_masked_rows:
        weights = t.where(t.equal(t.reduce(scores, "max", [-1], keepdims=True), -math.inf), 0, weights)
    return t.cast(weights @ t.widen(value), query.dtype)
