"""Support vector machines, as libsvm defines them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64
from fuseline.ops.ml.define import Classify, Floats, Transform, as_rows, ml, table
from fuseline.ops.ml.linear import affine
from fuseline.ops.ml.scores import best, both_classes, checked_labels, label_of, transform_for
from fuseline.ops.onnx.define import Ints, pick
from fuseline.prims.define import Array
from fuseline.trace import Tensor

_MOST_ROUNDS = 100


def _kernel(kind: str, parameters: Floats, support_vectors: Floats, count: int) -> Transform:
    """From samples to their kernel with each support vector."""
    vectors = table("support_vectors", support_vectors, count, -1)
    gamma, offset, degree = table("kernel_params", parameters if len(parameters) else [0, 0, 0], 3).tolist()

    def products(x: Tensor) -> Tensor:
        return x @ t.constant(vectors.T)

    def radial(x: Tensor) -> Tensor:
        """The square is not expanded into products, which would cancel for features far from zero."""
        differences = x[:, :, None] - t.constant(np.ascontiguousarray(vectors.T))
        return t.exp(-gamma * t.reduce(differences * differences, "add", [1]))

    kernels: dict[str, Transform] = {
        "LINEAR": products,
        "POLY": lambda x: t.power(gamma * products(x) + offset, degree),
        "RBF": radial,
        "SIGMOID": lambda x: t.tanh(gamma * products(x) + offset),
    }
    kernel = pick("kernel_type", kind, kernels)
    return lambda x: kernel(as_rows(x, features=vectors.shape[1]))


@ml("SVMRegressor")
def svm_regressor(
    *,
    coefficients: Floats,
    rho: Floats,
    n_supports: int = 0,
    support_vectors: Floats = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Transform:
    """onnxruntime ignores `post_transform`."""
    score = affine(coefficients, table("rho", rho[:1], 1).tolist(), 1)
    kernel = _kernel(kernel_type, kernel_params, support_vectors, n_supports) if n_supports > 0 else None
    if kernel:
        table("coefficients", coefficients, n_supports)

    def regress(x: Tensor) -> Tensor:
        scores = score(kernel(x) if kernel else x)
        return t.where(scores > 0, t.constant(1.0), -1) if one_class else scores

    return regress


def _pair_places(classes: int) -> Array:
    """For any two classes, in either order, the number of their pair."""
    places, (first, second) = np.zeros((classes, classes), INT64), np.triu_indices(classes, 1)
    places[first, second] = places[second, first] = range(len(first))
    return places


def _contests(coefficients: Floats, vectors_per_class: Ints) -> Transform:
    """From the kernels to the weighted sum, in float64, for each pair of classes. Only their own vectors count."""
    counts, classes = np.array(vectors_per_class)[:, None], len(vectors_per_class)
    against = table("coefficients", coefficients, classes - 1, counts.sum()).T  # Each other class, in order.
    steps, (first, second) = np.arange(counts.max()), np.triu_indices(classes, 1)
    vectors = np.where(steps < counts, counts.cumsum(0) - counts + steps, 0)  # By class, padded to one length.
    weights = against[vectors] * (steps < counts)[..., None]

    def contests(kernels: Tensor) -> Tensor:
        by_class = t.transpose(t.gather(t.cast(kernels, FLOAT64), [t.constant(vectors)], 1), [1, 0, 2])
        shares = t.transpose(by_class @ t.constant(weights, FLOAT64), [1, 0, 2])
        sides = (first, second - 1), (second, first)
        of_first, of_second = (t.gather(shares, list(map(t.constant, side)), 1) for side in sides)
        return of_first + of_second

    return contests


def _votes(sums: Tensor, classes: int) -> Tensor:
    """How many contests each class wins. A positive sum is a win for the first of its pair."""
    first_wins = t.gather(sums > 0, [t.constant(_pair_places(classes))], 1)
    is_first = np.triu(np.ones((classes, classes), BOOL), 1)
    return t.reduce(t.cast(t.where(first_wins, t.constant(is_first), t.constant(is_first.T.copy())), INT32), "add", [2])


def _couple(pairs: Tensor, classes: int) -> Tensor:
    """Each class's probability, from that of the first in each pair, by Wu, Lin and Weng's second method.

    It stops far short of the limit, so it has to take libsvm's very steps: a class at a time, until a row is settled.
    """
    row, column = t.iota(classes)[:, None, None], t.iota(classes)[:, None]
    # Samples go last, across the lanes.
    spread = t.gather(t.transpose(pairs, [1, 0]), [t.constant(_pair_places(classes))])
    wins = t.where(row < column, spread, t.where(row > column, 1 - spread, 0))
    losses = t.transpose(wins, [1, 0, 2])
    q = t.where(t.equal(row, column), t.reduce(losses * losses, "add", [1], keepdims=True), -losses * wins)

    def improve(_: Tensor, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        (p,) = carried
        qp = t.reduce(q * p, "add", [1])
        pqp = t.reduce(p * qp, "add", [0])
        is_open = t.reduce(abs(qp - pqp), "max", [0]) >= 0.005 / classes
        improved = t.loop(classes, None, [p, qp, pqp], adjust)[0][0]
        return t.reduce(is_open, "max"), [t.where(is_open, improved, p)], []

    def adjust(which: Tensor, carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        p, qp, pqp = carried
        own_row, own_qp = t.gather(q, [which]), t.gather(qp, [which])
        own_q = t.gather(own_row, [which])
        change = (pqp - own_qp) / own_q
        total = 1 + change
        pqp = (pqp + change * (change * own_q + 2 * own_qp)) / total / total
        p = t.where(t.equal(column, which), p + change, p) / total
        return t.constant(True, BOOL), [p, (qp + change * own_row) / total, pqp], []

    even = t.full([classes, pairs.shape[0]], 1 / classes, FLOAT32)
    return t.transpose(t.loop(_MOST_ROUNDS, None, [even], improve)[0][0], [1, 0])


@ml("SVMClassifier")
def svm_classifier(
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    vectors_per_class: Ints = (),
    support_vectors: Floats = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    post_transform: str = "NONE",
) -> Classify:
    labels = checked_labels(classlabels_ints)
    classes, transform = len(labels), transform_for(post_transform, len(labels))
    if not any(vectors_per_class):
        return _linear_classifier(coefficients, rho, labels, transform, has_probabilities=len(prob_a) > 0)
    if len(vectors_per_class) != classes or classes < 2 or min(vectors_per_class) < 0:
        raise OperandError(f"vectors_per_class is {tuple(vectors_per_class)}, but there are {classes} classes")
    kernel = _kernel(kernel_type, kernel_params, support_vectors, sum(vectors_per_class))
    contests, count = _contests(coefficients, vectors_per_class), classes * (classes - 1) // 2
    bias = table("rho", rho[:count], count)
    fitted = [table(name, x[:count], count) for name, x in (("prob_a", prob_a), ("prob_b", prob_b)) if len(prob_a)]

    def classify(x: Tensor) -> tuple[Tensor, Tensor]:
        sums = contests(kernel(x)) + t.constant(bias, FLOAT64)
        label, scores = label_of(t.arg_extreme(_votes(sums, classes), "max", 1), labels), t.cast(sums, FLOAT32)
        if fitted:
            pairs = t.sigmoid(-(scores * t.constant(fitted[0]) + t.constant(fitted[1])))
            return label, transform(_couple(t.clamp(pairs, 1e-7, 1 - 1e-7), classes))
        if classes == 2:
            return label, both_classes(scores, post_transform, is_margin=post_transform == "NONE")
        return label, transform(scores)

    return classify


def _linear_classifier(
    coefficients: Floats, rho: Floats, labels: Ints, transform: Transform, has_probabilities: bool
) -> Classify:
    score = affine(coefficients, table("rho", rho[:1], 1).tolist() * len(labels), len(labels))

    def classify(x: Tensor) -> tuple[Tensor, Tensor]:
        scores = score(x)
        choice = best(scores)
        if len(labels) == 2 and not has_probabilities:  # onnxruntime gives the second class if either score is high.
            peak = t.reduce(scores, "max", [1])
            choice = t.where(peak >= 0.5 if min(coefficients) >= 0 else peak > 0, 1, choice)
        return label_of(choice, labels), transform(scores)

    return classify
