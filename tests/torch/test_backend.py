"""`torch.compile(backend="fuseline")`."""

import copy

import pytest
import torch
from support.scripted import assert_same, random
from torch import nn
from torch.utils.checkpoint import checkpoint

from fuseline.integrations.torch_backend import stats


def compiled(function, dynamic=None, **options):
    return torch.compile(
        function, backend="fuseline", fullgraph=True, dynamic=dynamic, options={"strict": True, **options}
    )


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))


@torch.no_grad()
def test_a_weight_that_changes_takes_effect():
    net, x = network(), random(2, 4)
    model, before = compiled(net), stats.compilations
    for change in (
        lambda: None,
        lambda: net[0].weight.data.mul_(2),
        lambda: net.load_state_dict(network().state_dict()),
    ):
        change()
        assert_same(model(x), net(x))
    assert stats.compilations == before + 1


@torch.no_grad()
def test_frozen_modules_of_one_class_keep_their_own_weights():
    nets, x, before = [network(), network()], random(2, 4), stats.compilations
    for net in nets * 2:
        assert_same(compiled(net, freeze=True)(x), net(x))
    assert stats.compilations == before + 2


@torch.no_grad()
def test_a_frozen_module_still_updates_its_buffers():
    ours, theirs = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    model = compiled(ours, freeze=True)
    for seed in range(3):
        assert_same(model(random(5, 4, seed=seed)), theirs(random(5, 4, seed=seed)))
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()))


def test_symbolic_sizes_compile_once():
    def function(x):
        return x.reshape(x.shape[0] * 2, -1).softmax(0) / x.shape[0], x.shape[0] + 1

    model, before = compiled(function, dynamic=True), stats.compilations
    for rows in (3, 5, 7, 9):
        assert_same(model(random(rows, 6)), function(random(rows, 6)))
    assert stats.compilations == before + 1


def test_results_have_eagers_strides_and_aliasing():
    def function(x):
        y = x * 2
        return x.t() + 1, x[1:], y[0], y[:, 1]

    x = random(3, 4)
    results = compiled(function)(x)
    assert_same(results, function(x))
    assert results[0].stride() == (1, 4)
    results[1].zero_(), results[2].zero_()
    assert not x[1:].any() and results[3][0] == 0


def test_training_follows_eager():
    ours, inputs, labels = network(), random(16, 4), torch.arange(16) % 3
    theirs, before = copy.deepcopy(ours), stats.compilations

    def losses(net, forward):
        optimiser, history = torch.optim.AdamW(net.parameters(), lr=0.02, fused=True), []
        for _ in range(50):
            optimiser.zero_grad()
            loss = forward(inputs)
            loss.backward()
            optimiser.step()
            history.append(loss.detach())
        return torch.stack(history)

    expected = losses(theirs, lambda x: nn.functional.cross_entropy(theirs(x), labels))
    assert_same(losses(ours, compiled(lambda x: nn.functional.cross_entropy(ours(x), labels))), expected, 1e-3)
    assert expected[-1] < expected[0] / 2 and stats.compilations == before + 2


@pytest.mark.slow
def test_a_backward_operator_without_a_decomposition_falls_back():
    ours = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2))
    theirs, x = copy.deepcopy(ours), random(2, 2, 6, 6)
    with pytest.warns(UserWarning, match="runs in PyTorch"):
        compiled(ours, strict=False)(x).square().sum().backward()
    theirs(x).square().sum().backward()
    assert_same([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()], 1e-3)
    assert "aten::convolution_backward" in stats.fallback_ops


def test_a_graph_that_holds_a_constant():
    def function(x):
        return x * torch.tensor([1.0, 2.0])

    assert_same(compiled(function)(random(2)), function(random(2)))


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="no option 'frozen'"):
        compiled(torch.neg, frozen=True)(random(2))


def test_a_float_argument_that_changes():
    def function(x, gain):
        return x * gain

    model = compiled(function)
    for gain in (0.5, 0.25, 0.1):
        assert_same(model(random(3), gain), function(random(3), gain))


@pytest.mark.parametrize("drop", [nn.functional.dropout, lambda x: x * (torch.rand_like(x) < 0.5) * 2])
def test_a_checkpoint_inside_the_graph_keeps_its_mask(drop):
    def twice(x):
        return [checkpoint(lambda x: drop(x.sin()).exp(), x, use_reentrant=False) for _ in range(2)]

    x = (torch.rand(64) + 0.1).requires_grad_()
    first, second = compiled(twice)(x)
    (first + second).sum().backward()
    assert not torch.equal(first, second)
    torch.testing.assert_close(x.grad, sum(y * (y != 1) for y in (first, second)) * 2 * x.cos())


def test_frozen_weights_may_move_to_shared_memory():
    """That frees the memory that the first model borrowed."""
    module, ids = nn.Embedding(20_000, 512).eval(), torch.tensor([0, 19_999])
    model = torch.compile(module, backend="fuseline", options={"freeze": True})
    with torch.no_grad():
        model(ids)
        module.share_memory()
        assert_same(model(ids), module(ids))
