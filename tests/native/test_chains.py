"""Convolutions that run as one kernel, a row at a time, against PyTorch."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import native
from support.native import optimize

from fuseline import trace as t
from fuseline.cpu import cost
from fuseline.cpu.kernels.chain import convolutions
from fuseline.cpu.passes import chain, legalize

TARGETS = list(native.targets().values())


def longest_chain(graph):
    graph = graph.copy()
    optimize(graph)
    graph.verify()
    return max(len(convolutions(node.subgraph)) for node in graph.nodes if node.subgraph)


class Stack:
    """Random layers, the first of them pointwise. Each has a bias, and a gate for each image."""

    def __init__(self, seed):
        chance, self.rng, self.layers = random.Random(seed), np.random.default_rng(seed), []
        channels = self.channels = chance.choice([9, 12])
        for place in range(chance.randint(2, 4)):
            groups = chance.choice([1, channels]) if place else 1
            outputs = channels if groups > 1 else chance.choice([9, 12, 35])
            kernel, strides, dilations = (
                [chance.choice(sizes) for _ in "hw"] for sizes in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
            )
            kernel = kernel if place else [1, 1]
            padding = [(size - 1) * gap // 2 + (size > 1) for size, gap in zip(kernel, dilations, strict=True)]
            weight = self.normal(outputs, channels // groups, *kernel)
            self.layers.append((weight, self.normal(outputs, 1, 1), strides, dilations, padding, groups))
            channels = outputs

    def normal(self, *shape):
        return self.rng.standard_normal(shape, dtype=np.float32)

    def traced(self, x, gate):
        for weight, bias, strides, dilations, padding, groups in self.layers:
            x = t.conv(x, t.constant(weight), strides, dilations, padding, padding, groups) + t.constant(bias)
            x = t.maximum(x, -1) * gate
        return [x]

    def eager(self, x, gate):
        x, gate = map(torch.from_numpy, (x, gate))
        for weight, bias, strides, dilations, padding, groups in self.layers:
            x = F.conv2d(x, torch.from_numpy(weight), None, strides, padding, dilations, groups) + torch.from_numpy(
                bias
            )
            x = x.clamp(min=-1) * gate
        return x.numpy()


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
def test_a_random_chain_matches_pytorch(seed, monkeypatch):
    monkeypatch.setattr(chain, "_pays", lambda *_: True)
    monkeypatch.setattr(legalize, "in_cheapest_form", lambda *_: None)  # Another form would end the chain.
    monkeypatch.setattr(cost, "in_pairs", lambda *_: np.inf)
    stack, is_symbolic = Stack(seed), seed % 2
    shapes = [(2, 61, 47), (3, 2, 3), (1, 90, 20)][: 3 if is_symbolic else 1]
    calls = [(stack.normal(n, stack.channels, h, w), stack.normal(n, 1, 1, 1)) for n, h, w in shapes]
    names = [("n", None, "h", "w"), ("n", None, None, None)] if is_symbolic else None
    graph = native.trace(stack.traced, calls[0], names)
    assert longest_chain(graph) > 1
    version, _ = native.compile_graph(graph, replace(TARGETS[seed % len(TARGETS)], guard_pages="after"))
    for arrays in calls:
        native.assert_close(version(*arrays), stack.eager(*arrays))


@pytest.mark.parametrize(("side", "stages"), [(64, 3), (16, 1)])
def test_an_inverted_residual_is_chained_only_over_a_large_image(side, stages):
    rng, ones, zeros = np.random.default_rng(0), [1, 1], [0, 0]
    stem, expand, depthwise, project, x = (
        rng.standard_normal(shape, dtype=np.float32)
        for shape in [(24, 9, 1, 1), (144, 24, 1, 1), (144, 1, 3, 3), (24, 144, 1, 1), (1, 9, side, side)]
    )

    def block(x):
        x = t.conv(x, t.constant(stem), ones, ones, zeros, zeros)
        y = t.maximum(t.conv(x, t.constant(expand), ones, ones, zeros, zeros), 0)
        y = t.maximum(t.conv(y, t.constant(depthwise), ones, ones, ones, ones, groups=144), 0)
        return [t.conv(y, t.constant(project), ones, ones, zeros, zeros) + x]

    assert longest_chain(native.trace(block, [x])) == stages
    native.check(block, [x])
