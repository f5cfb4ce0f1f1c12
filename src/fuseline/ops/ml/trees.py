"""The three operators for tree ensembles."""

from __future__ import annotations

import abc
import math
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.types import FLOAT32, FLOAT64
from fuseline.ops.ml.define import as_rows, ml, precision_of
from fuseline.ops.ml.forest import Forest, always_weighed, column, read_named_nodes, read_numbered_nodes
from fuseline.ops.ml.scores import TRANSFORMS, best, both_classes, checked_labels, label_of, transform_for
from fuseline.ops.ml.tables import totals_of
from fuseline.ops.onnx.define import Ints, pick
from fuseline.prims.define import Array
from fuseline.structs import frozen
from fuseline.trace import Tensor

_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}  # In the order of TreeEnsemble's numbers.


@frozen
class Ensemble(abc.ABC):
    forest: Forest
    targets: int
    base: Array
    transform: str

    def __post_init__(self) -> None:
        pick("post_transform", self.transform, TRANSFORMS)

    @abc.abstractmethod
    def __call__(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]: ...

    @property
    def weighed(self) -> Array:
        """Whether any leaf weighs each target."""
        return np.bincount(self.forest.targets, minlength=self.targets) > 0

    def is_scored(self, rows: Tensor) -> Tensor:
        """Whether any leaf that a row reaches weighs each target, even by 0. It seldom takes a second pass to tell."""
        if np.array_equal(always_weighed(self.forest, self.targets), self.weighed):
            return t.constant(self.weighed[None])
        counting = replace(self.forest, weights=np.ones_like(self.forest.weights))
        return totals_of(rows, counting, self.targets, "add") > 0


@frozen
class _Regressor(Ensemble):
    aggregate: str
    keeps_dtype: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        rows, combine = as_rows(x, precision_of(x)), _AGGREGATES[self.aggregate]
        scores = totals_of(rows, self.forest, self.targets, combine)
        if self.aggregate == "AVERAGE":
            scores = scores / len(self.forest.roots)
        if combine != "add":
            scores = t.where(t.is_nan(scores), 0, scores)
        if self.base.size:
            scores = scores + t.constant(self.base, scores.dtype)
        if self.base.size > 1:  # On onnxruntime, a target that nothing has weighed gets no base value.
            scores = t.where(self.is_scored(rows), scores, 0)
        return t.cast(transform_for(self.transform, self.targets)(scores), x.dtype if self.keeps_dtype else FLOAT32)


@frozen
class _Classifier(Ensemble):
    labels: Ints

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = as_rows(x, precision_of(x))
        if self.targets == 1:  # onnxruntime gives 0 or 1, whatever the label.
            scores = totals_of(rows, self.forest, 1, "add") + float(self.base.sum())
            label, scores = label_of(scores[:, 0] > 0, [0, 1]), transform_for(self.transform, 1)(scores)
        else:
            label, scores = self._of_two(rows) if self.targets == 2 else self._of_many(rows)
        return label, t.cast(scores, FLOAT32)

    def _of_many(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A class that nothing has weighed cannot win."""
        scores = totals_of(rows, self.forest, self.targets, "add")
        if self.base.size:
            scores = scores + t.constant(np.pad(self.base, (0, self.targets - self.base.size)), scores.dtype)
        contenders = scores
        if self.base.size < self.targets:
            contenders = t.where(
                self.is_scored(rows) | t.constant(np.arange(self.targets) < self.base.size), scores, -math.inf
            )
        return label_of(best(contenders), self.labels), TRANSFORMS[self.transform](scores)

    def _of_two(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Converters weigh class 0 alone, and mean the score of class 1. Other forms are as on onnxruntime."""
        base, transform = [*self.base.tolist(), 0.0, 0.0], TRANSFORMS[self.transform]
        is_single, is_margin = self.weighed.sum() == 1, bool((self.forest.weights < 0).any())
        threshold = 0.5 if is_single and not is_margin else 0
        if not self.weighed[1]:
            score = totals_of(rows, self.forest, 1, "add") + base[0]
            if self.base.size == 2:
                scores = transform(t.concat([score, t.full(score.shape, 0, score.dtype)], 1))
            else:
                scores = both_classes(score, self.transform, is_margin)
            return label_of(score[:, 0] > threshold, self.labels), scores
        totals = totals_of(rows, self.forest, 2, "add")
        is_scored = t.broadcast_to(self.is_scored(rows), totals.shape)
        alone, has_second = totals[:, :1] + base[0], is_scored[:, 1:]
        first, second = (
            (-totals[:, :1] - base[1], totals[:, :1] + base[1]) if self.base.size == 2 else (alone, totals[:, 1:])
        )
        first, score = (
            t.where(has_second, first, alone),
            t.where(has_second, second, t.where(is_scored[:, :1], alone, 0)),
        )
        scores = transform(t.where(is_scored, t.concat([first, second], 1), 0))
        if self.base.size < 2:
            scores = t.where(has_second, scores, both_classes(alone, self.transform, is_margin=True))
        return label_of(score[:, 0] > threshold, self.labels if is_single else [0, 1]), scores


def _base_values(attrs: dict[str, Any], *counts: int) -> Array:
    base = column(attrs, "base_values", dtype=FLOAT64)
    if len(base) not in counts:
        raise OperandError(f"it has {len(base)} base_values for {max(counts)} targets")
    return base


@ml("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    *, n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE", **attrs: Any
) -> Ensemble:
    pick("aggregate_function", aggregate_function, _AGGREGATES)
    forest = read_named_nodes(attrs, "target", n_targets)
    return _Regressor(forest, n_targets, _base_values(attrs, 0, n_targets), post_transform, aggregate_function)


@ml("TreeEnsembleClassifier")
def tree_ensemble_classifier(*, classlabels_int64s: Ints = (), post_transform: str = "NONE", **attrs: Any) -> Ensemble:
    classes = len(checked_labels(classlabels_int64s))
    forest, base = read_named_nodes(attrs, "class", classes), _base_values(attrs, *range(classes + 1))
    return _Classifier(forest, classes, base, post_transform, classlabels_int64s)


@ml("TreeEnsemble")
def tree_ensemble(*, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **attrs: Any) -> Ensemble:
    aggregate = pick("aggregate_function", str(aggregate_function), dict(zip("0123", _AGGREGATES, strict=True)))
    # These are onnxruntime's numbers. The standard's text has 1 and 2 the other way round.
    names = {"0": "NONE", "1": "LOGISTIC", "2": "SOFTMAX", "3": "SOFTMAX_ZERO", "4": "PROBIT"}
    transform = pick("post_transform", str(post_transform), names)
    return _Regressor(read_numbered_nodes(attrs, n_targets), n_targets, np.empty(0), transform, aggregate, True)
