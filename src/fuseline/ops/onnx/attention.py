"""Attention."""

from __future__ import annotations

import functools
import math

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.onnx_dtypes import dtype_of
from fuseline.ir.types import BOOL, INT64
from fuseline.ops.composites.attention import (
    Span,
    attention_scores,
    default_scale,
    grouped_attention,
    masked_bias,
    merge_heads,
    repeat_heads,
    split_heads,
)
from fuseline.ops.composites.normalization import softmax
from fuseline.ops.onnx.define import along, onnx
from fuseline.trace import Tensor


@onnx("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    outputs: int,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    merged = query.rank == 3
    query, key, value = (
        split_heads(query, q_num_heads),
        split_heads(key, kv_num_heads),
        split_heads(value, kv_num_heads),
    )
    if past_key is not None and past_value is not None:
        key, value = t.concat([past_key, key], 2), t.concat([past_value, value], 2)
    elif past_key is not None or past_value is not None:
        raise OperandError("past_key and past_value must be given together")
    scale = default_scale(query) if scale is None else scale
    queries, keys = query.shape[2], key.shape[2]

    positions, first, ends = t.iota(queries)[:, None], t.constant(0, INT64), []
    if key_counts is not None:
        ends.append(along(t.cast(key_counts, INT64), 0, 4))
        positions = positions + ends[0] - queries
    elif past_key is not None:
        positions = positions + past_key.shape[2]
    if is_causal or right_window_size >= 0:
        ends.append(positions + (1 if is_causal else right_window_size + 1))
    if left_window_size >= 0:
        first = positions - left_window_size
        ends = ends or [t.from_dims(keys)]
    span = Span(first, functools.reduce(t.minimum, ends)) if ends else None
    bias = None
    if mask is not None:
        missing = [0] * (mask.rank - 1) + [keys - mask.shape[-1]]
        bias = masked_bias(mask, None, query.dtype) if mask.dtype == BOOL else t.cast(mask, query.dtype)
        bias = t.pad(bias, [0] * mask.rank, missing, -math.inf)

    wider = softmax_precision is not None and dtype_of(softmax_precision).itemsize > t.widen(query).dtype.itemsize
    if outputs < 4 and softcap <= 0 and not wider:
        may_mask_rows = mask is not None or key_counts is not None or left_window_size >= 0
        y = grouped_attention(query, key, value, bias, span, scale=scale, zero_masked_rows=may_mask_rows)
        return merge_heads(y) if merged else y, key, value

    bias = bias if span is None else masked_bias(span.mask(keys), bias, query.dtype)
    stages = [attention_scores(query, repeat_heads(key, query.shape[1]), scale)]
    stages.append(t.tanh(stages[0] / softcap) * softcap if softcap > 0 else stages[0])
    stages.append(stages[1] if bias is None else stages[1] + t.widen(bias))
    scores = t.cast(stages[2], dtype_of(softmax_precision)) if wider and softmax_precision else stages[2]
    masked = t.equal(t.reduce(scores, "max", [3], keepdims=True), -math.inf)
    stages.append(t.cast(t.where(masked, 0, softmax(scores, axis=3)), stages[2].dtype))
    y = t.cast(stages[3] @ repeat_heads(t.cast(value, stages[3].dtype), query.shape[1]), query.dtype)
    return merge_heads(y) if merged else y, key, value, t.cast(stages[qk_matmul_output_mode], query.dtype)
