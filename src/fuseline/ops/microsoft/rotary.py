"""Rotary position embedding."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ops.composites.attention import merge_heads, split_heads
from fuseline.ops.microsoft.define import microsoft, rows_of
from fuseline.trace import Tensor


def rotate(x: Tensor, positions: Tensor, cos_cache: Tensor, sin_cache: Tensor, interleaved: int) -> Tensor:
    """`x` is (batch, heads, length, size). The caches have a column for each pair, and the rest of a head is kept."""
    pairs, front = cos_cache.shape[1], x.shape[:3]
    cos, sin = (t.widen(rows_of(cache, positions))[:, None] for cache in (cos_cache, sin_cache))
    turning, axis = t.widen(t.narrow(x, 3, 0, 2 * pairs)), 4 if interleaved else 3
    paired = t.reshape(turning, [*front, pairs, 2] if interleaved else [*front, 2, pairs])
    signs = t.cast(t.positions(paired.shape, axis) * 2 - 1, paired.dtype)
    turned = paired * t.unsqueeze(cos, axis) + t.flip(paired, axis) * (t.unsqueeze(sin, axis) * signs)
    return t.concat([t.cast(t.reshape(turned, turning.shape), x.dtype), x[..., 2 * pairs :]], 3)


@microsoft("RotaryEmbedding", is_packed_batching=[0], scale=[1])
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    width = 2 * t.specialize(cos_cache.shape[1])
    if rotary_embedding_dim and not num_heads and x.rank == 3:
        raise OperandError("rotary_embedding_dim needs num_heads")
    heads = split_heads(x, num_heads or t.specialize(x.shape[-1]) // width)
    rotated = rotary_embedding_dim or heads.shape[3]
    t.require(dims.at_most(rotated, width), "the caches cover {} of the {} elements to rotate", width, rotated)
    if position_ids.rank < 2:  # The first token's position.
        position_ids = t.reshape(position_ids, [1, 1]) + t.iota(heads.shape[2], position_ids.dtype)
    y = rotate(heads, position_ids, cos_cache[:, : rotated // 2], sin_cache[:, : rotated // 2], interleaved)
    return merge_heads(y) if x.rank == 3 else y
