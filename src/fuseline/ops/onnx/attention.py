"""Attention."""

from __future__ import annotations

import functools
import math
import operator

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.types import BOOL
from fuseline.ops.composites.attention import (
    attention_scores,
    causal_mask,
    default_scale,
    grouped_attention,
    masked_bias,
    merge_heads,
    repeat_heads,
    split_heads,
)
from fuseline.ops.composites.normalization import softmax
from fuseline.ops.onnx.define import along, onnx
from fuseline.ops.onnx.dtypes import dtype_of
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

    positions, allowed = t.iota(queries), []
    if key_counts is not None:
        positions = positions + along(key_counts, 0, 3) - queries
        allowed.append(t.iota(keys) < along(key_counts, 0, 4))
    elif past_key is not None:
        positions = positions + past_key.shape[2]
    if is_causal or right_window_size >= 0:
        allowed.append(causal_mask(positions + (0 if is_causal else right_window_size), keys))
    if left_window_size >= 0:
        allowed.append(~causal_mask(positions - (left_window_size + 1), keys))
    bias = None
    if mask is not None:
        missing = [0] * (mask.rank - 1) + [keys - mask.shape[-1]]
        if mask.dtype == BOOL:
            allowed.append(t.pad(mask, [0] * mask.rank, missing, False))
        else:
            bias = t.pad(t.cast(mask, query.dtype), [0] * mask.rank, missing, -math.inf)
    if allowed:
        bias = masked_bias(functools.reduce(operator.and_, allowed), bias, query.dtype)

    wider = softmax_precision is not None and dtype_of(softmax_precision).itemsize > t.widen(query).dtype.itemsize
    if outputs < 4 and softcap <= 0 and not wider:
        may_mask_rows = mask is not None or key_counts is not None or left_window_size >= 0
        y = grouped_attention(query, key, value, bias, scale=scale, zero_masked_rows=may_mask_rows)
        return merge_heads(y) if merged else y, key, value

    stages = [attention_scores(query, repeat_heads(key, query.shape[1]), scale)]
    stages.append(t.tanh(stages[0] / softcap) * softcap if softcap > 0 else stages[0])
    stages.append(stages[1] if bias is None else stages[1] + t.widen(bias))
    scores = t.cast(stages[2], dtype_of(softmax_precision)) if wider and softmax_precision else stages[2]
    masked = t.equal(t.reduce(scores, "max", [3], keepdims=True), -math.inf)
    stages.append(t.cast(t.where(masked, 0, softmax(scores, axis=3)), stages[2].dtype))
    y = t.cast(stages[3] @ repeat_heads(t.cast(value, stages[3].dtype), query.shape[1]), query.dtype)
    return merge_heads(y) if merged else y, key, value, t.cast(stages[qk_matmul_output_mode], query.dtype)
