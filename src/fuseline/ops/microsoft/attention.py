"""Attention with its projection, and multi-head attention without."""

from __future__ import annotations

import itertools

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOAT32, INT64
from fuseline.ops.composites.attention import attend, causal_span, default_scale, merge_heads, split_heads
from fuseline.ops.microsoft.define import microsoft, plus
from fuseline.ops.microsoft.layers import matmul_integer_to_float
from fuseline.ops.onnx.define import Ints, along
from fuseline.ops.onnx.quantization import per_tensor
from fuseline.trace import Tensor

_MASKED = -10000.0


def _kept(mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """Which keys a mask keeps, with rank 4. A vector holds each row's end, and then perhaps each row's start."""
    if mask.rank in (2, 3):
        return (mask[:, None, None] if mask.rank == 2 else mask[:, None]) > 0
    if mask.rank == 1:
        limits, columns = t.cast(mask, INT64), t.iota(keys)
        if t.decide(dims.equal(mask.size, batch)):
            return columns < along(limits, 0, 4)
        if t.decide(dims.equal(mask.size, 2 * batch)):
            return (columns < along(limits[:batch], 0, 4)) & (columns >= along(limits[batch:], 0, 4))
    raise UnsupportedError(f"a 'mask_index' or 'key_padding_mask' of shape {mask.shape} is not supported")


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    causal_from: Dim | None,
    scale: float,
    masked: float,
) -> Tensor:
    """`causal_from` is the first query's position among the keys, if each sees only those up to its own."""
    batch, _, length, _ = query.shape
    bias = None if bias is None else t.widen(bias)
    if mask is not None:
        bias = plus(t.where(_kept(mask, batch, key.shape[2]), t.constant(0, FLOAT32), masked), bias)
    # A lone query sees every key, however many are new.
    span = None if causal_from is None else causal_span(length, causal_from + dims.equal(length, 1) * key.shape[2])
    scale = scale or default_scale(query)
    return merge_heads(attend(query, key, value, bias, span, scale=scale, zero_masked_rows=False))


def _parts(x: Tensor, sizes: Ints) -> list[Tensor]:
    t.require(dims.equal(x.shape[-1], sum(sizes)), "shape {} does not hold parts of {}", x.shape, tuple(sizes))
    starts = itertools.accumulate(sizes, initial=0)
    return [t.narrow(x, -1, start, size) for start, size in zip(starts, sizes, strict=False)]


@microsoft("Attention", do_rotary=[0], past_present_share_buffer=[0], past_sequence_length=[])
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    outputs: int,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    options = num_heads, mask_filter_value, scale, unidirectional, qkv_hidden_sizes
    return _self_attention(plus(x @ weights, bias), mask_index, past, attention_bias, outputs, *options)


@microsoft("QAttention", do_rotary=[0], past_present_share_buffer=[0])
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    outputs: int,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    x_scale = per_tensor("input's scale", x_scale)
    x_zero = None if x_zero is None else per_tensor("input's zero point", x_zero)
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    options = num_heads, mask_filter_value, scale, unidirectional
    return _self_attention(projected, mask_index, past, None, outputs, *options)


def _self_attention(
    projected: Tensor,
    mask_index: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    outputs: int,
    num_heads: int,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
    sizes: Ints = (),
) -> tuple[Tensor, ...]:
    """`projected` has each token's query, key and value side by side."""
    sizes = sizes or [t.specialize(projected.shape[-1]) // 3] * 3
    query, key, value = (split_heads(part, num_heads) for part in _parts(projected, sizes))
    if past is not None:
        key, value = t.concat([past[0], key], 2), t.concat([past[1], value], 2)
    causal_from = key.shape[2] - query.shape[2] if unidirectional else None
    y = _attend(query, key, value, mask_index, attention_bias, causal_from, scale, mask_filter_value)
    return (y,) if outputs == 1 else (y, t.stack([key, value]))


@microsoft("MultiHeadAttention", past_sequence_length=[], cache_indirection=[])
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    outputs: int,
    num_heads: int,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    if outputs > 3:
        raise UnsupportedError("the output 'qk' is not supported")
    if key is None or value is None:
        raise UnsupportedError("a packed 'query' or 'key' is not supported: give query, key and value apart")
    if (past_key is None) != (past_value is None):
        raise OperandError("past_key and past_value must be given together")
    if bias is not None:
        hidden = t.specialize(query.shape[2])
        biases = _parts(bias, [hidden, hidden, t.specialize(bias.size) - 2 * hidden])
        query = query + biases[0]
        if key.rank == 3:  # Keys and values that come split into heads are a cache, which has its bias already.
            key, value = key + biases[1], value + biases[2]
    query, key, value = (split_heads(x, num_heads) for x in (query, key, value))
    earlier: Dim = 0
    if past_key is not None and past_value is not None:
        key, value, earlier = t.concat([past_key, key], 2), t.concat([past_value, value], 2), past_key.shape[2]
    causal_from = earlier if unidirectional else None
    y = _attend(query, key, value, key_padding_mask, attention_bias, causal_from, scale, mask_filter_value)
    return y, key, value
