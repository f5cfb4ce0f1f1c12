"""Attention."""

from __future__ import annotations

import functools
import math
import operator

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.types import BOOL
from fuseline.ops.composites.attention import attention as attend
from fuseline.ops.composites.normalization import softmax
from fuseline.ops.onnx.define import along, onnx
from fuseline.ops.onnx.dtypes import dtype_of
from fuseline.trace import Tensor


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


def attend_in_groups(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, zero_masked_rows: bool
) -> Tensor:
    """Several query heads may share a head of keys and values, which is broadcast and not copied."""
    batch, heads, length, _ = query.shape
    groups = key.shape[1]
    if t.decide(dims.equal(heads, groups)):
        return attend(query, key, value, bias, scale=scale, zero_masked_rows=zero_masked_rows)

    def grouped(x: Tensor) -> Tensor:
        if x.rank < 3 or t.decide(dims.equal(x.shape[-3], 1)):
            return t.unsqueeze(x, max(x.rank - 2, 0))
        return t.reshape(x, [*x.shape[:-3], groups, heads // groups, *x.shape[-2:]])

    operands = grouped(query), t.unsqueeze(key, 2), t.unsqueeze(value, 2), None if bias is None else grouped(bias)
    y = attend(*operands, scale=scale, zero_masked_rows=zero_masked_rows)
    return t.reshape(y, [batch, heads, length, value.shape[3]])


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
    scale = t.specialize(query.shape[3]) ** -0.5 if scale is None else scale
    queries, keys = query.shape[2], key.shape[2]

    rows, columns, allowed = t.iota(queries)[:, None], t.iota(keys), []
    if key_counts is not None:
        rows = rows + along(key_counts, 0, 4) - queries
        allowed.append(columns < along(key_counts, 0, 4))
    elif past_key is not None:
        rows = rows + past_key.shape[2]
    if is_causal or right_window_size >= 0:
        allowed.append(columns <= rows + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed.append(columns >= rows - left_window_size)
    bias = None
    if mask is not None:
        missing = [0] * (mask.rank - 1) + [keys - mask.shape[-1]]
        if mask.dtype == BOOL:
            allowed.append(t.pad(mask, [0] * mask.rank, missing, False))
        else:
            bias = t.pad(t.cast(mask, query.dtype), [0] * mask.rank, missing, -math.inf)
    if allowed:
        kept = t.constant(0, query.dtype) if bias is None else bias
        bias = t.where(functools.reduce(operator.and_, allowed), kept, -math.inf)

    wider = softmax_precision is not None and dtype_of(softmax_precision).itemsize > t.widen(query).dtype.itemsize
    if outputs < 4 and softcap <= 0 and not wider:
        may_mask_rows = mask is not None or key_counts is not None or left_window_size >= 0
        y = attend_in_groups(query, key, value, bias, scale, may_mask_rows)
        return merge_heads(y) if merged else y, key, value

    heads = t.iota(query.shape[1]) / (query.shape[1] // key.shape[1])
    stages = [(t.widen(query) @ t.swap_axes(t.gather(t.widen(key), [heads], 1), 2, 3)) * scale]
    stages.append(t.tanh(stages[0] / softcap) * softcap if softcap > 0 else stages[0])
    stages.append(stages[1] if bias is None else stages[1] + t.widen(bias))
    scores = t.cast(stages[2], dtype_of(softmax_precision)) if wider and softmax_precision else stages[2]
    masked = t.equal(t.reduce(scores, "max", [3], keepdims=True), -math.inf)
    stages.append(t.cast(t.where(masked, 0, softmax(scores, axis=3)), stages[2].dtype))
    y = t.cast(stages[3] @ t.gather(t.cast(value, stages[3].dtype), [heads], 1), query.dtype)
    return merge_heads(y) if merged else y, key, value, t.cast(stages[qk_matmul_output_mode], query.dtype)
