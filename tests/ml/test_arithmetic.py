"""The other operators of `ai.onnx.ml` that compute, and TfIdfVectorizer, against onnxruntime."""

import numpy as np
import pytest
from support.onnx_models import floats
from support.seeded import RNG
from support.tabular import check, check_node, load, one_node, samples, texts

from fuseline.errors import FormatError, FuselineError

X = floats(21, 3) * 2
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
slow = pytest.mark.slow


def normal(count):
    return RNG.normal(size=count).tolist()


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=slow), "int64"])
@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("Scaler", {"offset": [0.5, 1.0, 2.0], "scale": [0.3, 2.0, -1.0]}),
        ("Normalizer", {"norm": "MAX"}),
        ("Normalizer", {"norm": "L1"}),
        ("Normalizer", {"norm": "L2"}),
        ("FeatureVectorizer", {"inputdimensions": [5]}),
        ("OneHotEncoder", {"cats_int64s": [1, -1, 0, 1]}),
    ],
)
def test_features_become_float32(name, attrs, dtype):
    check_node(name, np.concatenate([X, 0 * X[:1]]).astype(dtype), **attrs)


@pytest.mark.parametrize(
    ("name", "arrays", "attrs"),
    [
        ("Imputer", [samples(9, 3)], {"imputed_value_floats": [5.0, 6.0, 7.0], "replaced_value_float": np.nan}),
        ("Imputer", [samples(9, 3, "int64")], {"imputed_value_int64s": [5, 6], "replaced_value_int64": -1}),
        ("Binarizer", [X], {"threshold": 0.5}),
        ("OneHotEncoder", [samples(9, 2)], {"cats_int64s": [0, 1, 3]}),
        ("OneHotEncoder", [texts("b", "?", "a")], {"cats_strings": ["a", "b"]}),
        ("ArrayFeatureExtractor", [X, np.array([[2], [0]])], {}),
        ("ArrayFeatureExtractor", [X[0], np.array([1, 1, 2])], {}),
        ("FeatureVectorizer", [X, X[:, :1].copy()], {"inputdimensions": [2, 2]}),
        ("LabelEncoder", [samples(9, 3)], {"keys_floats": [np.nan, 1.0, 1.0, 0.0], "values_int64s": [1, 2, 3, 4]}),
        ("LabelEncoder", [samples(9, 3)], {"keys_floats": [np.nan, 1.0], "values_floats": [5.0, 6.0], "ml": 2}),
        ("LabelEncoder", [np.arange(-3, 70)], {"keys_int64s": range(60, 0, -3), "values_floats": normal(20)}),
        ("LinearRegressor", [X], {"coefficients": normal(3)}),
        ("LinearRegressor", [X[0]], {"coefficients": normal(6), "intercepts": normal(2), "targets": 2}),
        ("SVMRegressor", [X], {"coefficients": normal(3), "rho": [0.5], "kernel_params": [0.0] * 3, "one_class": 1}),
    ],
)
def test_operator(name, arrays, attrs):
    check_node(name, *arrays, **attrs)


def test_probit():
    x = np.linspace(0.02, 0.98, 30, dtype=np.float32)[:, None]
    check_node("LinearRegressor", x, coefficients=[1.0], post_transform="PROBIT", tolerance=1e-4)


@pytest.mark.parametrize("transform", ["NONE", *(pytest.param(name, marks=slow) for name in TRANSFORMS[1:])])
@pytest.mark.parametrize("scores", [1, 3])
def test_linear_classifier(scores, transform):
    x = np.concatenate([X, 0 * X[:1], np.nan * X[:1]]) if transform == "NONE" else X
    attrs = {"coefficients": normal(3 * scores), "intercepts": [0.0] * scores, "post_transform": transform}
    check_node("LinearClassifier", x, classlabels_ints=[7, 4, 5][: max(scores, 2)], **attrs)


def support_vectors(counts, kernel):
    classes, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
    return {
        "classlabels_strings": list("dbca")[:classes],
        "vectors_per_class": counts,
        "support_vectors": normal(3 * sum(counts)),
        "coefficients": normal((classes - 1) * sum(counts)),
        "rho": normal(pairs),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
    }, {"prob_a": normal(pairs), "prob_b": normal(pairs)}


@pytest.mark.parametrize(
    ("counts", "kernel", "has_probabilities"),
    [
        ([2, 3], "POLY", False),
        ([2, 1, 3, 2], "RBF", True),
        pytest.param([2, 3], "SIGMOID", True, marks=slow),
        pytest.param([2, 0, 3], "LINEAR", False, marks=slow),
    ],
)
def test_svm_classifier(counts, kernel, has_probabilities):
    attrs, fitted = support_vectors(counts, kernel)
    check(one_node("SVMClassifier", [X], **attrs | (fitted if has_probabilities else {})), [X], [X[:1]])


@slow
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_svm_transforms(transform):
    check_node("SVMClassifier", X, post_transform=transform, **support_vectors([2, 3], "RBF")[0])
    for classes in 2, 3:
        attrs = {"coefficients": normal(3 * classes), "rho": [0.1], "kernel_params": [0.0] * 3}
        check_node("SVMClassifier", X, post_transform=transform, classlabels_ints=range(4, 4 + classes), **attrs)


@pytest.mark.parametrize(
    ("mode", "lengths", "skips"), [("TF", (1, 3), 0), ("IDF", (2, 2), 2), pytest.param("TFIDF", (1, 3), 3, marks=slow)]
)
def test_ngrams(mode, lengths, skips):
    pool = [5, 9, 7, *(5, 5), *(9, 7), *(7, 8), *(5, 9, 7), *(8, 8, 5)]
    attrs = {"ngram_counts": [0, 3, 9], "ngram_indexes": RNG.permutation(8).tolist(), "weights": normal(8)}
    attrs |= {"mode": mode, "min_gram_length": lengths[0], "max_gram_length": lengths[1], "max_skip_count": skips}
    x = RNG.choice([5, 7, 8, 9, 2], (6, 60))
    model = one_node("TfIdfVectorizer", [x], domain="", pool_int64s=pool, **attrs)
    assert check(model, [x], [x[:, :2].copy()], [x[:, :0].copy()]).stats.compilations == 1


@pytest.mark.parametrize(
    ("name", "arrays", "attrs", "message"),
    [
        ("OneHotEncoder", [np.array([3])], {"cats_int64s": [0, 1], "zeros": 0}, "unknown category"),
        ("Binarizer", [X * np.nan], {}, "holds NaN"),
        ("ArrayFeatureExtractor", [X, np.array([-1])], {}, "index -1 is out of range"),
        ("LinearRegressor", [X], {"coefficients": [1.0, 2.0]}, "takes 2 features, but was given 3"),
        ("Scaler", [X], {"offset": [1.0, 2.0], "scale": [1.0, 2.0]}, "takes 2 features, but was given 3"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(name, arrays, attrs, message):
    with pytest.raises(FuselineError, match=f"{name}.*{message}"):
        load(one_node(name, arrays, **attrs))(*arrays)


@pytest.mark.parametrize(
    ("name", "attrs", "message"),
    [
        ("LinearRegressor", {"coefficients": [1.0] * 3, "targets": 2}, "has 3 values, but needs a multiple of 2"),
        ("LinearClassifier", {"coefficients": [1.0] * 3}, "no class labels"),
        ("SVMClassifier", support_vectors([2, 3], "RBF")[0] | {"coefficients": [1.0]}, "coefficients has 1 values"),
        ("LabelEncoder", {"keys_strings": ["a"], "values_int64s": [1, 2]}, "1 keys, but 2 values"),
        ("Normalizer", {"norm": "L3"}, "norm is 'L3'"),
    ],
)
def test_malformed_attributes_are_refused_at_load(name, attrs, message):
    with pytest.raises(FormatError, match=f"{name}.* is malformed: .*{message}"):
        load(one_node(name, [X], **attrs))


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances_between_rows(metric):
    a, b = (RNG.normal(size=(rows, 5)).astype(np.float32) for rows in (3, 19))
    model = check_node("CDist", a, b, domain="com.microsoft", metric=metric)
    with pytest.raises(FuselineError):
        model(a, b[:, :1])
