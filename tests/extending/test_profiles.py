"""What a profile finds in scripts, and when a call is profiled again."""

import copy

import numpy as np
import pytest
import torch
from support.extending import (
    Recurrent,
    assert_close,
    assert_typed,
    frozen,
    kinds,
    leaky,
    leaky_in_c,
    made_leaky,
    use_leaky,
)

import fuseline
from fuseline import FuselineError, ir


def scripted(module, **options):
    torch.jit.script(module).save("model.pt")
    return fuseline.load("model.pt", **options)


def watched(module, *passes, **options):
    """The model, and the list of the graphs that are profiled."""
    graphs = []
    return scripted(module, passes=[*passes, graphs.append], operators={"my::leaky": leaky}, **options), graphs


def guards(graph):
    return [node for node in graph.walk() if node.kind == "prim::Guard"]


def test_each_shape_is_profiled_once(net):
    model, graphs = watched(net)
    for size in 6, 9, 6, 9:
        assert_close(model(x := torch.randn(2, 3, size, size)), net(x))
    assert_close(model(x := x.contiguous(memory_format=torch.channels_last)), net(x))
    assert [graph.inputs[0].type.strides for graph in graphs] == [(108, 36, 6, 1), (243, 81, 9, 1), (243, 1, 27, 3)]
    assert model.stats.guard_failures == 2


@pytest.mark.parametrize("function", [leaky, leaky_in_c], ids=["python", "c"])
def test_a_module_with_state_and_a_loop(function):
    module, graphs = frozen(Recurrent()), []
    model = scripted(module, strict=True, passes=[graphs.append, use_leaky], operators={"my::leaky": function})
    module = made_leaky(module)
    for _ in range(5):
        assert_close(model(xs := torch.randn(7, 4)), module(xs))
    assert model.calls == 5 and len(graphs) == 1 and model.stats.custom_ops["my::leaky"].calls == 35
    assert "prim::Loop" in kinds(graphs[0])
    model.save("model.fsl")
    saved = fuseline.load("model.fsl", operators={"my::leaky": function})
    for _ in range(2):
        assert_close(saved(xs), module(xs))
    saved.cell.bias = np.ones(4, np.float32)
    with pytest.raises(FuselineError, match="'bias' as a constant, which has changed"):
        saved(xs)


def test_a_graph_has_a_state_of_its_own():
    module, xs = frozen(Recurrent()), torch.randn(7, 4)
    model = scripted(module)
    assert_close(model(xs), module(xs))
    assert_typed(graph := model.graph_for(xs))
    for each in fuseline.load(graph), fuseline.load(graph), model:
        twin = copy.deepcopy(module)
        for _ in range(2):
            assert_close(each(xs), twin(xs))


def test_a_back_end_takes_a_loop_but_not_the_state():
    def backend(group):
        return fuseline.load(group.subgraph)

    module = frozen(Recurrent())
    with pytest.warns(UserWarning, match="in place of the back end: it writes to"):
        model, _ = watched(module, lambda graph: ir.partition(graph, lambda node: True, backend))
        for _ in range(3):
            assert_close(model(xs := torch.randn(7, 4)), module(xs))
    module = frozen(Recurrent())
    model, _ = watched(module, lambda graph: ir.partition(graph, lambda node: node.kind == "aten::linear", backend))
    for _ in range(3):
        assert_close(model(xs := torch.randn(7, 4)), module(xs))
    assert model.stats.custom_ops["fused_linear"].calls == 21


def test_a_changed_weight_is_profiled_again(net):
    model, graphs = watched(net)
    model(x := torch.randn(2, 3, 6, 6))
    model.head.bias = net.head.bias.add_(1).numpy().copy()
    assert_close(model(x), net(x))
    assert len(graphs) == 2


def test_a_pass_cannot_write_to_a_weight(net):
    def double(graph):
        for node in graph.nodes:
            if isinstance(node.attrs.get("value"), np.ndarray):
                node.attrs["value"] *= 2

    with pytest.raises(ValueError, match="read-only"):
        scripted(net, passes=[double])(torch.randn(2, 3, 6, 6))


def positives(x: torch.Tensor):
    return torch.relu(x[x > 0] - 2).cumsum(0)


def test_a_size_from_data_is_guarded_until_it_keeps_changing():
    model, graphs = watched(positives, use_leaky)
    for count in 3, 5, 3, 1, 7, 0:
        x = torch.where(torch.arange(8) < count, torch.arange(8) + 1.0, -1)
        assert_close(model(x), leaky(x[:count].numpy() - 2).cumsum())
    assert [[guard.output.type.shape for guard in guards(graph)[1:]] for graph in graphs] == [[(3,)], [(5,)], []]


def test_under_bounds_a_size_from_data_has_a_bound():
    model, graphs = watched(positives, bounds={"batch": 10})
    for x in torch.randn(4), torch.randn(10):
        assert_close(model(x), positives(x))
    assert [ir.largest_shape(graph.outputs[0]) for graph in graphs] == [(10,)]


def test_no_guard_can_fail_after_an_effect():
    def counted(x: torch.Tensor, calls: torch.Tensor):
        calls.add_(1)
        return torch.relu(x[x > 0] - 2)

    (model, graphs), calls = watched(counted, use_leaky), torch.zeros(())
    for count in 3, 5, 1:
        assert len(model(torch.where(torch.arange(8) < count, 1.0, -1), calls)) == count
    assert calls == 3 and len(graphs) == 1


def test_types_go_on_past_an_operator_that_falls_back():
    def function(x: torch.Tensor):
        return torch.relu(torch.linalg.svdvals(x) - 1)

    model, graphs = watched(function, use_leaky)
    with pytest.warns(UserWarning, match="runs in PyTorch"):
        assert_close(model(x := torch.randn(5, 3)), leaky(torch.linalg.svdvals(x).numpy() - 1))
    assert graphs[0].outputs[0].type.shape == (3,)


def test_both_ways_of_a_branch_on_data_are_typed():
    def function(x: torch.Tensor):
        return torch.relu(x * 2) if bool(x.sum() > 0) else torch.relu(x + 1)

    model, graphs = watched(function, use_leaky)
    for x in np.float32([3, -2]), np.float32([-3, 2]):
        assert_close(model(x), leaky(x * 2 if x.sum() > 0 else x + 1))
    assert len(graphs) == 1 and kinds(graphs[0]).count("my::leaky") == 2
    assert_typed(graphs[0])


def test_a_branch_on_a_bounded_size_is_guarded():
    def function(x: torch.Tensor):
        return x * 2 if x.size(0) > 4 else x + 1

    model, graphs = watched(function, bounds={"batch": 10})
    for batch in 2, 3, 7, 4, 10:
        assert_close(model(x := torch.randn(batch)), function(x))
    assert len(graphs) == 2 and "prim::If" not in kinds(graphs[0])
    with pytest.raises(FuselineError, match="fails its guard"):
        fuseline.load(graphs[0])(torch.randn(7))


def test_arguments_that_are_no_tensors():
    def function(xs: list[torch.Tensor], mask: torch.Tensor | None, mode: str, scale: float, count: int):
        y = torch.relu(torch.stack(xs).sum(0) * scale)[:count]
        if mask is not None:
            y = y * mask[:count]
        return y if mode == "same" else -y

    model, graphs = watched(function)
    for step in range(12):
        args = (
            [torch.randn(9)] * (1 + step % 4),
            torch.ones(9) if step % 2 else None,
            "same" * (step % 3),
            step / 2,
            step,
        )
        assert_close(model(*args), function(*args))
    with pytest.raises(FuselineError, match="fails its guard"):
        fuseline.load(graphs[0])([torch.randn(9)] * 2, None, "", 0.0, 0)


class Growing(torch.nn.Module):
    seen: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.cache, self.seen = torch.zeros(0), []

    def forward(self, x):
        self.cache = torch.cat([self.cache, x])
        self.seen.append(x * 1)
        return torch.relu(self.cache) * len(self.seen)


def test_state_that_keeps_growing_is_not_profiled_for_ever():
    module = Growing()
    model, graphs = watched(module)
    for _ in range(8):
        assert_close(model(x := torch.randn(2)), module(x))
    assert len(graphs) == 3


def written_then_read(x: torch.Tensor):
    h = x - 1
    h.relu_()
    return h + x


def written_through_a_view(x: torch.Tensor):
    h = torch.zeros(4)
    h[x.argmax() :].fill_(1)
    return h * 2


def written_and_passed_on(x: torch.Tensor):
    return (x - 1).relu_() + x


@pytest.mark.parametrize("function", [written_then_read, written_through_a_view])
def test_no_write_is_lost(function):
    model, graphs = watched(function, use_leaky)
    for _ in range(6):
        assert_close(model(x := torch.randn(4)), function(x))
    assert "my::leaky" not in kinds(graphs[0])


def test_an_operator_stands_for_a_write_that_nothing_else_sees():
    model, _ = watched(written_and_passed_on, use_leaky)
    assert_close(model(x := np.float32([-1, 3])), leaky(x - 1) + x)


class Turning(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.randn(2, 3))

    def forward(self, x):
        kept = self.kept
        print("between")
        return kept.t_() + x


def test_a_change_of_shape_reaches_the_module():
    model, _ = watched(module := Turning())
    for _ in range(3):
        assert_close(model(x := torch.randn(())), module(x))


def test_a_write_that_may_reach_an_input():
    def function(x: torch.Tensor):
        y = x if bool(x.sum() > 0) else x * 2
        return y.add_(1) + x

    model, _ = watched(function)
    for sign in 1, -1, 1:
        assert_close(model(torch.ones(3) * sign), function(torch.ones(3) * sign))


def test_a_tensor_passed_twice():
    def function(a: torch.Tensor, b: torch.Tensor):
        return a + 1 if a is b else a - 1

    (model, _), x = watched(function), torch.randn(3)
    for args in (x, x.clone()), (x, x), (x, x.clone()):
        assert_close(model(*args), function(*args))


def test_nothing_at_or_after_the_stop_list_has_a_largest_shape():
    text = b"""graph(%x : Float(*, 4)):
      %h : Tensor = aten::relu(%x)
      %tiled : Tensor = caffe2::Tile[tiles=2, axis=0](%h)
      %y : Tensor = aten::neg(%tiled)
      return (%y)"""
    x = np.ones((3, 4), np.float32)
    for bounds, first in ({"batch": 20}, (20, 4)), (None, None):
        graph = fuseline.load(text, bounds=bounds).graph_for(x)
        assert [ir.largest_shape(node.output) for node in graph.nodes] == [first, first, None, None]


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda graph: graph.copy(), "returned another graph"),
        (lambda graph: graph.add_input(), "changed the number"),
        (lambda graph: graph.nodes[0].insert_before(graph.end), "left the graph damaged"),
        (use_leaky, "my::leaky"),
    ],
)
def test_a_pass_that_goes_wrong_is_named(edit, problem, net):
    with pytest.raises(FuselineError, match=problem):
        scripted(net, strict=True, passes=[edit])(torch.randn(2, 3, 6, 6))


def test_attention_is_typed_though_it_compares_tensors_and_takes_flags():
    layer, args = frozen(torch.nn.TransformerDecoderLayer(8, 2, 16)), (torch.randn(3, 2, 8), torch.randn(5, 2, 8))
    model, graphs = watched(layer)
    assert_close(model(*args), layer(*args))
    assert_typed(graphs[0])
    assert "prim::If" not in kinds(graphs[0])


def test_a_tensor_from_the_host_may_be_an_earlier_one():
    def function(x: torch.Tensor):
        h = x + 1
        y = h if bool(x.sum() > 0) else torch.linalg.matrix_exp(h)
        return y + 1 if y is h else y - 1

    model, _ = watched(function)
    for x in torch.ones(2, 2), -torch.ones(2, 2), torch.ones(2, 2):
        assert_close(model(x), function(x))


def test_a_flag_is_guarded():
    def function(x: torch.Tensor, keep: bool):
        return x.sum(0, keepdim=keep)

    (model, graphs), x = watched(function), torch.randn(3, 2)
    for keep in [True, False] * 3:
        assert_close(model(x, keep), function(x, keep))
    assert [graph.outputs[0].type.shape for graph in graphs] == [(1, 2), (2,)]
    assert_close(fuseline.load(ir.parse(str(graphs[1])))(x, False), x.sum(0))


def test_a_pass_may_change_a_size_that_comes_from_data():
    def function(x: torch.Tensor):
        return torch.relu(x).nonzero()

    model, graphs = watched(function, use_leaky)
    for x in torch.tensor([[1.0, -1, 0], [-1, -1, -1], [1, 0, 0]]):
        assert_close(model(x), x.nonzero())
    assert len(graphs) == 2


@pytest.mark.parametrize(
    "kinds_taken", ["aten::sum aten::Int", "aten::sum aten::Int aten::mul aten::relu", "aten::unbind"]
)
def test_a_back_end_on_the_host_gives_numbers_lists_and_the_stated_layout(kinds_taken):
    def function(x: torch.Tensor):
        count = int(x.sum())
        y = torch.relu(x.t() * count)
        y.reshape(-1).add_(count)  # It writes to a copy, since `y` is not row-major.
        return y + torch.stack(x[:1].unbind(0)).sum()

    def build(group):
        engine = fuseline.load(group.subgraph)
        return engine if len(group.outputs) > 1 else lambda *arrays: [engine(*arrays)]

    model, _ = watched(
        function, lambda graph: ir.partition(graph, lambda node: node.kind in kinds_taken.split(), build)
    )
    assert_close(model(x := torch.ones(3, 2)), function(x))
    assert model.stats.custom_ops
