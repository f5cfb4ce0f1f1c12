"""The `ai.onnx.ml` operators that fall back give onnxruntime's results, or are refused."""

import numpy as np
import pytest
from onnx import helper
from support.onnx_models import assert_same, declare, floats, make_model, node, run_oracle, session

import fuseline
from fuseline.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:.*reference evaluator")

X = floats(12, 2) * 3
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [1, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
LEAVES = {"class_treeids": [0, 0], "class_nodeids": [1, 2], "class_ids": [0, 0], "class_weights": [-0.2, 0.3]}
CLASSIFIER = STUMP | LEAVES | {"classlabels_int64s": [4, 7]}
REGRESSOR = STUMP | {key.replace("class", "target"): value for key, value in LEAVES.items()} | {"n_targets": 1}
SVM = {
    "coefficients": [1.0, -0.5],
    "support_vectors": [1.0, 2.0, -1.0, 0.5],
    "vectors_per_class": [1, 1],
    "rho": [0.1],
    "kernel_params": [0.1, 0.0, 3.0],
    "classlabels_ints": [4, 7],
}


def model_of(name, x, attrs):
    outputs = ["label", "scores"] if name.endswith("Classifier") else ["y"]
    operator = node(name, ["x"], outputs, domain="ai.onnx.ml", **attrs)
    model = make_model([operator], [declare("x", x.dtype, x.shape)], outputs)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return model


def check(name, x, attrs):
    model = model_of(name, x, attrs)
    actual, expected = fuseline.load(model.SerializeToString())(x), run_oracle(session(model), [x])
    if name.endswith("Classifier"):
        np.testing.assert_array_equal(actual[0], expected[0], strict=True)
        actual, expected = actual[1:], expected[1:]
    assert_same(actual, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int32"])
@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("Scaler", {"offset": [0.5, 1.0], "scale": [0.3, 2.0]}),
        ("Normalizer", {"norm": "MAX"}),
        ("Normalizer", {"norm": "L2"}),
        ("FeatureVectorizer", {"inputdimensions": [3]}),
        ("SVMClassifier", SVM),
        ("TreeEnsembleClassifier", CLASSIFIER),
    ],
)
def test_results_are_float32_whatever_the_input(name, attrs, dtype):
    check(name, X.astype(dtype), attrs)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("weights", [[0.2, 0.9], [-0.2, 0.3], [0.0, 0.5]])
@pytest.mark.parametrize("more", [{}, {"base_values": [0.1], "classlabels_int64s": None, "classlabels_strings": "ny"}])
def test_binary_tree(transform, weights, more):
    more = {key: value and list(value) for key, value in more.items()}
    check("TreeEnsembleClassifier", X, CLASSIFIER | more | {"class_weights": weights, "post_transform": transform})


def test_nan_differs_from_a_threshold():
    check("TreeEnsembleRegressor", X * np.nan, REGRESSOR | {"nodes_modes": ["BRANCH_NEQ", "LEAF", "LEAF"]})


def test_intercepts_default_to_zero():
    check("LinearRegressor", X, {"coefficients": [0.5, 2.0]})


def test_categories_of_floats_are_truncated():
    check("OneHotEncoder", X, {"cats_int64s": [0, 1, 2]})


@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("TreeEnsembleClassifier", CLASSIFIER | {"class_ids": [1, 1]}),
        ("TreeEnsembleClassifier", CLASSIFIER | {"base_values": [0.1, 0.2]}),
        ("TreeEnsembleClassifier", CLASSIFIER | {"post_transform": "PROBIT"}),
        ("TreeEnsembleRegressor", REGRESSOR | {"n_targets": 2, "aggregate_function": "MIN"}),
        ("LinearClassifier", {"coefficients": [1.0, 2.0], "intercepts": [0.5], "classlabels_ints": [4, 7]}),
        ("SVMClassifier", SVM | {"coefficients": [1.0, 0.5]}),
    ],
)
def test_forms_that_the_evaluator_gets_wrong_are_refused(name, attrs):
    with pytest.raises(UnsupportedError, match=f"cannot run ai.onnx.ml::{name} with"):
        fuseline.load(model_of(name, X, attrs).SerializeToString())(X)
