"""A call that skips the host must give what the host would."""

import sys
import threading

import numpy as np
import pytest
import torch
from support.scripted import saved
from torch import nn

import fuseline
from fuseline.errors import InputError

X = np.ones((2, 4), np.float32)


def load(module):
    return fuseline.load(saved(module), threads=1, strict=True)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.inner = 2.0, nn.ReLU()

    def forward(self, x):
        return self.inner(x) * self.scale


class ComparesIdentity(nn.Module):
    def forward(self, x, y):
        return x + y if x is y else x - y


class AppendsTwoSizes(nn.Module):
    def forward(self, x, count: int):
        positive, negative, items = x[x > 0], x[x < 0], []
        for step in range(count):
            items.append(positive * step)
            items.append(negative * step)
        return torch.cat(items)


def test_one_array_given_twice_after_two_arrays():
    model = load(ComparesIdentity())
    for _ in range(2):
        np.testing.assert_array_equal(model(X, X.copy()), 0 * X)
        np.testing.assert_array_equal(model(X, X), 2 * X)


@pytest.mark.parametrize("is_warm", [False, True])
def test_an_attribute_that_is_set_during_a_call_holds_afterwards(is_warm):
    model, assigned = load(Scaled()), []
    if is_warm:
        model(X)

    def assign_after_the_entry(frame, event, function):
        if event == "c_return" and function.__name__ == "call" and not assigned:
            assigned.append(threading.Thread(target=setattr, args=(model, "scale", 5.0)))
            assigned[0].start()
            assigned[0].join()

    forward = model.forward
    sys.setprofile(assign_after_the_entry)
    try:
        forward(X)
    finally:
        sys.setprofile(None)
    assert assigned
    np.testing.assert_array_equal(model(X), 5 * X)


def test_a_submodule_cannot_be_replaced():
    model = load(Scaled())
    with pytest.raises(InputError, match="'inner' is a submodule"):
        model.inner = model.inner
    np.testing.assert_array_equal(model(X), 2 * X)


def test_a_loop_appends_tensors_that_data_sizes_differently():
    x = torch.tensor([1.0, 2.0, 3.0, -1.0])
    torch.testing.assert_close(load(AppendsTwoSizes())(x, 6), AppendsTwoSizes()(x, 6))


def test_a_process_that_blocks_pytorch(monkeypatch):
    model = load(Scaled())
    monkeypatch.setitem(sys.modules, "torch", None)
    np.testing.assert_array_equal(model(X.tolist()), 2 * X)


def test_a_later_version_does_not_change_the_bits_of_an_earlier_call():
    model = fuseline.load(saved(torch.jit.script(torch.nn.AdaptiveAvgPool2d(1))))
    x = torch.randn(1, 64, 32, 32)
    first = model(x)
    for _ in range(2):
        model(torch.randn(1, 64, 40, 48))
        assert torch.equal(model(x), first)
    assert model.stats.compilations == 2


def test_an_older_version_that_is_in_use_is_not_dropped(monkeypatch):
    monkeypatch.setattr("fuseline.runtime.function.MOST_VERSIONS", 3)
    model = fuseline.load(saved(nn.AdaptiveAvgPool2d(1)))
    x, larger = torch.randn(1, 64, 32, 32).numpy(), torch.randn(1, 64, 40, 48).numpy()  # Arrays take the quick path.
    first = model(x)
    for other in larger, x.astype(np.float64), x.astype(np.float16), larger:
        model(other)
        np.testing.assert_array_equal(model(x), first)
