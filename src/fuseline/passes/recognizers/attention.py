"""Attention: softmax between two matrix products, with any mix of scales and masks on the scores."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from fuseline import trace as t
from fuseline.ir.graph import Node, Value
from fuseline.ir.sealed import ask
from fuseline.ops.composites.attention import attention, group_heads, span_attention
from fuseline.passes.rules import fsl, is_private, operands, producer, rebuild, rule, uniform_value
from fuseline.structs import frozen
from fuseline.trace import Tensor
from fuseline.weights.questions import is_below_infinity

_ABSORBING = -1e30  # Adding any plausible score to this leaves it unchanged.
_MASKING = -1e9  # This weighs nothing beside any plausible score.
_ABSORBED = -1e20  # An absorbing fill stays below this when it is scaled or shifted.
_DEPTH = 8


@frozen
class _Scores:
    """query @ key.T * scale + bias, or the bias alone where that is at most `fill`."""

    query: Tensor
    key: Tensor
    scale: float
    bias: Tensor | None = None
    fill: float | None = None

    def attend(self, value: Tensor, zero_masked_rows: bool, **attrs: Any) -> Tensor:
        attrs |= {} if self.fill is None else {"fill": self.fill}
        return attention(
            self.query, self.key, value, self.bias, scale=self.scale, zero_masked_rows=zero_masked_rows, **attrs
        )


@rule(lambda weights, value: fsl.matmul(weights, value))
def spelled_out_attention(weights: Tensor, value: Tensor, node: Node) -> Tensor | None:
    if not is_private(weights):
        return None
    with_nans = _before_zeroing_nans(weights)
    weighing = producer(weights if with_nans is None else with_nans, "softmax")
    if weighing is None or weighing.attrs["axis"] != weights.rank - 1 or weighing.output.shape != weights.shape:
        return None
    scores = _read_scores(operands(weighing)[0], node, _DEPTH)
    if scores is None or all(x.is_constant for x in (scores.query, scores.key, value)):
        return None  # A composite of constants is spelled out again.
    if with_nans is None:
        return scores.attend(value, zero_masked_rows=False)
    if _only_masks_give_nan(scores, value):
        return scores.attend(value, zero_masked_rows=scores.bias is not None)
    return scores.attend(value, zero_masked_rows=False, zero_nan_weights=True)


def _before_zeroing_nans(weights: Tensor) -> Tensor | None:
    """The w of `where(w == w, w, 0)`, if nothing else uses it."""
    node = producer(weights, "select")
    if node is None:
        return None
    condition, kept, fill = operands(node)
    test = producer(condition, "eq")
    if test is None or test.inputs != (kept.value, kept.value) or uniform_value(fill) != 0:
        return None
    return kept if is_private(condition) and all(use.node in (node, test) for use in kept.value.uses) else None


def _only_masks_give_nan(scores: _Scores, value: Tensor) -> bool:
    """Whether zeroing NaN weights shows only in masked rows, short of overflow.

    In self-attention a token that is not finite spoils its row of `value` as well, and then even zero weights give NaN.
    """
    sources = {_projected_from(x) for x in (scores.query, scores.key, value)}
    return len(sources) == 1 and None not in sources and (scores.bias is None or _is_mask(scores.bias, _DEPTH))


def _projected_from(x: Tensor) -> Value | None:
    """The tensor that `x` is a constant linear map of."""
    projected = False
    for _ in range(2 * _DEPTH):
        node = producer(x, "reshape", "transpose", *(() if projected else ("slice", "add", "matmul")))
        varying = [y for y in operands(node) if not y.is_constant] if node else []
        if node is None or len(varying) != 1:
            break
        x, projected = varying[0], projected or node.kind == "fsl::matmul"
    return x.value if projected else None


def _is_mask(bias: Tensor, depth: int) -> bool:
    """Whether `bias` cannot hold NaN or plus infinity."""
    if bias.is_constant:
        return ask(is_below_infinity, bias.contents)
    node = producer(bias, "select", "broadcast", "reshape", "slice", "transpose")
    if node is None or depth == 0:
        return False
    return all(_is_mask(x, depth - 1) for x in operands(node)[node.kind == "fsl::select" :])


def _read_scores(x: Tensor, root: Node, depth: int) -> _Scores | None:
    node = producer(x, "matmul", "mul", "div", "add", "select")
    if node is None or depth == 0 or node.block is not root.block or not is_private(x):
        return None
    if node.kind == "fsl::matmul":
        (query, query_scale), (key, key_scale) = (_without_scale(y, _DEPTH) for y in operands(node))
        return _Scores(query, t.swap_axes(key, -1, -2), query_scale * key_scale)
    *_, left, right = operands(node)
    for inner, other in (left, right), (right, left):
        if inner.shape != x.shape or (scores := _read_scores(inner, root, depth - 1)) is None:
            continue
        if node.kind == "fsl::add":
            return replace(scores, bias=other if scores.bias is None else scores.bias + other)
        if node.kind == "fsl::select":
            return _masked(scores, operands(node)[0], inner is left, other, is_last=depth == _DEPTH)
        if (split := _split_scale(x)) and split[0].value is inner.value:
            bias = None if scores.bias is None else rebuild(node, scores.bias, other)
            return replace(scores, scale=scores.scale * split[1], bias=bias)
    return None


def _masked(scores: _Scores, condition: Tensor, keeps_true: bool, fill: Tensor, is_last: bool) -> _Scores | None:
    """`scores` with `fill` put in by the bias, if it is low enough to be told from any other bias."""
    level = uniform_value(fill)
    if level is None or not level <= (_MASKING if is_last and scores.bias is None else _ABSORBING):
        return None
    bias = t.constant(0, fill.dtype) if scores.bias is None else scores.bias
    bias = t.where(condition, *((bias, fill) if keeps_true else (fill, bias)))
    return replace(scores, bias=bias, fill=max(float(level), _ABSORBED))


def _split_scale(x: Tensor) -> tuple[Tensor, float] | None:
    """The y and the positive number s for which `x` is y s."""
    node = producer(x, "mul", "div")
    if node is None:
        return None
    left, right = operands(node)
    for y, factor in [(left, right), (right, left)][: 2 if node.kind == "fsl::mul" else 1]:
        number = uniform_value(factor)
        if number is not None and 0 < number < math.inf and y.shape == x.shape:
            return y, float(number if node.kind == "fsl::mul" else 1 / number)
    return None


def _without_scale(x: Tensor, depth: int) -> tuple[Tensor, float]:
    if depth == 0 or not is_private(x):
        return x, 1.0
    if split := _split_scale(x):
        y, scale = _without_scale(split[0], depth - 1)
        return y, scale * split[1]
    if view := producer(x, "transpose", "reshape"):
        y, scale = _without_scale(operands(view)[0], depth - 1)
        if y.value is not view.inputs[0]:
            return rebuild(view, y), scale
    return x, 1.0


@rule(lambda query, key, value, bias: fsl.attention(query, key, value, bias))
def shrink_bias(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, node: Node) -> Tensor | None:
    if uniform_value(bias) == 0:
        return attention(query, key, value, **{name: x for name, x in node.attrs.items() if name != "fill"})
    spread = producer(bias, "broadcast")
    return None if spread is None else attention(query, key, value, operands(spread)[0], **node.attrs)


@rule("fsl::attention", "fsl::span_attention")
def share_repeated_heads(node: Node) -> Tensor | None:
    """Exporters repeat each head of the keys and values for the query heads that share it."""
    query, key, value, *masks = operands(node)
    shared = [_before_repeating_heads(x) for x in (key, value)]
    if shared[0] is None or shared[1] is None or node.output.shape[:-2] != query.shape[:-2]:
        return None
    heads, groups = query.shape[-3], shared[0].shape[-4]
    if not key.shape[-3] == value.shape[-3] == heads or shared[1].shape[-4] != groups:
        return None
    split = (group_heads(x, groups, heads // groups) for x in (query, *masks))
    method = attention if node.kind == "fsl::attention" else span_attention
    return t.reshape(method(next(split), shared[0], shared[1], *split, **node.attrs), node.output.shape)


def _before_repeating_heads(x: Tensor) -> Tensor | None:
    """The (..., groups, 1, keys, size) that is broadcast and reshaped to give `x`."""
    merging = producer(x, "reshape")
    spreading = merging and producer(spread := operands(merging)[0], "broadcast")
    if not spreading or x.rank < 3 or spread.shape[:-4] + spread.shape[-2:] != x.shape[:-3] + x.shape[-2:]:
        return None
    (source,) = operands(spreading)
    is_repeated = spread.rank == x.rank + 1 and source.shape == (*spread.shape[:-3], 1, *spread.shape[-2:])
    return source if is_repeated and all(isinstance(size, int) for size in spread.shape[-4:-2]) else None


RULES = (spelled_out_attention, shrink_bias, share_repeated_heads)
