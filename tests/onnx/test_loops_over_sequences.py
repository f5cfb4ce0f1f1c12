"""Loops that carry sequences: which stay one native call, and what a changing length costs."""

import numpy as np
import onnx.parser
import pytest
from support.onnx_models import assert_same, check_against_onnxruntime, floats, node, run_oracle, session

import fuseline
from fuseline.errors import UnsupportedError

X = floats(2, 3)


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')


def looping(step, limit="count", proceed="", again="Identity(go)", inputs=", int64 count"):
    """`step` makes the sequence `more` from `items`, which starts with `x` alone."""
    return parse(f"""graph (float[n, 3] x {inputs}) => (float[k, 3] y) {{
        last = Constant<value_int = -1>()
        four = Constant<value_int = 4>()
        many = Constant<value_int = 1000>()
        yes = Constant<value = bool {{1}}>()
        first = SequenceConstruct(x)
        all = Loop({limit}, {proceed}, first) <
            body = step (int64 i, bool go, seq(float) items) => (bool again, seq(float) more) {{
                again = {again}
                {step}
            }}>
        y = ConcatFromSequence<axis = 0>(all)
    }}""")


READS_LAST = "item = SequenceAt(items, last) next = Tanh(item) more = SequenceInsert(items, next)"
NESTED = """more = Loop({}, , items) <
    body = inner (int64 j, bool on, seq(float) given) => (bool still, seq(float) grown) {{
        still = Identity(on)
        place = Sub(i, j)
        shift = Cast<to = 1>(place)
        item = Add(x, shift)
        grown = SequenceInsert(given, item)
    }}>"""


@pytest.fixture
def cuts(monkeypatch, capsys):
    """Gives what the log has said about graphs that are not one native call."""
    monkeypatch.setenv("FUSELINE_LOG", "partitions")
    return lambda: capsys.readouterr().err


@pytest.mark.parametrize("inner_limit", ["four", "count"])
def test_nested_loops_append_natively(inner_limit, cuts):
    calls = [[floats(n, 3), np.array(count)] for n, count in ((2, 3), (1, 0), (4, 1), (3, 9))]
    assert check_against_onnxruntime(looping(NESTED.format(inner_limit)), *calls).stats.compilations == 1
    assert cuts() == ""


@pytest.mark.parametrize(
    ("model", "others"),
    [
        (looping(READS_LAST), [np.array(5)]),
        (looping(READS_LAST, "four", "flag", inputs=", bool flag"), [np.array(True)]),
        (looping(READS_LAST, "many", "yes", "Less(i, four)", inputs=""), []),
        (looping(READS_LAST, "", "yes", "Less(i, count)"), [np.array(5)]),
    ],
    ids=["limit", "condition", "early exit", "while"],
)
def test_a_loop_that_reads_its_sequence_is_unrolled(model, others, cuts):
    assert check_against_onnxruntime(model, [X, *others], [floats(5, 3), *others]).stats.compilations == 1
    assert cuts() == ""


def test_an_unrolled_loop_is_exported(tmp_path):
    model = looping(READS_LAST, "many", "yes", "Less(i, four)", inputs="")
    fuseline.load(model.SerializeToString()).export_onnx(tmp_path / "model.onnx", (X,))
    assert_same(run_oracle(session(str(tmp_path / "model.onnx")), [X]), run_oracle(session(model), [X]))


@pytest.mark.parametrize("model", [looping(READS_LAST), looping(READS_LAST, "", "yes", "Less(i, count)")])
def test_a_changing_trip_count_stops_recompiling(model):
    calls = [[X, np.array(count)] for count in range(12)]
    assert check_against_onnxruntime(model, *calls).stats.compilations <= 6


def test_a_changing_position_stops_recompiling():
    model = parse("""graph (float[n, 3] x, int64 place) => (float[k, 3] y) {
        long = Concat<axis = 0>(x, x)
        items = SequenceConstruct(x, long, x, long, x, long)
        item = SequenceAt(items, place)
        y = Neg(item)
    }""")
    calls = [[X, np.array(place)] for place in range(-6, 6)]
    assert check_against_onnxruntime(model, *calls).stats.compilations <= 6


def test_an_iteration_appends_tensors_that_data_sizes_differently():
    step = "longer = SequenceInsert(items, some) more = SequenceInsert(longer, x)"
    model = looping(step, inputs=", int64 count, bool[n] kept")
    model.graph.node.insert(0, node("Compress", ["x", "kept"], ["some"], axis=0))
    check_against_onnxruntime(model, [X, np.array(2), np.array([True, False])])


def test_an_output_without_a_type_may_be_a_sequence(tmp_path):
    model = parse("graph (float[n, 3] x) => (seq(float) y) { negated = Neg(x) y = SequenceConstruct(x, negated) }")
    model.graph.output[0].ClearField("type")
    loaded = fuseline.load(model.SerializeToString(), strict=True)
    assert_same(loaded(X), [X, -X])
    with pytest.raises(UnsupportedError, match="output 'y' is not a tensor"):
        loaded.export_onnx(tmp_path / "model.onnx", (X,))
