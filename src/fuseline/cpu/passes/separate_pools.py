"""Pooling over large windows that overlap, one axis at a time: a square of side k then costs 2k taps, not k * k."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from fuseline import trace as t
from fuseline.codegen.halves import HALVES
from fuseline.cpu import cost
from fuseline.cpu.size_classes import SizeClasses
from fuseline.ir.graph import Graph, Node
from fuseline.passes.backend import Backend
from fuseline.passes.rules import operands, producer, rebuild
from fuseline.passes.simplifications.views import reshaped
from fuseline.target import Target
from fuseline.trace import Tensor


def separate_pools(graph: Graph, backend: Backend[Any]) -> None:
    classes = SizeClasses(graph)
    with t.Trace(graph) as trace:
        for node in graph.walk():
            if node.kind == "fsl::reduce" and (window := _window_of(node)) is not None:
                with trace.at(node, node.origin):
                    if not classes.choose(partial(_cycles, backend.target, window)):
                        continue
                    node.output.replace_uses(_pool_by_axis(node, window).value)
                node.erase()


def _window_of(pool: Node) -> Node | None:
    """The sliding window whose taps, and nothing else, `pool` combines."""
    window = producer(operands(pool)[0], "window")
    if window is None or pool.attrs["axes"] != tuple(range(len(window.inputs[0].shape), len(window.output.shape))):
        return None
    is_rounded = pool.output.dtype in HALVES and pool.attrs["combine"] not in ("max", "min")
    return None if is_rounded else window


def _cycles(target: Target, window: Node, measure: cost.Measure) -> dict[bool, float]:
    source, attrs = window.inputs[0].shape, window.attrs
    channels = math.prod(measure(size) for axis, size in enumerate(source) if axis not in attrs["axes"])
    lengths = [measure(source[axis]) for axis in attrs["axes"]]
    counts, sizes = ([measure(size) for size in attrs[name]] for name in ("counts", "sizes"))
    return {by_axis: channels * cost.pool(target, lengths, counts, sizes, by_axis) for by_axis in (False, True)}


def _pool_by_axis(pool: Node, window: Node) -> Tensor:
    (x,) = operands(window)
    for place in range(len(window.attrs["axes"])):
        taps = rebuild(window, x, **{name: values[place : place + 1] for name, values in window.attrs.items()})
        x = reshaped(rebuild(pool, taps, axes=(x.rank,)), taps.shape[:-1])
    return reshaped(x, pool.output.shape)
