"""Grouped-query attention, whose cache is a buffer that each row of the batch fills to a length of its own."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import INT64
from fuseline.ops.composites.attention import (
    Span,
    default_scale,
    extend_cache,
    grouped_attention,
    masked_bias,
    merge_heads,
    split_heads,
)
from fuseline.ops.microsoft.define import microsoft
from fuseline.ops.microsoft.rotary import rotate
from fuseline.ops.onnx.attention import attention as standard_attention
from fuseline.ops.onnx.define import along, size_of
from fuseline.trace import Tensor


def _extended(past: Tensor | None, new: Tensor, filled: Tensor, capacity: Dim) -> Tensor:
    batch, heads, _, size = new.shape
    past = t.full([batch, heads, 0, size], 0, new.dtype) if past is None else past
    return extend_cache(t.assume_shape(past, [batch, heads, past.shape[2], size]), new, filled, capacity=capacity)


@microsoft(
    "GroupQueryAttention",
    head_sink=[],
    k_scale=[],
    v_scale=[],
    q_norm_weight=[],
    k_norm_weight=[],
    query_seqlens=[],
    smooth_softmax=[-1, 0],
    qk_output=[0],
    sliding_window_cache=[0],
    k_quant_type=["NONE"],
    v_quant_type=["NONE"],
)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Tensor,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> tuple[Tensor, ...]:
    if (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise OperandError("key and value must be given together, and so must past_key and past_value")
    if key is None or value is None:
        packed, split = split_heads(query, num_heads + 2 * kv_num_heads), num_heads + kv_num_heads
        query, key, value = packed[:, :num_heads], packed[:, num_heads:split], packed[:, split:]
    else:
        query = split_heads(query, num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    batch, _, length, _ = query.shape
    total, held = size_of(total_sequence_length), 0 if past_key is None else past_key.shape[2]
    capacity = dims.maximum(total, held)

    # A first prompt may be padded on the right, so its rows all start at 0 whatever their lengths.
    ends = t.reshape(t.cast(seqlens_k, INT64), [batch]) + 1
    filled = (ends - length) * (1 - dims.equal(length, total))
    fits = (ends > 0) & (ends <= capacity) & (filled >= 0) & (filled <= held)
    t.require_all(fits, "seqlens_k is out of range for the cache and total_sequence_length")
    positions = filled[:, None] + t.iota(length)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise OperandError("do_rotary needs cos_cache and sin_cache")
        turns = positions
        if position_ids is not None:
            from_first = position_ids[:1, :1] + t.iota(length, position_ids.dtype)
            turns = t.where(dims.equal(length, total), from_first, position_ids)
        query, key = (rotate(x, turns, cos_cache, sin_cache, rotary_interleaved) for x in (query, key))
    key, value = _extended(past_key, key, filled, capacity), _extended(past_value, value, filled, capacity)

    after_own, span = positions[:, None, :, None] + 1, Span.up_to(along(ends, 0, 4))
    if causal:
        span = span._replace(end=t.minimum(span.end, after_own))
    if local_window_size >= 0:
        span = span._replace(first=after_own - local_window_size)
    operands = query, t.narrow(key, 2, 0, total), t.narrow(value, 2, 0, total)
    scale = scale or default_scale(query)
    if softcap > 0:
        bias = masked_bias(span.mask(total), attention_bias, query.dtype)
        y = standard_attention(*operands, bias, outputs=1, scale=scale, softcap=softcap)[0]
    else:
        y = grouped_attention(*operands, attention_bias, span, scale=scale, zero_masked_rows=local_window_size >= 0)
    return merge_heads(y), key, value
