"""Models of `ai.onnx.ml` and of strings, and their comparison with onnxruntime."""

import numpy as np
from onnx import helper, numpy_helper
from support.onnx_models import declare, make_model, node, run_oracle, session
from support.seeded import RNG

import fuseline

ML = "ai.onnx.ml"
TESTS = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]


def texts(*items):
    return np.array(items, object)


def model_of(nodes, inputs, outputs, ml=4, opset=21, **weights):
    model = make_model(nodes, inputs, outputs, opset, **weights)
    model.ir_version = 10
    model.opset_import.extend([helper.make_opsetid(ML, ml), helper.make_opsetid("com.microsoft", 1)])
    return model


def one_node(name, arrays, outputs=None, domain=ML, ml=4, **attrs):
    """Its inputs have the arrays' dtypes and ranks, and any sizes."""
    inputs = [declare(f"x{place}", x.dtype, [None] * x.ndim) for place, x in enumerate(arrays)]
    outputs = [f"y{place}" for place in range(outputs or 1 + name.endswith("Classifier"))]
    attrs = {key: numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x for key, x in attrs.items()}
    return model_of([node(name, [x.name for x in inputs], outputs, domain=domain, **attrs)], inputs, outputs, ml)


def load(model, **options):
    return fuseline.load(model.SerializeToString(), strict=True, **options)


def assert_equal(actual, expected, tolerance=1e-5):
    """Labels, keys and their order must be the same, and floats close."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert [(key, type(key)) for key in actual] == [(key, type(key)) for key in expected]
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair, tolerance)
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def check(model, *calls, tolerance=1e-5, **options):
    """Each call is a list of inputs. Gives the loaded model."""
    loaded, oracle = load(model, **options), session(model)
    for inputs in calls:
        assert_equal(as_list(loaded(*inputs)), run_oracle(oracle, inputs), tolerance)
    return loaded


def check_node(name, *arrays, tolerance=1e-5, **attrs):
    return check(one_node(name, arrays, **attrs), arrays, tolerance=tolerance)


def samples(rows, features, dtype="float32"):
    """Few distinct values, so that many equal a threshold."""
    choices = [-np.inf, -2, -1, -0.0, 0, 1, 1.5, 2, 3, np.inf, np.nan]
    return RNG.choice(choices if np.dtype(dtype).kind == "f" else [-2, -1, 0, 1, 2, 3], (rows, features)).astype(dtype)


def random_trees(trees, leaves, features, weigh, tests=TESTS, prefix="target", lopsided=False):
    """The attributes of a forest before opset 5. `weigh(tree)` gives a leaf's weights by target."""
    nodes, weights = [], []
    for tree in range(trees):
        open_nodes, children = [0], {}
        for _ in range(leaves - 1 if tree else RNG.integers(leaves)):
            parent = open_nodes.pop(-1 if lopsided else RNG.integers(len(open_nodes)))
            open_nodes += [first := 2 * len(children) + 1, first + 1]
            children[parent] = RNG.permutation([first, first + 1]).tolist()
        for number in range(2 * len(children) + 1):
            mode = f"BRANCH_{tests[RNG.integers(len(tests))]}" if number in children else "LEAF"
            split = int(RNG.integers(features)), float(RNG.integers(-2, 4)), int(RNG.integers(2))
            nodes.append((tree, number, mode, *children.get(number, (0, 0)), *split))
        weights += [(tree, leaf, int(key), float(x)) for leaf in sorted(open_nodes) for key, x in weigh(tree).items()]
    names = "treeids", "nodeids", "modes", "truenodeids", "falsenodeids", "featureids", "values"
    names = [f"nodes_{name}" for name in (*names, "missing_value_tracks_true")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, map(list, (*zip(*nodes, strict=True), *zip(*weights, strict=True))), strict=True))
