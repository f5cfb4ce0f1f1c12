"""Convolutions that go by pairs of outputs."""

import numpy as np
import pytest
from support import native
from support.convolutions import in_float64, traced
from support.seeded import RNG, normal

from fuseline import trace as t
from fuseline.cpu import cost

on_every_target = pytest.mark.parametrize("target", native.targets().values(), ids=list(native.targets()))


@pytest.fixture(autouse=True)
def always_in_pairs(monkeypatch):
    monkeypatch.setattr(cost, "in_pairs", lambda target, conv: 0)


def compiled(function, arrays, symbols=None, target=None):
    graph = native.trace(function, arrays, symbols)
    native.optimize(optimized := graph.copy(), target)
    assert "paired_conv" in str(optimized)
    return native.compile_graph(graph, target)[0], optimized


@on_every_target
@pytest.mark.parametrize(("taps", "dilation"), [(4, 1), (5, 2), (6, 1), (7, 5), (31, 1)])
def test_every_length_and_batch_is_right(target, taps, dilation):
    weight, options = normal(21, 13, taps), {"dilation": dilation, "padding": taps // 2 * dilation}
    version, _ = compiled(
        lambda x: [traced(x, weight, **options)], [normal(2, 13, 40)], [("batch", None, "length")], target
    )
    for batch, length in [(1, n) for n in range(2, 2 * dilation + 4)] + [(3, 41), (2, 1001), (0, 9)]:
        x = normal(batch, 13, length)
        native.assert_close(version(x), in_float64(x, weight, **options))


@pytest.mark.parametrize("taps", [4, 5, 6])
def test_the_composite_means_the_convolution(taps):
    x, weight = normal(2, 5, 6, 19), normal(7, 5, 2, taps)
    _, optimized = compiled(lambda x: [traced(x, weight, padding=1)], [x])
    native.assert_close(native.interpret(optimized, [x])[0], in_float64(x, weight, 1))


@pytest.mark.parametrize("taps", [4, 5, 6])
def test_no_output_takes_a_bit_from_a_later_input(taps):
    x, weight = normal(1, 8, 30), normal(16, 8, taps)
    version, _ = compiled(lambda x: [traced(x, weight)], [x])
    clean = version(x)
    for first in range(taps, 30):
        spoiled = x.copy()
        spoiled[..., first:] = RNG.choice([1e30, np.inf, np.nan])
        np.testing.assert_array_equal(version(spoiled)[..., : first - taps + 1], clean[..., : first - taps + 1])


def test_large_inputs_do_not_overflow_in_the_transforms():
    x, weight = np.full((1, 9, 33), 3e38, np.float32), normal(20, 9, 8) / 1000
    native.assert_close(compiled(lambda x: [traced(x, weight)], [x])[0](x), in_float64(x, weight))


def test_an_epilogue_and_a_view_of_the_input_are_fused():
    def layer(x, residual):
        y = traced(t.transpose(t.narrow(x, 2, 3, 16), (0, 2, 1)), weight, padding=2)
        return [t.maximum(t.transpose(y, (0, 2, 1)) + residual, 0)]

    weight, arrays = normal(19, 16, 5), [normal(2, 37, 24), normal(2, 37, 19)]
    version, optimized = compiled(layer, arrays)
    assert sum(node.subgraph is not None for node in optimized.nodes) == 1
    native.assert_agrees(version, native.trace(layer, arrays), arrays)


def test_weights_that_are_an_input_are_convolved_directly():
    ones, none = [1], [0]
    native.check(lambda x, weight: [t.conv(x, weight, ones, ones, none, none)], [normal(1, 9, 33), normal(20, 9, 5)])
