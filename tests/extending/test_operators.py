"""How a custom operator is called, and what is asked of its results."""

import threading

import numpy as np
import onnx.parser
import pytest
import torch
from support.extending import assert_close, c_operator, leaky, leaky_in_c, use_leaky
from support.onnx_models import floats

import fuseline
from fuseline import FuselineError, ir


def text(result="Float(2, 4)"):
    return f"""graph(%x : Float(2, 4)):
      %h : Tensor = aten::neg(%x)
      %mine : {result} = my::f(%h)
      %y : Tensor = aten::neg(%mine)
      return (%y)""".encode()


def onnx_file(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "acme": 1]> g {graph}').SerializeToString()


@pytest.mark.parametrize("declared", ["", "<float[n,4] h>"], ids=["untyped", "typed"])
def test_an_onnx_files_operator_gets_its_attributes(declared):
    file = onnx_file(f"(float[n,4] x) => (float[?,?] y) {declared} {{ h = acme.Clamp<limit=0.5>(x) y = Neg(h) }}")
    model = fuseline.load(file, strict=True, operators={"acme::Clamp": lambda x, limit: x.clip(-limit, limit)})
    for x in [floats(rows, 4) for rows in (2, 2, 5, 2, 0, 5)]:
        assert_close(model(x), -x.clip(-0.5, 0.5))
    assert_close(fuseline.load(model.graph_for(x), operators={"acme::Clamp": lambda x, limit: x})(x), -x)


def test_a_stream_runs_the_rewritten_graph():
    file = onnx_file(
        "(float[1,n] x, float[1,seen] kept) => (float[1,?] y, float[1,?] more) "
        "{ h = Relu(x) more = Concat<axis=1>(kept, h) y = ReduceSum(more) }"
    )
    profiles = []
    model = fuseline.load(file, passes=[use_leaky, profiles.append], operators={"my::leaky": leaky_in_c})
    stream, xs = model.stream({"kept": "more"}), floats(5, 1, 3)
    assert_close(np.float32([stream(x).item() for x in xs]), leaky(xs).sum((1, 2)).cumsum())
    stream.truncate(3)
    assert_close(stream(xs[4]), leaky(xs[[0, 4]]).sum().reshape(1, 1))
    assert len(profiles) == 1


def test_a_check_outlives_the_folding_of_its_result():
    model = fuseline.load(
        onnx_file("() => (int64 y) <int64 a = {1}, int64 b = {0}> { y = Div(a, b) }"), passes=[use_leaky]
    )
    with pytest.raises(FuselineError, match="division by zero"):
        model()


def test_a_c_function_needs_declared_types():
    body = "{ n = Neg(x) h = acme.F(n) y = Neg(h) }"
    model = fuseline.load(
        onnx_file(f"(float[n,4] x) => (float[?,?] y) <float[n,4] h> {body}"), operators={"acme::F": leaky_in_c}
    )
    for x in floats(2, 4), floats(5, 4):
        assert_close(model(x), -leaky(-x))
    assert model.stats.compilations == 1
    with pytest.raises(FuselineError, match="value_info"):
        fuseline.load(onnx_file(f"(float[n,4] x) => (float[?,?] y) {body}"), operators={"acme::F": leaky_in_c})(x)


def test_a_c_function_gets_dlpack_descriptors_and_may_fail():
    seen = []

    @c_operator
    def look(inputs, outputs):
        for x in inputs[0], inputs[1], outputs[0], outputs[1]:
            seen.append(
                (x.code, x.bits, x.lanes, list(x.device), x.shape[: x.ndim], x.strides[: x.ndim], x.byte_offset)
            )
        return -7

    graph = b"""graph(%x : Float(2, 4), %i : Long(3)):
      %n : int = prim::Constant[value=3]()
      %a : Half(3, 2, 5), %b : Bool() = my::f(%x, %n, %i)
      return (%a, %b)"""
    with pytest.raises(FuselineError, match=r"%a, %b = my::f failed with status -7"):
        fuseline.load(graph, operators={"my::f": look})(floats(2, 4), np.arange(3))
    assert seen == [
        (2, 32, 1, [1, 0], [2, 4], [4, 1], 0),
        (0, 64, 1, [1, 0], [3], [1], 0),
        (2, 16, 1, [1, 0], [3, 2, 5], [10, 5, 1], 0),
        (6, 8, 1, [1, 0], [], [], 0),
    ]


def test_a_python_operator_gets_lists_and_numbers_of_each_call():
    graph = b"""graph(%x : Float(*, 4), %k : int, %f : float):
      %none : NoneType = prim::Constant()
      %xs : Tensor[] = prim::ListConstruct(%x, %x)
      %y : Float(4) = my::f[mode="sum"](%xs, %k, %f, %none)
      return (%y)"""
    seen = []
    model = fuseline.load(
        graph, operators={"my::f": lambda xs, *rest, mode: seen.append((*rest, mode)) or xs[1].sum(0)}
    )
    for k in range(1, 6):
        assert_close(model(x := floats(k, 4), k, k / 2), x.sum(0))
    assert seen == [(k, k / 2, None, "sum") for k in range(1, 6)] and type(seen[-1][0]) is int


@pytest.mark.parametrize("result", ["Float(2, 4)", "Float(*, 4)"], ids=["native", "host"])
@pytest.mark.parametrize(
    ("returned", "problem"),
    [
        (np.zeros(4, np.float32), r"must give float32\[2, 4\]|must give float32\[\*, 4\]"),
        (np.zeros((2, 4)), "but gave float64"),
        (None, "must give 1 result, but gave 0"),
        ((np.zeros((2, 4), np.float32),) * 2, "but gave 2"),
        (1.5, "must give an array"),
    ],
)
def test_a_result_of_another_type_is_an_error(returned, problem, result):
    with pytest.raises(FuselineError, match=f"%mine = my::f .*({problem})"):
        fuseline.load(text(result), operators={"my::f": lambda x: returned})(floats(2, 4))


def test_an_untyped_result_keeps_the_type_of_its_first_call():
    results = [floats(3), floats(3), floats(4)]
    model = fuseline.load(text("Tensor"), operators={"my::f": lambda x: results.pop(0)})
    for _ in range(2):
        assert_close(model(floats(2, 4)), -floats(3))
    with pytest.raises(FuselineError, match=r"must give float32\[3\]"):
        model(floats(2, 4))


@pytest.mark.parametrize("result", ["Float(2, 4)", "Tensor"], ids=["native", "host"])
def test_an_exception_reaches_the_caller_and_the_model_goes_on(result):
    errors = [ValueError("no good"), KeyboardInterrupt()]

    def fail(x):
        if errors:
            raise errors.pop(0)
        return torch.from_numpy(x)

    model, x = fuseline.load(text(result), operators={"my::f": fail}), floats(2, 4)
    with pytest.raises(FuselineError, match="%mine = my::f raised ValueError: no good") as caught:
        model(x)
    assert isinstance(caught.value.__cause__, ValueError)
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert_close(model(x), x)


@pytest.mark.parametrize("result", ["Float(2, 4)", "Tensor"], ids=["native", "host"])
def test_an_operator_shares_no_memory_with_the_model(result):
    kept, buffer = [], np.zeros((2, 4), np.float32)

    def careless(x):
        kept.append(x)
        buffer[...] = x
        x *= 2
        return buffer

    graph = f"graph(%x : Float(2, 4)):\n  %y : {result} = my::f(%x)\n  return (%y)".encode()
    model, xs = fuseline.load(graph, operators={"my::f": careless}), [floats(2, 4, seed=n) for n in range(2)]
    results = [model(x) for x in xs]
    del model
    for n, x in enumerate(xs):
        for each in x, results[n], kept[n] / 2:
            assert_close(each, floats(2, 4, seed=n))


@pytest.mark.parametrize("function", [leaky, leaky_in_c], ids=["python", "c"])
def test_many_threads_call_one_operator(function):
    model, wrong = fuseline.load(text(), operators={"my::f": function}), []

    def work(x):
        wrong.extend(x for _ in range(200) if not np.array_equal(model(x), -leaky(-x)))

    threads = [threading.Thread(target=work, args=(floats(2, 4, seed=n),)) for n in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert not wrong


def test_an_operator_may_replace_a_built_in_one_and_a_saved_model_asks_for_all():
    operators = {"aten::neg": np.abs, "my::f": leaky}
    model, x = fuseline.load(text(), operators=operators), floats(2, 4)
    model.save("model.fsl")
    with pytest.raises(FuselineError, match="`operators` for aten::neg, my::f"):
        fuseline.load("model.fsl")
    assert_close(fuseline.load("model.fsl", operators=operators)(x), abs(x))


@pytest.mark.parametrize(
    "options",
    [
        {"operators": [leaky]},
        {"operators": {"leaky": leaky}},
        {"operators": {"my::f": 3}},
        {"operators": {"my::f": c_operator()}},
        {"passes": leaky},
        {"passes": ["fuse"]},
    ],
)
def test_malformed_options_are_refused(options):
    with pytest.raises(FuselineError, match=r"must|such as"):
        fuseline.load(text(), **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripts_operator_may_give_several_results_a_list_or_a_number():
    library = torch.library.Library("several", "FRAGMENT")
    for schema in "pair(Tensor x) -> (Tensor, Tensor)", "parts(Tensor x) -> Tensor[]", "count(Tensor x) -> int":
        library.define(schema)

    def function(x: torch.Tensor):
        a, b = torch.ops.several.pair(x)
        parts = torch.ops.several.parts(a - b)
        return torch.cat(parts) * torch.ops.several.count(x)

    torch.jit.script(function).save("model.pt")
    operators = {"several::pair": lambda x: (x * 3, x), "several::parts": list, "several::count": len}
    for passes in [], [use_leaky]:
        model = fuseline.load("model.pt", passes=passes, operators=operators)
        for x in floats(3, 4), floats(3, 4), floats(1, 4):
            assert_close(model(x), (x * 3 - x).reshape(-1) * len(x))


@pytest.mark.parametrize("kind", ["SequenceInsert", "ConcatFromSequence"])
def test_a_group_takes_and_gives_sequences(kind):
    file = onnx_file(
        "(float[n] x) => (float[?] y) { none = SequenceEmpty<dtype=1>() one = SequenceInsert(none, x) "
        "h = Neg(x) two = SequenceInsert(one, h) y = ConcatFromSequence<axis=0>(two) }"
    )

    def hand_over(graph):
        assert all(str(node.output.type) != "Tensor" for node in graph.nodes)
        ir.partition(graph, lambda node: node.kind == f"onnx::{kind}", lambda group: fuseline.load(group.subgraph))

    model = fuseline.load(file, passes=[hand_over])
    assert_close(model(x := floats(3)), np.concatenate([x, -x]))
    assert model.stats.custom_ops


def test_an_input_with_a_default_is_profiled_where_it_is_given():
    file = onnx_file("(float[n] x, float[1] k) => (float[n] y) <float[1] k = {2.0}> { h = Mul(x, k) y = Relu(h) }")
    model, x, k = fuseline.load(file, passes=[use_leaky], operators={"my::leaky": leaky}), floats(3), floats(1)
    assert_close(model(x), leaky(x * 2))
    assert_close(model(x, k=k), leaky(x * k))
    assert len(model.graph_for(x, k=k).inputs) == 2
    model.save("model.fsl")
    with pytest.raises(FuselineError, match="'k' as a constant"):
        fuseline.load("model.fsl", operators={"my::leaky": leaky})(x, k=k)
