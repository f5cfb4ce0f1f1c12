"""Table lookups, alone and pooled into bags."""

from __future__ import annotations

import math

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import INT64
from fuseline.ops.aten.arguments import Ignored
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.reductions import norm_over
from fuseline.ops.composites.segments import segment_of_each, segment_sum
from fuseline.ops.composites.selection import not_negative
from fuseline.trace import Tensor

_SUM, _MEAN, _MAX = range(3)


@aten("embedding")
def embedding(weight: Tensor, indices: Tensor, *_: Ignored, **__: Ignored) -> Tensor:
    return t.gather(weight, [not_negative(indices)])


@aten("embedding_renorm_", "_no_grad_embedding_renorm_", "embedding_renorm")
def embedding_renorm(x: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = t.widen(t.gather(x, [indices]))
    norms = norm_over(rows, norm_type, [-1], keepdim=True)
    return t.scatter(x, [indices], t.cast(rows * t.where(norms > max_norm, max_norm / (norms + 1e-7), 1), x.dtype))


def _even_spacing(offsets: Tensor) -> Dim | None:
    """The step of offsets that are known to be 0, step, 2 * step and so on, as those of a matrix of indices are."""
    if (array := offsets.array) is not None:
        return int(array[1]) if array.size > 1 and np.array_equal(array, np.arange(array.size) * array[1]) else None
    node = offsets.value.node
    if node is None or node.kind not in ("fsl::iota", "fsl::mul", "fsl::cast"):
        return None
    step = _even_spacing(Tensor(node.inputs[0])) if node.inputs else 1
    if step is None or node.kind != "fsl::mul":
        return step
    factor = t.known_dims(Tensor(node.inputs[1]))
    return step * factor[0] if factor and len(factor) == 1 else None


def _bag_of_each(offsets: Tensor, count: Dim) -> Tensor:
    """The number of the last offset that is not past each of `count` positions."""
    t.require_all(offsets[:-1] <= offsets[1:], "the bags' offsets must not decrease")
    t.require_all(t.equal(offsets[:1], 0), "the first bag's offset must be 0")
    t.require_all(offsets[-1:] <= count, "a bag's offset is past the end of the indices")
    return segment_of_each(offsets, count)


@aten("_embedding_bag", "_embedding_bag_forward_only", scratch_from=1)
def pooled_lookup(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: Ignored = False,
    mode: int = _SUM,
    sparse: Ignored = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """The bags; then, for the backward pass, each index's bag, each bag's size, and the row that gave each maximum."""
    if (weight.rank, offsets.rank) != (2, 1) or mode not in (_SUM, _MEAN, _MAX):
        raise OperandError(f"cannot pool rows of shape {weight.shape} at offsets of {offsets.shape} in mode {mode}")
    count, bags = indices.size, offsets.shape[0] - include_last_offset
    rows_wanted, spacing = not_negative(t.reshape(indices, [count])), _even_spacing(offsets)
    regular = spacing is not None and t.holds(dims.equal(spacing * bags, count))
    owners = t.iota(count) / spacing if spacing is not None and regular else _bag_of_each(not_negative(offsets), count)

    def pool(x: Tensor, combine: str, identity: float) -> Tensor:
        if spacing is not None and regular:
            return t.reduce(t.reshape(x, [bags, spacing, *x.shape[1:]]), combine, [1])
        # Indices after a last offset belong to no bag, and land in a spare one.
        if combine == "add":
            return t.narrow(segment_sum(x, t.cast(offsets, INT64)), 0, 0, bags)
        empty = t.full([offsets.shape[0], *x.shape[1:]], identity, x.dtype)
        return t.narrow(t.scatter(empty, [owners], x, combine=combine), 0, 0, bags)

    rows, counted = t.widen(t.gather(weight, [rows_wanted])), t.full([count], 1, INT64)
    if per_sample_weights is not None:
        rows = rows * t.reshape(t.cast(per_sample_weights, rows.dtype), [count, 1])
    if padding_idx is not None and padding_idx >= 0:
        padding = t.equal(rows_wanted, padding_idx)
        rows, counted = t.where(padding[:, None], -math.inf if mode == _MAX else 0, rows), t.cast(~padding, INT64)
    sizes = winners = pool(counted, "add", 0)
    if mode == _MAX:
        y = t.where(sizes[:, None] > 0, pool(rows, "max", -math.inf), 0)
        best = t.equal(rows, t.gather(y, [t.minimum(owners, bags - 1)]))
        first = t.minimum(pool(t.where(best, t.iota(count)[:, None], count), "min", 2**62), count)
        winners = t.gather(t.pad(rows_wanted, [0], [1]), [first])
    else:
        y = pool(rows, "add", 0)
        y = y / t.cast(t.maximum(sizes, 1), y.dtype)[:, None] if mode == _MEAN else y
    return t.cast(y, weight.dtype), *(t.cast(x, indices.dtype) for x in (owners, sizes, winners))


@aten("embedding_bag", scratch_from=1)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: Ignored = False,
    mode: int = _SUM,
    sparse: Ignored = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """Here a negative `padding_idx` counts from the end, where the kernel takes it to mean none."""
    padding = None if padding_idx is None else t.specialize(t.wrap_position(padding_idx, weight.shape[0]))
    return pooled_lookup(weight, indices, offsets, False, mode, False, per_sample_weights, include_last_offset, padding)
