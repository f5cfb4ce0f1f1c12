"""Layer norms with the sum before them fused in."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.onnx_dtypes import dtype_of
from fuseline.ir.types import INT32
from fuseline.ops.composites.normalization import inverse_rms, layer_norm, layer_statistics
from fuseline.ops.microsoft.define import microsoft, plus, rows_of
from fuseline.ops.onnx.define import onnx
from fuseline.ops.onnx.halves import as_stored, rounded
from fuseline.ops.onnx.layers import rms_normalization
from fuseline.trace import Tensor

EPSILON = 1e-12


@onnx("SimplifiedLayerNormalization")  # onnxruntime puts it in the standard domain.
def simplified_layer_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon)
    return y, t.cast(inverse_rms(x, x.axis(axis), epsilon), dtype_of(stash_type))


@microsoft("SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    outputs: int,
    epsilon: float = EPSILON,
) -> tuple[Tensor, ...]:
    total = plus(x, bias) + skip  # The bias goes first, beside the product that made `x`.
    y = layer_norm(total, gamma, beta, axis=total.rank - 1, epsilon=epsilon)
    if outputs == 1:
        return (y,)
    return y, *layer_statistics(total, total.rank - 1, epsilon), total


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = EPSILON
) -> tuple[Tensor, ...]:
    total = plus(x, bias) + skip
    y, inverse = simplified_layer_norm(total, gamma, epsilon=epsilon)
    return y, t.full(inverse.shape, 0, inverse.dtype), inverse, total


@microsoft("EmbedLayerNormalization")
@as_stored
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    """The embeddings, each row's count of tokens that the mask keeps, and the sum before the norm."""
    if ids.rank != 2 or (segment_ids is None) != (segments is None):
        raise OperandError("it takes ids of rank 2, and segment_ids and segment_embedding together or not at all")
    batch, length = ids.shape
    placed = t.narrow(positions, 0, 0, length) if position_ids is None else rows_of(positions, position_ids)
    total = t.widen(rows_of(words, ids)) + t.widen(placed)
    if segment_ids is not None and segments is not None:
        total = total + t.widen(rows_of(segments, segment_ids))
    y = layer_norm(total, t.widen(gamma), t.widen(beta), axis=2, epsilon=epsilon)
    counts = t.full([batch], 0, INT32) if mask is None else t.reduce(t.cast(t.equal(mask, 1), INT32), "add", [1])
    return rounded(y, words.dtype), counts, rounded(total, words.dtype)
