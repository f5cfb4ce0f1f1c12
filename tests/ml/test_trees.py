"""Tree ensembles against onnxruntime, and their kernel against its reference."""

import numpy as np
import pytest
from support import native
from support.onnx_models import declare, node
from support.seeded import RNG
from support.tabular import ML, check, check_node, load, model_of, one_node, random_trees, samples

import fuseline
from fuseline.cpu.kernels import trees as kernel
from fuseline.errors import FormatError, OperandError, UnsupportedError
from fuseline.ops.ml.forest import read_named_nodes
from fuseline.ops.ml.tables import totals_of

STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [1, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
REGRESSOR = STUMP | {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0]}
REGRESSOR |= {"target_weights": [0.2, 0.7], "n_targets": 1}
NUMBERED = {
    "tree_roots": [0],
    "nodes_featureids": [0, 1],
    "nodes_modes": np.array([0, 6], np.uint8),
    "nodes_splits": np.array([1, 0], np.float32),
    "nodes_truenodeids": [1, 0],
    "nodes_trueleafs": [0, 1],
    "nodes_falsenodeids": [2, 1],
    "nodes_falseleafs": [1, 1],
    "membership_values": np.array([3, -1, 1, 0, np.nan], np.float32),
    "leaf_targetids": [0, 1, 1],
    "leaf_weights": np.array([0.25, 0.5, 0.75], np.float32),
    "n_targets": 2,
}


def dense(targets):
    return lambda tree: dict(enumerate(RNG.normal(size=targets)))


def sparse(targets):
    return lambda tree: {target: RNG.normal() for target in RNG.choice(targets, 2)}


def in_turn(targets):
    return lambda tree: {tree % targets: RNG.normal()}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("targets", "weigh", "aggregate"),
    [
        (1, dense, "SUM"),
        (1, dense, "MAX"),
        (3, in_turn, "AVERAGE"),
        (23, dense, "SUM"),
        (5, sparse, "MIN"),
        (9, sparse, "SUM"),
    ],
)
def test_regressor(targets, weigh, aggregate, dtype):
    attrs = random_trees(11, 9, 4, weigh(targets)) | {"base_values": RNG.normal(size=targets).tolist()}
    x = samples(333, 5, dtype)
    model = one_node("TreeEnsembleRegressor", [x], n_targets=targets, aggregate_function=aggregate, **attrs)
    assert check(model, [x], [x[:1]], [x[:9]]).stats.compilations == 1


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 2])
def test_a_leaf_that_weighs_one_target_several_times(targets, aggregate):
    weights = {"target_treeids": [0] * 5, "target_nodeids": [2, 1, 2, 1, 2], "target_ids": [0] * 5}
    weights |= {"target_weights": [2.0, 3.0, 5.0, 0.5, 1.0], "n_targets": targets}
    check_node("TreeEnsembleRegressor", samples(20, 2), aggregate_function=aggregate, **STUMP, **weights)


@pytest.mark.parametrize("level", native.targets())
@pytest.mark.parametrize(
    ("trees", "leaves", "targets", "weigh", "combine", "dtype"),
    [
        (13, 4, 1, dense, "add", "float32"),
        pytest.param(13, 4, 3, in_turn, "min", "float32", marks=pytest.mark.slow),
        pytest.param(9, 300, 1, dense, "add", "float32", marks=pytest.mark.slow),
        pytest.param(3, 40, 19, dense, "max", "float64", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("branch_cycles", [0, 1000], ids=["sweep", "walk"])
def test_kernel_agrees_with_its_reference(
    level, trees, leaves, targets, weigh, combine, dtype, branch_cycles, monkeypatch
):
    monkeypatch.setattr(kernel, "BRANCH_CYCLES", branch_cycles)
    forest = read_named_nodes(random_trees(trees, leaves, 3, weigh(targets)), "target", targets)
    calls = [[samples(rows, 3, dtype)] for rows in (75, 0, 1, 8, 64, 601)]
    function, target = lambda x: [totals_of(x, forest, targets, combine)], native.targets()[level]
    native.check(function, *calls, symbols=[("rows", None)], target=target)


@pytest.mark.parametrize("side", ["before", "after"])
def test_kernel_stays_inside_its_buffers(side, monkeypatch):
    monkeypatch.setenv("FUSELINE_GUARD_PAGES", side)
    x, attrs = samples(601, 3), random_trees(13, 4, 3, sparse(7))
    check(one_node("TreeEnsembleRegressor", [x], n_targets=7, **attrs), [x], [x[:1]], [x[:64]])


def test_a_row_depends_on_neither_its_batch_nor_the_threads():
    x = samples(700, 4)
    model = one_node("TreeEnsembleRegressor", [x], n_targets=1, **random_trees(50, 8, 4, dense(1)))
    alone, shared = load(model, threads=1), load(model, threads=3)
    expected = np.concatenate([alone(row[None]) for row in x])
    for rows in 700, 70, 9:
        np.testing.assert_array_equal(shared(x[:rows]), expected[:rows])


def test_a_deep_and_lopsided_tree():
    attrs = random_trees(2, 400, 400, dense(1), ["NEQ"], lopsided=True)
    # Every row goes on down, until a feature of its own stops it.
    for place, (first, second) in enumerate(zip(attrs["nodes_truenodeids"], attrs["nodes_falsenodeids"], strict=True)):
        attrs["nodes_truenodeids"][place], attrs["nodes_falsenodeids"][place] = max(first, second), min(first, second)
        attrs["nodes_featureids"][place], attrs["nodes_values"][place] = attrs["nodes_nodeids"][place] // 2, 1.0
    check_node("TreeEnsembleRegressor", np.eye(400, dtype=np.float32), n_targets=1, **attrs)


@pytest.mark.slow
def test_a_tree_too_wide_for_short_links():
    count, x = 2**19 - 1, RNG.normal(size=(300, 20)).astype(np.float32)
    ids, leaves = np.arange(count), np.arange(count // 2, count)
    is_branch = ids < count // 2
    attrs = {
        "nodes_treeids": 0 * ids,
        "nodes_nodeids": ids,
        "nodes_featureids": np.log2(ids + 1).astype(int),
        "nodes_modes": np.where(is_branch, "BRANCH_LT", "LEAF"),
        "nodes_values": RNG.normal(0, 0.1, count),
        "nodes_truenodeids": (2 * ids + 1) * is_branch,
        "nodes_falsenodeids": (2 * ids + 2) * is_branch,
        "target_treeids": 0 * leaves,
        "target_nodeids": leaves,
        "target_ids": 0 * leaves,
        "target_weights": RNG.normal(size=len(leaves)),
    }
    check_node("TreeEnsembleRegressor", x, n_targets=1, **{name: values.tolist() for name, values in attrs.items()})


@pytest.mark.parametrize("mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
def test_thresholds_at_the_ends_of_the_range(mode):
    tiny = np.finfo(np.float32).smallest_subnormal
    values = np.array([-np.inf, -3e38, -tiny, -0.0, 0, tiny, 3e38, np.inf, np.nan], np.float32)
    attrs = random_trees(19, 2, 1, lambda tree: {tree: RNG.normal()}, [mode])
    attrs["nodes_values"] = [float(values[tree % 9]) for tree in attrs["nodes_treeids"]]
    attrs["nodes_missing_value_tracks_true"] = [int(tree > 9) for tree in attrs["nodes_treeids"]]
    check_node("TreeEnsembleRegressor", values[:, None], n_targets=19, **attrs)


def test_a_chain_of_equalities_that_share_a_child():
    """LightGBM's converter writes a categorical split so."""
    attrs = {
        "nodes_treeids": [0] * 8,
        "nodes_nodeids": list(range(8)),
        "nodes_featureids": [0, 0, 0, 0, 1, 0, 0, 0],
        "nodes_modes": ["BRANCH_EQ"] * 4 + ["BRANCH_LEQ"] + ["LEAF"] * 3,
        "nodes_values": [3.0, 1.0, 2.0, -1.0, 0.5, 0.0, 0.0, 0.0],
        "nodes_truenodeids": [4, 4, 4, 4, 5, 0, 0, 0],
        "nodes_falsenodeids": [1, 2, 3, 7, 6, 0, 0, 0],
        "target_treeids": [0] * 3,
        "target_nodeids": [5, 6, 7],
        "target_ids": [0] * 3,
        "target_weights": [1.0, 2.0, 3.0],
    }
    check_node("TreeEnsembleRegressor", samples(200, 2), n_targets=1, **attrs)


@pytest.mark.parametrize(
    ("dtype", "more"),
    [
        ("float32", {"nodes_missing_value_tracks_true": [1, 1], "post_transform": 1}),
        ("float64", {"aggregate_function": 3, "post_transform": 2}),
        ("float32", {"tree_roots": [0, 0], "aggregate_function": 0, "post_transform": 4}),
    ],
)
def test_opset_5_with_a_set(dtype, more):
    attrs = {key: x.astype(dtype) if getattr(x, "dtype", None) == np.float32 else x for key, x in NUMBERED.items()}
    check_node("TreeEnsemble", np.floor(samples(200, 2, dtype)), ml=5, tolerance=1e-4, **attrs | more)


def test_a_set_holds_just_its_members():
    """onnxruntime takes only whole numbers as members, and for some sets truncates the feature."""
    members, x = np.append(np.arange(-40, 40, 0.75), np.inf), np.append(np.arange(-41, 41, 0.25), [np.inf, np.nan])
    attrs = NUMBERED | {"membership_values": np.append(RNG.permutation(members), np.nan)}
    rows = np.stack([np.zeros_like(x), x], 1)
    scores = load(one_node("TreeEnsemble", [rows], ml=5, **attrs))(rows)
    np.testing.assert_array_equal(scores[:, 0] > 0, np.isin(x, members))


def test_thresholds_in_float64_keep_their_digits():
    attrs = REGRESSOR | {"nodes_values": None, "nodes_values_as_tensor": np.array([1 + 1e-12, 0, 0])}
    check_node("TreeEnsembleRegressor", np.array([[0, 1], [0, 1 + 1e-12], [0, 1 + 2e-12]]), **attrs)


@pytest.mark.parametrize(
    ("weigh", "dtype", "more"),
    [
        (dense(4), "int64", {"post_transform": "SOFTMAX", "classlabels_int64s": [9, 3, 5, 7]}),
        (in_turn(4), "int32", {"base_values": [0.1, 0.2, 0.3, 0.4], "classlabels_strings": list("dcab")}),
        (lambda tree: {RNG.integers(4): -1}, "float32", {"classlabels_int64s": [0, 1, 2, 3]}),  # Ties, and no scores.
        (sparse(4), "float64", {"post_transform": "SOFTMAX_ZERO", "classlabels_int64s": [0, 1, 2, 3]}),
    ],
)
def test_many_classes(weigh, dtype, more):
    check_node("TreeEnsembleClassifier", samples(99, 3, dtype), **random_trees(4, 6, 3, weigh, prefix="class"), **more)


def binary(ids, weights, **more):
    leaves = {"class_treeids": [0] * len(ids), "class_nodeids": [1, 2, 1, 2][: len(ids)], "class_ids": ids}
    return STUMP | leaves | {"class_weights": weights, "classlabels_int64s": [4, 7]} | more


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", pytest.param("SOFTMAX", marks=pytest.mark.slow)])
@pytest.mark.parametrize("weights", [[0.5, 0.9], [-0.2, 0.3]])
def test_two_classes(weights, transform):
    check_node("TreeEnsembleClassifier", samples(20, 2), **binary([0, 0], weights, post_transform=transform))


@pytest.mark.slow
@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("base", [None, [0.1], [0.1, -0.3]])
@pytest.mark.parametrize("weights", [[0.45, 0.7, 0.3, 0.0], [-0.2, 0.3, 0.1, -0.4]])
@pytest.mark.parametrize("ids", [[0, 0], [1, 1], [0, 1], [0, 1, 1, 0]])
def test_every_form_of_two_classes(ids, weights, base, transform):
    if ids == [0, 1] and base == [0.1]:
        pytest.skip("onnxruntime leaves a score unwritten")
    attrs = binary(ids, weights[: len(ids)], base_values=base, post_transform=transform)
    check_node("TreeEnsembleClassifier", samples(20, 2), **attrs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle, which reaches node 0 of tree 0"),
        ({"nodes_modes": ["BRANCH_LEQ", "BRANCH_LT", "LEAF"]}, "cycle"),
        ({"nodes_falsenodeids": [3, 0, 0]}, "node 3 of tree 0 is a child, but does not exist"),
        ({"nodes_falsenodeids": [-1, 0, 0]}, "node -1 of tree 0 is a child"),
        ({"nodes_nodeids": [0, 1, 1]}, "node 1 of tree 0 is defined twice"),
        ({"nodes_featureids": [-1, 0, 0]}, "node 0 of tree 0 tests feature -1"),
        ({"nodes_featureids": [2, 0, 0]}, "tests feature 2, but 'x' has 2 features"),
        ({"nodes_values": [0.0]}, "nodes_values has 1 values, but needs 3"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "has mode 'BRANCH'"),
        ({"target_treeids": [0, 1]}, "node 2 of tree 1 has a weight, but does not exist"),
        ({"target_ids": [0, 1]}, "weighs target 1, but there are 1"),
        ({"base_values": [1.0, 2.0]}, "2 base_values for 1 targets"),
        ({"post_transform": "TANH"}, "post_transform is 'TANH'"),
        ({"tree_roots": [2]}, "tree 0 starts at node 2"),
        ({"tree_roots": [0], "nodes_truenodeids": [0, 0]}, "cycle"),
        ({"tree_roots": [0], "nodes_falsenodeids": [3, 1]}, "node 0 leads to leaf 3, which does not exist"),
        ({"tree_roots": [0], "membership_values": None}, "membership_values has 0 sets"),
    ],
)
def test_a_malformed_tree_is_refused_at_load(change, message):
    name, attrs = ("TreeEnsemble", NUMBERED) if "tree_roots" in change else ("TreeEnsembleRegressor", REGRESSOR)
    (trees,) = one_node(name, [samples(1, 2)], **attrs | change).graph.node
    model = model_of([node("Identity", ["x"], ["x0"]), trees], [declare("x", "float32", [None, 2])], ["y0"])
    with pytest.raises(FormatError, match=f"{ML}::{name}.* is malformed: .*{message}"):
        load(model)


def test_too_few_features_are_refused_where_the_model_declares_no_width():
    model = load(one_node("TreeEnsembleRegressor", [samples(1, 2)], **REGRESSOR))
    assert model(np.ones((3, 2), np.float32)).shape == (3, 1)
    with pytest.raises(OperandError, match="tests feature 1, but was given 1 features"):
        model(samples(3, 1))


def test_export_is_refused(tmp_path):
    model = load(one_node("TreeEnsembleRegressor", [samples(1, 2)], **REGRESSOR))
    with pytest.raises(UnsupportedError, match="trees cannot be exported"):
        model.export_onnx(tmp_path / "model.onnx", (samples(3, 2),))


def test_text_cannot_give_the_kernel_unchecked_tables():
    with pytest.raises(UnsupportedError, match="fsl::trees"):
        fuseline.load(b"graph(%x : UInt32(1, 2)):\n  %y : Float(1, 1) = fsl::trees(%x)\n  return (%y)")
