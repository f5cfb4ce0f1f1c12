"""Scaled dot-product attention, and the fused transformer layers."""

from __future__ import annotations

import math

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.types import BOOL
from fuseline.ops.aten import layouts
from fuseline.ops.aten.activations import gelu, relu, safe_softmax, softmax
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.dtypes import require_float
from fuseline.ops.aten.linear import linear
from fuseline.ops.aten.normalization import layer_norm
from fuseline.ops.aten.random import dropout
from fuseline.ops.aten.reductions import logsumexp
from fuseline.ops.composites.attention import (
    attend,
    attention_scores,
    causal_span,
    default_scale,
    grouped_attention,
    masked_bias,
    merge_heads,
    repeat_heads,
    split_heads,
)
from fuseline.trace import Tensor, strides, views


def _bias(mask: Tensor | None, query: Tensor) -> Tensor | None:
    return masked_bias(mask, None, query.dtype) if mask is not None and mask.dtype == BOOL else mask


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores = attention_scores(query, key, scale, _bias(mask, query))
    return t.where(causal_span(query.shape[-2]).mask(key.shape[-2]), scores, -math.inf) if is_causal else scores


def _suits_flash_kernel(operands: list[views.TorchTensor], mask: Tensor | None, shares_heads: bool) -> bool:
    """Whether PyTorch's CPU kernel takes these, whose result has the query's layout. Its other path's is contiguous."""
    if any(x.rank != 4 or x.strides[-1] != 1 for x in operands) or (mask is not None and mask.rank not in (2, 4)):
        return False
    alike = (0, 3) if shares_heads else (0, 1, 3)
    return len({tuple(dims.traced_value(x.shape[axis]) for axis in alike) for x in operands}) == 1


@aten("scaled_dot_product_attention", layout=layouts.own)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    require_float(query)
    if min(query.rank, key.rank, value.rank) < 2 + enable_gqa or not query.dtype == key.dtype == value.dtype:
        raise OperandError(f"cannot attend with query {query}, key {key} and value {value}")
    scale = default_scale(query) if scale is None else scale
    if dropout_p:
        key, value = (repeat_heads(x, query.shape[-3]) if enable_gqa else x for x in (key, value))
        weights = dropout(safe_softmax(_scores(query, key, attn_mask, is_causal, scale), -1), dropout_p, True)
        return t.cast(weights @ t.widen(value), query.dtype)
    masks = _bias(attn_mask, query), causal_span(query.shape[-2]) if is_causal else None
    method = grouped_attention if enable_gqa else attend
    y = method(query, key, value, *masks, scale=scale, zero_masked_rows=attn_mask is not None)
    operands = [views.as_torch(x) for x in (query, key, value)]
    is_flash = _suits_flash_kernel(operands, attn_mask, enable_gqa)
    return views.wrap(y, layouts.like_first(y.shape, operands) if is_flash else None)


@aten("_scaled_dot_product_flash_attention_for_cpu", layout=layouts.like_first)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The second result is what the backward pass needs: each row's log-sum-exp, or 0 if all of it is masked."""
    y = scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, True)
    scale = default_scale(query) if scale is None else scale
    scores = _scores(query, repeat_heads(key, query.shape[-3]), attn_mask, is_causal, scale)
    totals = logsumexp(scores, [-1])
    return y, views.wrap(t.where(t.equal(totals, -math.inf), 0, totals), strides.dense(totals.shape, (0, 2, 1)))


@aten("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Any nonzero element of `mask` hides a key. A `mask_type` of 1 means that it is (batch, keys)."""
    if query.rank != 3 or embed_dim % num_head:
        raise OperandError(f"cannot split shape {query.shape} into {num_head} heads of {embed_dim} features in all")
    heads = []
    for place, x in enumerate((query, key, value)):
        rows = slice(place * embed_dim, (place + 1) * embed_dim)
        heads.append(split_heads(linear(x, qkv_weight[rows], qkv_bias[rows]), num_head))
    bias = None if mask is None else masked_bias(~t.cast(mask, BOOL), None, query.dtype)
    bias = bias[:, None, None] if bias is not None and bias.rank == 2 and mask_type == 1 else bias
    scale = default_scale(heads[0])
    mixed = attend(heads[0], heads[1], heads[2], bias, None, scale=scale, zero_masked_rows=False)
    y = linear(merge_heads(mixed), proj_weight, proj_bias)
    if not need_weights:
        return y, None
    weights = softmax(attention_scores(heads[0], heads[1], scale, bias), -1)
    return y, t.cast(t.mean(weights, [1]) if average_attn_weights else weights, query.dtype)


@aten("_transformer_encoder_layer_fwd")
def transformer_encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = qkv_weight, qkv_bias, proj_weight, proj_bias
        return multi_head_attention(x, x, x, embed_dim, num_heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = linear(x, ffn_weight_1, ffn_bias_1)
        return linear(gelu(hidden) if use_gelu else relu(hidden), ffn_weight_2, ffn_bias_2)

    x = src
    for block, weight, bias in (attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2):
        if norm_first:
            x = x + block(layer_norm(x, [embed_dim], weight, bias, eps))
        else:
            x = layer_norm(x + block(x), [embed_dim], weight, bias, eps)
    return x
