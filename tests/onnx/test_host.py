"""Graphs that are not one native call: ragged sequences, irregular control flow and unknown operators."""

import warnings

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.onnx_models import (
    assert_same,
    check_against_onnxruntime,
    declare,
    floats,
    make_graph,
    make_model,
    node,
    run_oracle,
    session,
)
from support.onnx_suite import load_cases, run_case

import fuseline
from fuseline.errors import InputError, OperandError, UnsupportedError
from fuseline.ir import registry

X, COUNT = declare("x", "float32", ["n", 3]), declare("count", "int64", [])
STEP = [declare("i", "int64", []), declare("go", "bool", [])]


def sequence(name):
    return helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)


def prefixes(*after, outputs):
    """Appends `tanh(x[: i + 1])` until `count` iterations are made or a prefix's sum is large."""
    steps = [
        node("Add", ["i", "one"], ["end"]),
        node("Slice", ["x", "zero", "end"], ["prefix"]),
        node("Tanh", ["prefix"], ["item"]),
        node("SequenceInsert", ["items", "item"], ["more"]),
        node("ReduceSum", ["prefix"], ["total"], keepdims=0),
        node("Less", ["total", "large"], ["again"]),
    ]
    results = [declare("again", "bool", []), sequence("more"), declare("total", "float32", [])]
    body = make_graph(steps, [*STEP, sequence("items")], results)
    loop = [node("SequenceEmpty", [], ["empty"]), node("Loop", ["count", "true", "empty"], ["all", "sums"], body=body)]
    weights = {"zero": [0], "one": [1], "large": np.float32(20), "true": True}
    return make_model([*loop, *after], [X, COUNT], outputs, **weights)


def test_ragged_loop_is_not_compiled_for_each_length():
    after = node("ConcatFromSequence", ["all"], ["rows"], axis=0), node("Exp", ["rows"], ["y"])
    calls = [[floats(n, 3) + n % 2, np.array(n)] for n in (3, 4, 9, 1, 70, 12, 5, 6)]
    stats = check_against_onnxruntime(prefixes(*after, outputs=["y", "sums"]), *calls).stats
    assert stats.compilations <= 6
    assert stats.fallback_ops == []


@pytest.mark.parametrize("count", [0, 4])
def test_ragged_sequence_is_returned_and_saved(count, tmp_path):
    model, arrays = prefixes(outputs=[sequence("all"), "sums"]), [floats(4, 3), np.array(count)]
    items, sums = run_oracle(session(model), arrays)
    loaded = fuseline.load(model.SerializeToString(), strict=True)
    for _ in range(2):
        actual = loaded(*arrays)
        assert_same([*actual[0], actual[1]], [*items, sums])
        loaded.save(tmp_path / "model.fsl")
        loaded = fuseline.load(tmp_path / "model.fsl", strict=True)


def test_split_by_computed_sizes():
    nodes = [
        node("Abs", ["given"], ["sizes"]),
        node("SplitToSequence", ["x", "sizes"], ["parts"]),
        node("SequenceErase", ["parts", "first"], ["rest"]),
        node("ArgMin", ["given"], ["position"], keepdims=0),
        node("SequenceAt", ["parts", "position"], ["part"]),
        node("SequenceInsert", ["rest", "part", "last"], ["mixed"]),
        node("ConcatFromSequence", ["mixed"], ["y"], axis=-2),
    ]
    model = make_model(nodes, [X, declare("given", "int64", ["k"])], ["y"], first=0, last=-1)
    calls = [[floats(6, 3), np.array(sizes)] for sizes in ([2, -4], [1, 0, -2, 3], [-3, 1, 2])]
    loaded = check_against_onnxruntime(model, *calls)
    with pytest.raises(OperandError, match=r"SplitToSequence.*cannot split a size of 6 into \[2, 2\]"):
        loaded(floats(6, 3), np.array([2, 2]))
    with pytest.raises(InputError, match="'x' has shape"):
        loaded(floats(6, 4), np.array([2, 4]))


def test_split_of_a_dynamic_size_stops_recompiling():
    nodes = [node("SplitToSequence", ["x", "two"], ["parts"]), node("SequenceAt", ["parts", "last"], ["y"])]
    model = make_model(nodes, [X], ["y"], two=2, last=-1)
    assert check_against_onnxruntime(model, *[[floats(n, 3)] for n in range(1, 14)]).stats.compilations <= 3


def test_branches_that_differ_in_rank():
    sides = {
        "then_branch": make_graph([node("ReduceMax", ["x"], ["a"], keepdims=0)], [], ["a"]),
        "else_branch": make_graph([node("Neg", ["x"], ["b"])], [], ["b"]),
    }
    nodes = [node("ReduceSum", ["x"], ["sum"], keepdims=0), node("Less", ["zero", "sum"], ["positive"])]
    nodes += [node("If", ["positive"], ["z"], **sides), node("Sin", ["z"], ["y"])]
    model = make_model(nodes, [X], ["y"], zero=np.float32(0))
    check_against_onnxruntime(model, *[[floats(2, 3) + shift] for shift in (3, -3, 3)])


def test_axes_computed_from_data():
    nodes = [node("ArgMax", ["scores"], ["axes"]), node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)]
    model = make_model(nodes, [X, declare("scores", "float32", [200])], ["y"])
    check_against_onnxruntime(model, *[[floats(2, 3), np.eye(200, dtype=np.float32)[axis]] for axis in (0, 1)])


TRAINING = "ai.onnx.preview.training"
SETTINGS = {"alpha": 0.9, "beta": 1.0, "mode": "standard", "norm_coefficient": 0.0}
MOMENTUM = node("Momentum", ["rate", "step", "a", "a", "a"], ["b", "velocity"], domain=TRAINING, **SETTINGS)
SHRINK = node("Mul", ["a", "factor"], ["b"])  # The same, for onnxruntime: a - rate * (alpha * a + a).


@pytest.fixture
def without_momentum(monkeypatch):
    """Few standard operators are left that fall back, so this one is made unknown."""
    kind = registry.find(f"{TRAINING}::Momentum").kind
    monkeypatch.setitem(registry._OPERATORS, kind, [])


def with_momentum(nodes, inputs, outputs):
    model = make_model(nodes, inputs, outputs, rate=np.float32(0.1), step=np.int64(1), factor=np.float32(0.81))
    model.opset_import.append(helper.make_opsetid(TRAINING, 1))
    return model


def test_unknown_operator_falls_back_with_one_warning(without_momentum):
    first, last = node("Abs", ["x"], ["a"]), node("Tanh", ["b"], ["y"])
    model, oracle = (with_momentum([first, middle, last], [X], ["y"]) for middle in (MOMENTUM, SHRINK))
    loaded = fuseline.load(model.SerializeToString())
    with pytest.warns(UserWarning, match="Momentum runs in ONNX's reference evaluator") as caught:
        for x in (floats(2, 3), floats(5, 3)):
            assert_same(loaded(x), run_oracle(session(oracle), [x]))
    assert (len(caught), loaded.stats.fallback_ops) == (1, [f"{TRAINING}::Momentum"])
    with pytest.raises(UnsupportedError, match=r"training::Momentum. Without strict"):
        fuseline.load(model.SerializeToString(), strict=True)


def scan_around(middle):
    steps = [node("Add", ["state", "row"], ["a"]), middle, node("Neg", ["b"], ["c"])]
    ports = [declare(name, "float32", [1, 3]) for name in ("state", "row", "b", "c")]
    order = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    body = make_graph(steps, ports[:2], ports[2:])
    scan = node("Scan", ["first", "x"], ["last", "y"], body=body, num_scan_inputs=1, **order)
    inputs = [declare("first", "float32", [1, 3]), declare("x", "float32", [1, "n", 3])]
    return with_momentum([scan], inputs, ["last", "y"])


@pytest.mark.filterwarnings("ignore:.*reference evaluator")
def test_scan_around_an_unknown_operator(without_momentum):
    model, arrays = fuseline.load(scan_around(MOMENTUM).SerializeToString()), [floats(1, 3), floats(1, 4, 3)]
    assert_same(model(*arrays), run_oracle(session(scan_around(SHRINK)), arrays))


def test_results_never_share_memory_with_inputs():
    model = make_model([node("SequenceConstruct", ["x", "w"], ["y"])], [X], [sequence("y")], w=floats(2))
    loaded, x = fuseline.load(model.SerializeToString()), floats(2, 3)
    for item in loaded(x):
        item[...] = 0
    assert_same(loaded(x), [floats(2, 3), floats(2)])


@pytest.mark.slow
def test_suite_cases_that_fall_back(without_momentum):
    cases = [case for name, case in load_cases().items() if name.startswith("test_momentum")]
    assert cases
    for case in cases:
        with warnings.catch_warnings(record=True):
            run_case(case, strict=False)
