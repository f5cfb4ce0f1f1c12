"""Linear models."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ops.ml.define import Classify, Floats, Transform, as_rows, ml, table
from fuseline.ops.ml.scores import best, both_classes, checked_labels, label_of, transform_for
from fuseline.ops.onnx.define import Ints
from fuseline.trace import Tensor


def affine(coefficients: Floats, intercepts: Floats, targets: int) -> Transform:
    weights = table("coefficients", coefficients, targets, -1)
    bias = table("intercepts", intercepts if len(intercepts) else [0.0] * targets, targets)
    return lambda x: as_rows(x, features=weights.shape[1]) @ t.constant(weights.T) + t.constant(bias)


@ml("LinearRegressor")
def linear_regressor(
    *, coefficients: Floats, intercepts: Floats = (), targets: int = 1, post_transform: str = "NONE"
) -> Transform:
    if targets < 1:
        raise OperandError(f"it has {targets} targets")
    score, transform = affine(coefficients, intercepts, targets), transform_for(post_transform, targets)
    return lambda x: transform(score(x))


@ml("LinearClassifier")
def linear_classifier(
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Classify:
    labels = checked_labels(classlabels_ints)
    columns = len(intercepts) or len(labels)
    if len(labels) != max(columns, 2):
        raise OperandError(f"it has {len(labels)} class labels for {columns} scores")
    score, transform = affine(coefficients, intercepts, columns), transform_for(post_transform, columns)

    def classify(x: Tensor) -> tuple[Tensor, Tensor]:
        scores = score(x)
        if columns == 1:
            return label_of(scores[:, 0] > 0, labels), both_classes(scores, post_transform, is_margin=False)
        return label_of(best(scores), labels), transform(scores)

    return classify
