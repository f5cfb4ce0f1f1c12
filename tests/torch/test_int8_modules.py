"""`precision="int8"` on PyTorch modules, against eager PyTorch."""

import pickle

import pytest
import torch
from torch import nn

import fuseline


@pytest.fixture
def network():
    torch.compiler.reset()
    norm = nn.BatchNorm2d(64)
    norm.running_var.uniform_(0.1, 4)
    return nn.Sequential(nn.Conv2d(32, 64, 3), norm, nn.ReLU(), nn.Flatten(), nn.Linear(64 * 16, 40)).eval()


def assert_quantized(model, network):
    x = torch.randn(2, 32, 6, 6)
    with torch.no_grad():
        assert 1e-3 < (model(x) - network(x)).norm() / network(x).norm() < 0.03


def test_compile_takes_it_and_a_pickle_keeps_it(network):
    model = fuseline.compile(network, torch.randn(2, 32, 6, 6), strict=True, precision="int8")
    assert_quantized(model, network)
    assert_quantized(pickle.loads(pickle.dumps(model)), network)


def test_the_backend_takes_it_with_frozen_weights(network):
    model = torch.compile(network, backend="fuseline", options={"precision": "int8", "freeze": True})
    assert_quantized(model, network)
    with pytest.warns(UserWarning, match="needs gradients"):
        model(torch.randn(2, 32, 6, 6))


def test_the_backend_refuses_it_without_them(network):
    with pytest.raises(Exception, match=r"needs constant weights.*freeze"):
        torch.compile(network, backend="fuseline", options={"precision": "int8"})(torch.randn(2, 32, 6, 6))
