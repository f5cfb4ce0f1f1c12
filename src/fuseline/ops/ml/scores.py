"""From a model's raw scores, a row for each sample, to its labels and probabilities."""

from __future__ import annotations

import math

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.types import INT64
from fuseline.ops.composites.normalization import softmax
from fuseline.ops.ml.define import Transform
from fuseline.ops.onnx.define import Ints, pick
from fuseline.trace import Tensor


def _probit(p: Tensor) -> Tensor:
    """By Winitzki's formula for the inverse of erf, as on onnxruntime. It is good to about three digits."""
    x, a = 2 * p - 1, 0.147
    log = t.log((1 - x) * (1 + x))
    middle = 2 / (3.14159 * a) + 0.5 * log
    size = math.sqrt(2) * t.sqrt(t.sqrt(middle * middle - log * (1 / a)) - middle)
    return t.where(x < 0, -size, size)


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    peak = t.reduce(scores, "max", [1], keepdims=True)
    powers = t.where(abs(scores) <= 1e-7, 0, t.exp(scores - peak))
    return powers / t.reduce(powers, "add", [1], keepdims=True)


TRANSFORMS: dict[str, Transform] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: softmax(scores, axis=1),
    "LOGISTIC": t.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def transform_for(name: str, columns: int) -> Transform:
    """onnxruntime applies only PROBIT to a single score."""
    transform = pick("post_transform", name, TRANSFORMS)
    return transform if columns > 1 or name == "PROBIT" else TRANSFORMS["NONE"]


def both_classes(score: Tensor, transform: str, is_margin: bool) -> Tensor:
    """Two columns from the second class's one, which is a margin about 0 or else a probability. No softmax applies."""
    is_first = t.constant([True, False])
    if transform == "LOGISTIC":
        return t.sigmoid(t.where(is_first, -score, score))
    if transform == "PROBIT":
        return _probit(t.where(is_first, 1 - score, score))
    return t.where(is_first, -score if is_margin else 1 - score, score)


def best(scores: Tensor) -> Tensor:
    """The first of each row's highest scores. As on onnxruntime, NaN wins only if it comes first."""
    is_missing = t.is_nan(scores)
    stand_in = t.where(t.equal(t.positions(scores.shape, 1), 0), t.constant(math.inf, scores.dtype), -math.inf)
    return t.arg_extreme(t.where(is_missing, stand_in, scores), "max", 1)


def checked_labels(labels: Ints) -> Ints:
    if not len(labels):
        raise OperandError("it has no class labels")
    return labels


def label_of(choice: Tensor, labels: Ints) -> Tensor:
    """`choice` is a class's number, or for two classes whether it is the second."""
    choice = t.cast(choice, INT64)
    is_plain = np.array_equal(labels, range(len(labels)))
    return choice if is_plain else t.gather(t.constant(np.asarray(labels, INT64)), [choice])
