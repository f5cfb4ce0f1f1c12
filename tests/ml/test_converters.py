"""scikit-learn's, LightGBM's and XGBoost's models, converted with default options, against onnxruntime."""

import importlib
import itertools
import warnings

import numpy as np
import pytest
from support.onnx_models import session
from support.tabular import as_list, assert_equal, load

from fuseline.onnxruntime import InferenceSession

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 6)).astype(np.float32)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2] + 0.3 * RANDOM.normal(size=300)
MISSING = np.where(RANDOM.random(X.shape) < 0.15, np.nan, X)
COUNTS = np.abs(X * 3).astype(np.int64)
TARGETS = {
    "two": (SIGNAL > 0) * 3 + 4,
    "strings": np.array(["low", "middle", "high"])[np.digitize(SIGNAL, [-0.5, 0.5])],
    "three": np.digitize(SIGNAL, [-0.5, 0.5]),
    "binary": (SIGNAL > 0).astype(int),
    "real": SIGNAL,
    "pair": np.stack([SIGNAL, X[:, 3]], 1),
}
FEATURES = {"floats": X, "missing": MISSING, "counts": COUNTS, "doubles": X.astype(float)}
TEXTS = np.array(["Good film", "bad plot here", "good plot, naïve café", "a bad, bad film", "", "the end"], object)

TREES = ["tree.DecisionTree", "tree.ExtraTree", "ensemble.RandomForest", "ensemble.ExtraTrees"]
TREES += ["ensemble.GradientBoosting", "ensemble.HistGradientBoosting", "ensemble.AdaBoost", "ensemble.Bagging"]
CLASSIFIERS = [f"{name}Classifier" for name in (*TREES, "neighbors.KNeighbors", "neural_network.MLP")]
CLASSIFIERS += ["linear_model.LogisticRegression", "linear_model.SGDClassifier", "linear_model.RidgeClassifier"]
CLASSIFIERS += ["svm.SVC", "svm.NuSVC", "svm.LinearSVC", "naive_bayes.GaussianNB", "naive_bayes.BernoulliNB"]
CLASSIFIERS += ["discriminant_analysis.LinearDiscriminantAnalysis", "calibration.CalibratedClassifierCV"]
REGRESSORS = [f"{name}Regressor" for name in (*TREES, "neighbors.KNeighbors", "neural_network.MLP")]
REGRESSORS += [f"linear_model.{name}" for name in ("LinearRegression", "Ridge", "BayesianRidge", "HuberRegressor")]
REGRESSORS += ["svm.SVR", "svm.LinearSVR"]
SCALERS = "StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Normalizer", "Binarizer"
TRANSFORMERS = [f"preprocessing.{name}" for name in (*SCALERS, "PolynomialFeatures", "PowerTransformer")]
TRANSFORMERS += ["decomposition.PCA", "decomposition.TruncatedSVD", "feature_selection.VarianceThreshold"]
TRANSFORMERS += ["cluster.KMeans", "mixture.GaussianMixture", "ensemble.IsolationForest", "svm.OneClassSVM"]
ESTIMATORS = [
    *((name, "floats", target) for name in CLASSIFIERS for target in ("two", "strings")),
    *((name, "floats", "real") for name in REGRESSORS + TRANSFORMERS),
    ("ensemble.RandomForestClassifier", "counts", "strings"),
    ("ensemble.RandomForestClassifier", "missing", "two"),
    ("ensemble.RandomForestRegressor", "floats", "pair"),
    ("ensemble.HistGradientBoostingClassifier", "missing", "strings"),
    ("ensemble.HistGradientBoostingRegressor", "missing", "real"),
    ("linear_model.LogisticRegression", "counts", "three"),
    ("linear_model.Ridge", "doubles", "real"),
    ("naive_bayes.MultinomialNB", "counts", "strings"),
    ("naive_bayes.CategoricalNB", "counts", "two"),
    ("impute.SimpleImputer", "missing", "real"),
    ("impute.KNNImputer", "missing", "real"),
    ("preprocessing.OneHotEncoder", "counts", "real"),
    ("preprocessing.OrdinalEncoder", "counts", "real"),
    ("preprocessing.StandardScaler", "counts", "real"),
]


def make(name, *args, **options):
    pytest.importorskip("sklearn")
    module, _, kind = name.rpartition(".")
    estimator = getattr(importlib.import_module(f"sklearn.{module}"), kind)(*args, **options)
    return estimator.set_params(random_state=0) if "random_state" in estimator.get_params() else estimator


def convert(estimator, sample=None, **options):
    opsets = {"": 21, "ai.onnx.ml": 3}
    return pytest.importorskip("skl2onnx").to_onnx(estimator, sample, target_opset=opsets, **options)


def compare(model, *inputs):
    """Through both interfaces, for all the rows and for one."""
    ours, theirs, loaded = InferenceSession(model.SerializeToString()), session(model), load(model)
    described = [[(x.name, x.type, x.shape) for x in (*s.get_inputs(), *s.get_outputs())] for s in (ours, theirs)]
    assert described[0] == described[1]
    for given in inputs, [x if isinstance(x, dict) else x[:1] for x in inputs]:
        feed = {port.name: x for port, x in zip(theirs.get_inputs(), given, strict=True)}
        assert_equal(as_list(loaded(*given)), theirs.run(None, feed), 1e-4)
        with warnings.catch_warnings(action="error"):
            assert_equal(ours.run(None, feed), as_list(loaded(*given)), 0)
    return loaded


@pytest.mark.parametrize(("name", "features", "target"), ESTIMATORS)
def test_estimator(name, features, target):
    x = FEATURES[features]
    fitted = slice(None) if features == "counts" else slice(200)
    estimator = make(name, **{"n_estimators": 10} if "Isolation" in name else {})
    compare(convert(estimator.fit(x[fitted], TARGETS[target][fitted]), x[:1]), x[200:])


@pytest.mark.parametrize("target", ["two", "strings"])
def test_svm_with_probabilities(target):
    compare(convert(make("svm.SVC", probability=True).fit(X, TARGETS[target]), X[:1]), X)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tree.DecisionTreeClassifier", {"decision_path": True, "decision_leaf": True, "zipmap": False}),
        ("linear_model.LogisticRegression", {"zipmap": "columns"}),
        ("neighbors.KNeighborsClassifier", {"optim": "cdist"}),
    ],
)
def test_options_of_the_converter(name, options):
    compare(convert(make(name).fit(X[:200], TARGETS["strings"][:200]), X[:1], options=options), X[200:])


def test_ensembles_of_other_estimators():
    members = [("trees", make("ensemble.RandomForestClassifier", 5)), ("line", make("linear_model.LogisticRegression"))]
    for ensemble in (
        make("ensemble.VotingClassifier", members, voting="soft", flatten_transform=False),
        make("ensemble.StackingClassifier", members),
        make("multiclass.OneVsRestClassifier", members[1][1]),
    ):
        compare(convert(ensemble.fit(X, TARGETS["strings"]), X[:1]), X)


def test_columns_of_strings_and_numbers():
    pandas = pytest.importorskip("pandas")
    words = {name: RANDOM.choice(list(letters), 300).astype(object) for name, letters in (("a", "xyz"), ("b", "pq"))}
    frame = pandas.DataFrame({"age": MISSING[:, 0], "size": X[:, 1], **words}).astype({"a": object, "b": object})
    numbers = make(
        "pipeline.Pipeline", [("fill", make("impute.SimpleImputer")), ("z", make("preprocessing.StandardScaler"))]
    )
    columns = [
        ("numbers", numbers, ["age", "size"]),
        ("hot", make("preprocessing.OneHotEncoder", handle_unknown="ignore"), ["a", "b"]),
        ("ranks", make("preprocessing.OrdinalEncoder"), ["a", "b"]),
    ]
    steps = [
        ("columns", make("compose.ColumnTransformer", columns)),
        ("trees", make("ensemble.RandomForestClassifier")),
    ]
    model = convert(make("pipeline.Pipeline", steps).fit(frame, TARGETS["strings"]), frame[:1])
    frame.loc[3, "a"] = "unseen"
    assert compare(model, *(frame[[name]].to_numpy() for name in frame)).stats.compilations == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("TfidfVectorizer", {"ngram_range": (1, 2), "sublinear_tf": True}),
        ("CountVectorizer", {"stop_words": ["the", "here"], "binary": True}),
        ("CountVectorizer", {"analyzer": "char", "ngram_range": (1, 3)}),
    ],
)
def test_text(name, options):
    words = make(f"feature_extraction.text.{name}", **options)
    pipeline = make("pipeline.Pipeline", [("words", words), ("line", make("linear_model.LogisticRegression"))])
    pipeline.fit(TEXTS, ["up", "down", "up", "down", "down", "up"])
    # onnxruntime refuses the default locale where that is not installed.
    model = convert(pipeline, TEXTS[:1, None], options={type(words): {"locale": "C"}})
    assert compare(model, np.append(TEXTS, "unseen words")[:, None]).stats.compilations == 1


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("feature_extraction.FeatureHasher", {"n_features": 8, "input_type": "string"}),
        ("impute.SimpleImputer", {"strategy": "most_frequent", "missing_values": ""}),
        ("preprocessing.OneHotEncoder", {"drop": "first"}),
        ("preprocessing.TargetEncoder", {}),
    ],
)
def test_transformer_of_strings(name, options):
    x = np.resize(TEXTS, (300, 1))
    compare(convert(make(name, **options).fit(x, TARGETS["binary"]), x[:1]), x)


def test_dictionaries():
    types = pytest.importorskip("skl2onnx.common.data_types")
    rows = [{"a": 1.0, "b": 2.0}, {"c": 3.0}, {"a": -1.0}]
    steps = [("keys", make("feature_extraction.DictVectorizer")), ("line", make("linear_model.Ridge"))]
    declared = types.DictionaryType(types.StringTensorType([1]), types.FloatTensorType([1]))
    compare(convert(make("pipeline.Pipeline", steps).fit(rows, [1, 2, 3]), initial_types=[("x", declared)]), rows[0])


def boosted(library, estimator, x):
    tools, types = (pytest.importorskip(name) for name in ("onnxmltools", "onnxmltools.convert.common.data_types"))
    declared = types.Int64TensorType if x.dtype == np.int64 else types.FloatTensorType
    return getattr(tools, f"convert_{library}")(estimator, initial_types=[("x", declared([None, x.shape[1]]))])


@pytest.mark.parametrize(
    ("target", "features"),
    [("strings", "counts"), *itertools.product(["two", "strings", "real"], ["missing", "categories"])],
)
def test_lightgbm(target, features):
    lightgbm, x = pytest.importorskip("lightgbm"), FEATURES.get(features, COUNTS.astype(np.float32))
    kind = lightgbm.LGBMRegressor if target == "real" else lightgbm.LGBMClassifier
    estimator = kind(n_estimators=30, n_jobs=1, verbose=-1, min_data_per_group=5, cat_smooth=1)
    estimator.fit(x, TARGETS[target], categorical_feature=[0, 1] if features == "categories" else "auto")
    compare(boosted("lightgbm", estimator, x), x)


@pytest.mark.parametrize(
    ("target", "features"), [("binary", "counts"), *itertools.product(["binary", "three", "real"], ["missing"])]
)
def test_xgboost(target, features):
    xgboost, x = pytest.importorskip("xgboost"), FEATURES[features]
    kind = xgboost.XGBRegressor if target == "real" else xgboost.XGBClassifier
    compare(boosted("xgboost", kind(n_estimators=30, n_jobs=1).fit(x, TARGETS[target]), x), x)
