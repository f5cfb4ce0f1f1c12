"""Loss functions."""

from __future__ import annotations

import math

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.types import FLOATS
from fuseline.ops.aten import layouts
from fuseline.ops.aten.activations import log_softmax
from fuseline.ops.aten.arguments import Floating
from fuseline.ops.aten.define import aten, pointwise
from fuseline.ops.aten.indexing import gather
from fuseline.ops.aten.linear import pairwise_distance
from fuseline.ops.composites import arithmetic
from fuseline.ops.composites.selection import not_negative
from fuseline.trace import Tensor

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else t.mean(losses) if reduction == _MEAN else t.reduce(losses, "add")


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * t.cast(weight, losses.dtype)


@pointwise("mse_loss")
def mse_loss(x: Floating, target: Floating, reduction: int = _MEAN) -> Tensor:
    gap = x - target
    return _reduced(gap * gap, reduction)


@pointwise("l1_loss")
def l1_loss(x: Floating, target: Floating, reduction: int = _MEAN) -> Tensor:
    return _reduced(abs(x - target), reduction)


@pointwise("smooth_l1_loss")
def smooth_l1_loss(x: Floating, target: Floating, reduction: int = _MEAN, beta: float = 1.0) -> Tensor:
    gap = abs(x - target)
    return _reduced(t.where(gap < beta, gap * gap * 0.5 / beta, gap - 0.5 * beta), reduction)


@pointwise("huber_loss")
def huber_loss(x: Floating, target: Floating, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    return smooth_l1_loss(x, target, reduction, delta) * delta


@pointwise("soft_margin_loss")
def soft_margin_loss(x: Floating, target: Floating, reduction: int = _MEAN) -> Tensor:
    return _reduced(arithmetic.softplus(-x * target), reduction)


@aten("binary_cross_entropy", layout=layouts.like_first)
def binary_cross_entropy(x: Floating, target: Floating, weight: Tensor | None = None, reduction: int = _MEAN) -> Tensor:
    t.require_all((x >= 0) & (x <= 1), "a probability is not between 0 and 1")
    losses = (target - 1) * t.maximum(t.log1p(-x), -100) - target * t.maximum(t.log(x), -100)
    return _reduced(_weighted(losses, weight), reduction)


@aten("binary_cross_entropy_with_logits", layout=layouts.led_by_second)
def binary_cross_entropy_with_logits(
    x: Floating,
    target: Floating,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    surprise = arithmetic.softplus(-x)
    if pos_weight is not None:
        surprise = surprise * ((t.cast(pos_weight, x.dtype) - 1) * target + 1)
    return _reduced(_weighted((1 - target) * x + surprise, weight), reduction)


@aten("kl_div", layout=layouts.led_by_second)
def kl_div(x: Floating, target: Floating, reduction: int = _MEAN, log_target: bool = False) -> Tensor:
    if log_target:
        return _reduced(t.exp(target) * (target - x), reduction)
    return _reduced(t.where(t.equal(target, 0), 0, target * t.log(target)) - target * x, reduction)


@pointwise("poisson_nll_loss")
def poisson_nll_loss(x: Floating, target: Floating, log_input: bool, full: bool, eps: float, reduction: int) -> Tensor:
    losses = t.exp(x) - target * x if log_input else x - target * t.log(x + eps)
    if full:
        stirling = target * t.log(target) - target + 0.5 * t.log(target * (2 * math.pi))
        losses = losses + t.where(target <= 1, 0, stirling)
    return _reduced(losses, reduction)


@aten("hinge_embedding_loss", layout=layouts.led_by_last)
def hinge_embedding_loss(x: Floating, target: Floating, margin: float = 1.0, reduction: int = _MEAN) -> Tensor:
    apart = t.where(t.equal(target, 1), 0, t.maximum(margin - x, 0))
    return _reduced(apart + t.where(t.equal(target, -1), 0, x), reduction)


@aten("margin_ranking_loss", layout=layouts.led_by_last)
def margin_ranking_loss(
    input1: Floating, input2: Floating, target: Floating, margin: float = 0.0, reduction: int = _MEAN
) -> Tensor:
    return _reduced(t.maximum(margin - target * (input1 - input2), 0), reduction)


@aten("cosine_embedding_loss")
def cosine_embedding_loss(
    input1: Floating, input2: Floating, target: Tensor, margin: float = 0.0, reduction: int = _MEAN
) -> Tensor:
    first, second = (t.reduce(x * x, "add", [-1]) + 1e-12 for x in (input1, input2))
    cosine = t.reduce(input1 * input2, "add", [-1]) / t.sqrt(first * second)
    apart = t.where(t.equal(target, -1), t.maximum(cosine - margin, 0), 0)
    return _reduced(t.where(t.equal(target, 1), 1 - cosine, apart), reduction)


@aten("triplet_margin_loss")
def triplet_margin_loss(
    anchor: Floating,
    positive: Floating,
    negative: Floating,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = _MEAN,
) -> Tensor:
    far = pairwise_distance(anchor, negative, p, eps)
    far = t.minimum(far, pairwise_distance(positive, negative, p, eps)) if swap else far
    return _reduced(t.maximum(margin + pairwise_distance(anchor, positive, p, eps) - far, 0), reduction)


def _class_axis(x: Tensor) -> int:
    if not x.rank:
        raise OperandError("a classification loss needs an axis of classes")
    return min(x.rank - 1, 1)


def _by_class(x: Tensor, weight: Tensor | None) -> Tensor:
    """`x` with each class's entries weighted."""
    return x if weight is None else _weighted(x, t.reshape(weight, [weight.size, *[1] * (x.rank - 2)]))


@aten("nll_loss_forward", "nll_loss2d_forward")
def nll_loss_forward(
    x: Floating, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The loss, and the total weight of the targets that count."""
    axis = _class_axis(x)
    target = t.assume_shape(target, x.shape[:axis] + x.shape[axis + 1 :]) if axis else t.reshape(target, ())
    ignored = t.equal(target, ignore_index)
    classes = t.where(ignored, 0, target)
    shares = t.constant(1, x.dtype) if weight is None else t.gather(t.cast(weight, x.dtype), [not_negative(classes)])
    losses = t.where(ignored, 0, -t.squeeze(gather(x, axis, t.unsqueeze(classes, axis)), axis) * shares)
    total = t.reduce(t.where(ignored, 0, shares), "add")
    if reduction == _NONE:
        return losses, t.constant(0, x.dtype) if axis else total
    return t.reduce(losses, "add") / total if reduction == _MEAN else t.reduce(losses, "add"), total


@aten("nll_loss", "nll_loss2d", "nll_loss_nd")
def nll_loss(
    x: Floating, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN, ignore_index: int = -100
) -> Tensor:
    return nll_loss_forward(x, target, weight, reduction, ignore_index)[0]


@aten("cross_entropy_loss")
def cross_entropy_loss(
    x: Floating,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    axis = _class_axis(x)
    scores, count = log_softmax(x, axis), x.shape[axis]
    if target.dtype in FLOATS:
        wanted = t.cast(target, x.dtype) * (1 - label_smoothing) + t.constant(label_smoothing, x.dtype) / count
        return _reduced(-t.reduce(_by_class(scores * wanted, weight), "add", [axis]), reduction)
    loss, total = nll_loss_forward(scores, target, weight, reduction, ignore_index)
    if not label_smoothing:
        return loss
    spread = t.where(t.equal(target, ignore_index), 0, -t.reduce(_by_class(scores, weight), "add", [axis]))
    spread = t.reduce(spread, "add") / total if reduction == _MEAN else _reduced(spread, reduction)
    return loss * (1 - label_smoothing) + spread * label_smoothing / count
