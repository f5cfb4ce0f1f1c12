"""A back-end author's jobs, on a model of each format."""

import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from support.extending import assert_close, assert_typed, kinds, leaky, leaky_in_c, made_leaky, use_leaky

import fuseline
from fuseline import FuselineError, ir

DENSE = ("aten::_convolution", "aten::conv2d", "aten::batch_norm", "aten::relu", "onnx::Conv", "onnx::Relu")


def images(batch):
    return torch.randn(batch, 3, 6, 6)


def test_the_profiled_graph_is_typed_guarded_at_its_entry_and_runs(open_net, net):
    graph = open_net().graph_for(x := images(2))
    assert_typed(graph)
    assert [node.inputs[0] for node in graph.walk() if node.kind == "prim::Guard"] == list(graph.inputs)
    assert not {"prim::GetAttr", "prim::CallMethod", "prim::If", "prim::ListConstruct"} & set(kinds(graph))
    assert_close(fuseline.load(graph, strict=True)(x), net(x))
    with pytest.raises(FuselineError, match="shape"):
        fuseline.load(graph)(torch.randn(2, 3, 7, 7))


@pytest.mark.parametrize("function", [leaky, leaky_in_c], ids=["python", "c"])
def test_an_operator_runs_inside_one_native_call(function, open_net, net):
    model, net = open_net(passes=[use_leaky], operators={"my::leaky": function}), made_leaky(net)
    assert_close(model(x := images(2)), net(x))
    assert model.stats.compilations == 1 and not model.stats.fallback_ops
    for batch in 3, 2:
        assert_close(model(x := images(batch)), net(x))
    tally = model.stats.custom_ops["my::leaky"]
    assert tally.calls == 6 and tally.seconds > 0


def test_under_bounds_a_back_end_is_built_once(open_net, net):
    built, ran = [], []

    def backend(group):
        built.append(shapes := [ir.largest_shape(value) for value in group.inputs])
        examples = tuple(np.zeros(shape, np.float32) for shape in shapes)
        fuseline.load(group.subgraph).export_onnx("part.onnx", examples, dynamic={0: {0: "n"}})
        session = onnxruntime.InferenceSession("part.onnx")
        return lambda x: ran.append(len(x)) or session.run(None, {session.get_inputs()[0].name: x})

    passes = [lambda graph: ir.partition(graph, lambda node: node.kind in DENSE, backend)]
    model = open_net(bounds={"batch": 8}, passes=passes)
    for batch in 2, 8, 3:
        assert_close(model(x := images(batch)), net(x))
    assert built == [[(8, 3, 6, 6)], [(8, 8)]] and ran == [2, 2, 8, 8, 3, 3]
    with pytest.raises(FuselineError, match="bound of batch=8"):
        model(images(9))
    assert len(built) == 2


def test_a_group_that_no_back_end_takes_is_compiled(open_net, net):
    model = open_net(passes=[lambda graph: ir.partition(graph, lambda node: True, lambda group: None, "npu::Part")])
    assert_close(model(x := images(2)), net(x))


def test_a_graph_that_is_all_one_partition_loads(open_net, net):
    graph = open_net().graph_for(x := images(2))
    [group] = ir.partition(graph, lambda node: True, kind="npu::Part")
    for each in graph, group.subgraph:
        assert_close(fuseline.load(each, strict=True)(x), net(x))


def test_a_saved_model_keeps_its_rewrite_and_asks_for_its_operators(open_net, net):
    model, operators = open_net(passes=[use_leaky], operators={"my::leaky": leaky}), {"my::leaky": leaky_in_c}
    with pytest.raises(FuselineError, match="call it first"):
        model.save("net.fsl")
    model(x := images(2))
    model.save("net.fsl")
    with pytest.raises(FuselineError, match="`operators` for my::leaky"):
        fuseline.load("net.fsl")
    assert_close(fuseline.load("net.fsl", passes=[lambda graph: None], operators=operators)(x), net(x))
    saved = fuseline.load("net.fsl", operators=operators)
    assert_close(saved(x), made_leaky(net)(x))
    with pytest.raises(FuselineError, match=r"fits none|shape"):
        saved(torch.randn(2, 3, 7, 7))
    assert_close(pickle.loads(pickle.dumps(model))(x), net(x))


def test_what_cannot_be_kept_is_refused_by_name(open_net):
    model, x = open_net(passes=[use_leaky], operators={"my::leaky": lambda x: x}), images(2)
    with pytest.raises(FuselineError, match="cannot export my::leaky"):
        model.export_onnx("out.onnx", (x,))
    with pytest.raises(FuselineError, match="my::leaky cannot"):
        pickle.dumps(model)
    model = open_net(passes=[lambda graph: ir.partition(graph, lambda n: n.kind[-3:] == "elu", lambda group: leaky)])
    model(x)
    with pytest.raises(FuselineError, match=r"cannot save fused_[Rr]elu"):
        model.save("out.fsl")


def test_an_export_has_the_rewrite(open_net, net):
    rules = [
        ir.Rule(lambda x: ir.op.aten.relu(x), lambda x: ir.op.aten.leaky_relu(x, 0.5)),
        ir.Rule(lambda x: ir.op.onnx.Relu(x), lambda x: ir.op.onnx.LeakyRelu(x, alpha=0.5)),
    ]
    open_net(passes=[lambda graph: ir.rewrite(graph, rules)]).export_onnx("out.onnx", (x := images(2),))
    session = onnxruntime.InferenceSession("out.onnx")
    assert_close(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0], made_leaky(net)(x))


def test_the_cache_never_answers_for_an_edited_pass_or_operator(open_net, net):
    from fuseline.runtime.store.cache import finish_writing

    x, results = images(2), []
    extended = [{"passes": [use_leaky], "operators": {"my::leaky": function}} for function in (np.abs, leaky)]
    for options in {}, *extended, {}:
        results.append(open_net(**options)(x))
        finish_writing()
    assert_close(results[3], net(x))
    assert_close(results[2], made_leaky(net)(x))
    assert not np.allclose(results[1], results[2])
