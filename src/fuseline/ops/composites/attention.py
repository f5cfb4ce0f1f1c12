"""Scaled dot-product attention."""

from __future__ import annotations

import math

from fuseline import trace as t
from fuseline.ops.composites.normalization import softmax
from fuseline.trace import Tensor, composite


@composite
def attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, *, scale: float, zero_masked_rows: bool
) -> Tensor:
    """`softmax(query @ key.T * scale + bias) @ value` over the last two axes; the others broadcast.

    A row whose scores are all minus infinity gives NaN, as the formula does, or zeros with `zero_masked_rows`.
    """
    scores = (t.widen(query) @ t.swap_axes(t.widen(key), -1, -2)) * scale
    scores = scores if bias is None else scores + t.cast(bias, scores.dtype)
    weights = softmax(scores, axis=scores.rank - 1)
    if zero_masked_rows:
        weights = t.where(t.equal(t.reduce(scores, "max", [-1], keepdims=True), -math.inf), 0, weights)
    return t.cast(weights @ t.widen(value), query.dtype)
