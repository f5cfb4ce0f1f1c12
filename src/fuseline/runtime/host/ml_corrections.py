"""Where ONNX's reference evaluator is wrong about `ai.onnx.ml`. Each fault is corrected or refused."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Attributes = Mapping[str, Any]
Evaluate = Callable[[Sequence[Any]], list[Any]]

DOMAIN = "ai.onnx.ml"
_COMPUTED_IN_FLOATS = ("Scaler", "Normalizer", "FeatureVectorizer", "Regressor", "Classifier")


def unsupported_form(name: str, attrs: Attributes) -> str | None:
    """What the evaluator would get wrong about this operator, beyond what is corrected here."""
    labels, transform = len(_labels(attrs)), attrs.get("post_transform", "NONE")
    if "base_values_as_tensor" in attrs:
        return "base_values_as_tensor"
    if name.endswith("Classifier") and transform == "PROBIT" and (labels == 2 or name == "LinearClassifier"):
        return "the PROBIT transform"
    if _is_binary_tree(attrs) and (labels != 2 or attrs["class_ids"][0] or len(attrs.get("base_values", ())) > 1):
        return "weights for one class, other than a binary classifier's with class id 0 and at most one base value"
    if name == "TreeEnsembleRegressor":
        leaves = Counter(zip(attrs.get("target_treeids", ()), attrs.get("target_nodeids", ()), strict=False))
        is_sum = attrs.get("aggregate_function", "SUM") in ("SUM", "AVERAGE") and not any(attrs.get("base_values", ()))
        if not is_sum and min(leaves.values(), default=0) < attrs.get("n_targets", 1):
            return "leaves that weigh only some targets, under base values, MIN or MAX"
    if name == "LinearClassifier" and labels == 2 and len(attrs.get("intercepts", ())) == 1 and transform != "LOGISTIC":
        return "one score for two classes"
    if name == "SVMClassifier":
        if labels > 2 and attrs.get("prob_a"):
            return "probabilities of more than two classes"
        is_plain = attrs.get("vectors_per_class") and min(attrs.get("coefficients", [0])) < 0
        if labels == 2 and not attrs.get("prob_a") and (not is_plain or transform.startswith("SOFTMAX")):
            return "two classes and no support vectors, no negative coefficient or a softmax"
    if np.isnan(attrs.get("keys_floats", ())).any():
        return "NaN as a key"
    return None


def corrected_attributes(name: str, attrs: Attributes) -> Attributes:
    attrs = dict(attrs)
    if name.startswith("Linear") and not attrs.get("intercepts"):  # The evaluator's default is NaN.
        attrs["intercepts"] = [0.0]
    if name.startswith("TreeEnsemble") and isinstance(modes := attrs.get("nodes_modes"), (list, tuple)):
        tracks = attrs.get("nodes_missing_value_tracks_true") or [0] * len(modes)
        pairs = zip(tracks, modes, strict=False)  # NaN differs from every threshold.
        attrs["nodes_missing_value_tracks_true"] = [int(track or mode == "BRANCH_NEQ") for track, mode in pairs]
    if _is_binary_tree(attrs):
        attrs["post_transform"] = "NONE"
    return attrs


def run_corrected(name: str, attrs: Attributes, evaluate: Evaluate, args: Sequence[Any]) -> list[Any]:
    """`evaluate` runs the operator with its corrected attributes."""
    if name.endswith(_COMPUTED_IN_FLOATS):
        args = [x if x.dtype.kind == "f" else x.astype(np.float32) for x in args]
    if name == "OneHotEncoder" and args[0].dtype.kind == "f":
        args = [args[0].astype(np.int64)]
    if name == "Normalizer" and attrs.get("norm", "MAX") == "MAX":  # The evaluator takes the largest magnitude.
        largest = args[0].max(axis=-1, keepdims=True)
        return [args[0] / np.where(largest == 0, 1, largest)]
    results = evaluate(args)
    return _classify_binary(attrs, results[1][:, 1]) if _is_binary_tree(attrs) else results


def _labels(attrs: Attributes) -> Sequence[Any]:
    return next((value for key, value in attrs.items() if key.startswith("classlabels_") and len(value)), ())


def _is_binary_tree(attrs: Attributes) -> bool:
    return len(set(attrs.get("class_ids", ()))) == 1


def _classify_binary(attrs: Attributes, score: Any) -> list[Any]:
    """As on onnxruntime: `score` is a probability unless some weight is negative, and a softmax is not applied."""
    is_margin = min(attrs["class_weights"]) < 0
    labels = np.array(_labels(attrs))[(score > (0 if is_margin else 0.5)).astype(int)]
    if attrs.get("post_transform") == "LOGISTIC":
        return [labels, np.exp(-np.logaddexp(0, np.stack([score, -score], axis=1)))]
    return [labels, np.stack([-score if is_margin else 1 - score, score], axis=1)]
