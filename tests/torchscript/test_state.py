"""Attributes that change, writes to inputs, and views that cross partitions."""

import numpy as np
import pytest
import torch
from support.scripted import assert_same, check, random, saved
from torch import Tensor, nn

import fuseline


class Stream(nn.Module):
    history: list[Tensor]

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.seen, self.calls, self.history, self.gain = torch.zeros(0, 2), 0, [], 1.0

    def forward(self, x):
        self.total += x
        self.seen = torch.cat([self.seen, x[None]])
        self.calls += 1
        assert x[0] < 100, "too loud"
        return self.seen.sum(0) * self.gain + self.total / self.calls

    @torch.jit.export
    def remember(self, x):
        self.history.append(x * 2)
        return torch.stack(self.history).sum(0)

    @torch.jit.export
    def peek(self):
        return self.total + 1


def test_state_that_grows_stops_compiling():
    model = check(Stream(), *[random(2, seed=n) for n in range(12)])
    assert model.calls == 12 and model.seen.shape == (12, 2)
    assert model.stats.compilations <= 5


def test_a_method_sees_what_another_wrote():
    model, x = fuseline.load(saved(Stream()), strict=True), np.ones(2, np.float32)
    assert model.peek().tolist() == [1, 1]
    model(x)
    assert model.peek().tolist() == [2, 2]
    model.gain = 3
    assert model(x).tolist() == [7, 7]
    assert [model.remember(x)[0] for _ in range(9)] == list(range(2, 20, 2))


def test_a_failed_call_leaves_the_state_alone():
    model = fuseline.load(saved(Stream()))
    with pytest.raises(fuseline.FuselineError, match="too loud"):
        model(np.full(2, 500, np.float32))
    assert model.calls == 0 and model.total.tolist() == [0, 0]


def test_a_caller_cannot_change_a_folded_weight():
    class Net(nn.Linear):
        def forward(self, x):
            return self.weight.t(), x @ self.weight

    model, x = fuseline.load(saved(Net(2, 2))), np.ones(2, np.float32)
    weight, before = model(x)
    weight[:] = model.weight[:] = 0
    np.testing.assert_allclose(model(x)[0].sum(1), before, rtol=1e-6)


def test_inputs_that_overlap():
    def function(a, b):
        a.add_(1)
        return a * b

    model = fuseline.load(saved(function), strict=True)
    for pick in (lambda x: (x, x), lambda x: (x[:3], x[1:]), lambda x: (x[:2], x[2:]), lambda x: (x.flip(0), x)):
        ours, theirs = random(4), random(4)
        assert_same(model(*pick(ours)), function(*pick(theirs)))
        assert_same(ours, theirs)


def test_strides_decide_whether_reshape_is_a_view():
    def function(x):
        x.reshape(-1).zero_()
        return x + 1

    model = fuseline.load(saved(function), strict=True)
    for pick in (lambda x: x.t(), lambda x: x, lambda x: x[:, :2], lambda x: x[:, ::2], lambda x: x[1:]):
        ours, theirs = random(3, 4), random(3, 4)
        assert_same(model(pick(ours)), function(pick(theirs)))
        assert_same(ours, theirs)


def written_through_a_reshape(x):
    y = x.t().relu() * 2
    y.reshape(-1).add_(1)
    return y


def written_after_a_print(x):
    y = x.t().relu()
    print("between")
    y.reshape(-1).add_(1)
    return y


class WrittenInTheNextCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.kept = random(4, 3)

    def forward(self, x):
        self.kept.reshape(-1).add_(1)
        result, self.kept = self.kept + 0, x.t().relu()
        return result


@pytest.mark.parametrize("module", [written_after_a_print, WrittenInTheNextCall()])
def test_strides_outlast_a_native_call(module, capsys):
    check(module, random(3, 4), random(4, 3).t(), random(3, 4), random(3, 4))


@pytest.mark.parametrize("batches", [(1, 3), (3, 1)])
@pytest.mark.parametrize("function", [written_through_a_reshape, written_after_a_print])
def test_strides_at_a_batch_of_one_are_not_taken_for_every_batch(function, batches):
    model = fuseline.load(saved(function), bounds={"batch": 8})
    for batch in batches:
        assert_same(model(x := random(batch, 4)), function(x))


def test_views_cross_partitions_as_views(capsys):
    def function(x):
        y = (x * 2).t()
        row, column = y[1], x[:, 0]
        print("between")
        row.add_(1)
        column.zero_()
        y.unsqueeze_(0)
        print("between")
        return y + 0, row

    check(function, random(2, 3), random(4, 2), random(3, 5))


def test_a_returned_view_shares_the_inputs_memory():
    def function(x):
        return x[1:, ::2].t()

    x = np.zeros((3, 4), np.float32)
    fuseline.load(saved(function))(x[::-1])[:] = 1
    assert x.tolist() == [[1, 0, 1, 0], [1, 0, 1, 0], [0, 0, 0, 0]]


def test_a_read_only_input_is_not_written():
    def function(x):
        return x.add_(1)

    with pytest.raises(fuseline.FuselineError, match="read-only"):
        fuseline.load(saved(function))(np.broadcast_to(np.float32(0), (2,)))


def test_eval_leaves_training_mode():
    net = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.9))
    model = fuseline.load(saved(net), strict=True)
    assert model.eval() is model and model.to("cpu") is model
    assert_same(model(random(5, 2)), net.eval()(random(5, 2)))
    with pytest.raises(fuseline.FuselineError, match="runs on the CPU"):
        model.to("cuda")


@torch.jit.script
def stand_up(x):
    print("before")
    x.t_().unsqueeze_(0)
    print("after")


class Reshaper(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", random(2, 3))

    def forward(self, x, others: list[Tensor]):
        y = x * 2
        held = ({"y": y}, [y])
        stand_up(y)
        stand_up(others[0])
        x.t_().add_(1)
        return held[0]["y"] + held[1][0] + y, self.kept.t_() + 0


def test_a_change_of_shape_reaches_every_holder(capsys):
    check(Reshaper(), *[(random(2, 3), [random(1, 2)]) for _ in range(3)])


def test_a_change_of_shape_leaves_an_array_its_own():
    def function(x):
        return x.t_().add_(1)

    x = np.zeros((2, 3), np.float32)
    assert fuseline.load(saved(function))(x).shape == (3, 2)
    assert x.tolist() == [[1, 1, 1], [1, 1, 1]]
