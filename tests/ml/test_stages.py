"""How strings and maps stand around native code."""

import pickle

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from support.onnx_models import declare, floats, make_graph, node, run_oracle, session
from support.tabular import ML, as_list, assert_equal, check, load, model_of, texts

import fuseline
from fuseline.errors import InputError
from fuseline.inspect.shapes import infer_bounds
from fuseline.onnxruntime import InferenceSession
from fuseline.runtime.host.interpreter import Host
from fuseline.runtime.loading import read_source

LINEAR = {"coefficients": floats(9).tolist(), "intercepts": [0.0, 0.1, 0.2], "post_transform": "SOFTMAX"}
X, WORDS = floats(5, 3), texts(["a"], ["b"], ["?"], ["b"], ["a"])


def classifier(x, labels):
    is_text = isinstance(labels[0], str)
    own, zipped = ({f"classlabels_{'strings' if is_text else kind}": labels} for kind in ("ints", "int64s"))
    key = TensorProto.STRING if is_text else TensorProto.INT64
    rows = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    nodes = [
        node("LinearClassifier", [x], ["class", "scores"], domain=ML, **LINEAR, **own),
        node("Identity", ["class"], ["label"]),
        node("ZipMap", ["scores"], ["chances"], domain=ML, **zipped),
    ]
    label = helper.make_tensor_value_info("label", key, [None])
    return nodes, [label, helper.make_value_info("chances", helper.make_sequence_type_proto(rows))]


def of_numbers(labels=(7, 4, 5)):
    nodes, outputs = classifier("x", list(labels))
    return model_of(nodes, [declare("x", "float32", [None, 3])], outputs)


def of_columns():
    """A column of strings is encoded midway through the numbers."""
    nodes, outputs = classifier("features", ["no", "yes", "maybe"])
    first = [
        node("Tanh", ["x"], ["squashed"]),
        node("Reshape", ["word", "flat"], ["words"]),
        node("OneHotEncoder", ["words"], ["hot"], domain=ML, cats_strings=["a", "b", "c"]),
        node("Add", ["squashed", "hot"], ["features"]),
    ]
    inputs = [declare("x", "float32", [None, 3]), declare("word", object, [None, 1])]
    return model_of(first + nodes, inputs, outputs, flat=[-1])


CASES = [(of_numbers(), [X]), (of_numbers("bca"), [X]), (of_columns(), [X, WORDS])]


@pytest.mark.parametrize(("model", "inputs"), CASES)
def test_a_pipeline_is_one_native_call_with_no_interpreter(model, inputs, monkeypatch, tmp_path):
    monkeypatch.setattr(Host, "call", None)
    loaded = check(model, inputs, [x[:1] for x in inputs], [x[::2] for x in inputs])
    assert loaded.stats.compilations == 1
    loaded.save(tmp_path / "model.fsl")
    for copy in fuseline.load(tmp_path / "model.fsl", strict=True), pickle.loads(pickle.dumps(loaded)):
        assert_equal(as_list(copy(*inputs)), as_list(loaded(*inputs)), 0)
        assert (copy.stats.compilations, copy.inputs, copy.outputs) == (0, loaded.inputs, loaded.outputs)


@pytest.mark.parametrize(("model", "inputs"), CASES[::2])
def test_a_session_describes_and_runs_it_as_onnxruntime_does(model, inputs):
    ours, theirs = InferenceSession(model.SerializeToString()), session(model)
    described = [[(x.name, x.type, x.shape) for x in (*s.get_inputs(), *s.get_outputs())] for s in (ours, theirs)]
    assert described[0] == described[1]
    assert_equal(run_oracle(ours, inputs), run_oracle(theirs, inputs))


def test_other_ways_to_call():
    model = load(of_numbers())
    label, chances = model(X)
    assert_equal(as_list(model(x=X.tolist())), [label, chances])
    tensor, same = model(torch.from_numpy(X))
    assert torch.equal(tensor, torch.from_numpy(label)) and same == chances
    with pytest.raises(InputError, match="input 'x' has dtype float64"):
        model(X.astype(float))
    with pytest.raises(InputError, match="2 inputs were given"):
        model(X, X)


def test_passes_see_a_pipeline():
    kinds = set()
    check(of_columns(), [X, WORDS], passes=[lambda graph: kinds.update(each.kind for each in graph.nodes)])
    assert f"{ML}::LinearClassifier" in kinds


def test_largest_shapes_go_through_a_classifier_of_strings():
    source = read_source(of_numbers("bca").SerializeToString())
    assert infer_bounds(source, {"batch": 8}).values["scores"].shape == (8, 3)


def test_strings_between_native_calls_and_in_a_branch():
    to_text = node("Cast", ["whole"], ["then"], to=TensorProto.STRING)
    constant = node("Constant", [], ["else"], value_strings=["1", "2", "3"])
    branches = {f"{each.output[0]}_branch": make_graph([each], [], each.output) for each in (to_text, constant)}
    nodes = [
        node("Cast", ["x"], ["whole"], to=TensorProto.INT64),
        node("If", ["flag"], ["text"], **branches),
        node("StringConcat", ["text", "zero"], ["longer"]),
        node("Cast", ["longer"], ["tens"], to=TensorProto.FLOAT),
        node("Add", ["tens", "x"], ["y"]),
    ]
    inputs = [declare("x", "float32", [3]), declare("flag", bool, [])]
    model = model_of(nodes, inputs, ["y", "longer"], zero=texts("0"))
    check(model, [3 * X[0], np.array(True)], [X[1], np.array(False)])


def test_results_share_no_memory():
    nodes = [node("Identity", ["word"], ["same"]), node("Identity", ["names"], ["listed"]), node("Neg", ["x"], ["y"])]
    inputs = [declare("x", "float32", [None, 3]), declare("word", object, [None, 1])]
    model, words = load(model_of(nodes, inputs, ["same", "listed", "y", "y", "x"], names=texts("n"))), WORDS.copy()
    results = model(X, words)
    assert not np.shares_memory(*results[2:4]) and not np.shares_memory(results[4], X)
    results[0][...] = results[1][...] = "changed"
    assert_equal(list(model(X, words)[:2]), [WORDS, texts("n")])
