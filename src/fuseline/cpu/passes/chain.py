"""Joining fused convolutions into chains, where the image between two of them is too large to stay in the cache."""

from __future__ import annotations

from typing import Any

from fuseline import ir
from fuseline import trace as t
from fuseline.cpu import cost
from fuseline.cpu.kernels.chain import convolutions
from fuseline.cpu.size_classes import SizeClasses
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.types import FLOAT32
from fuseline.passes.backend import Backend
from fuseline.passes.groups import FUSED, POINTWISE
from fuseline.target import Target

_MOST_STAGES = 6  # Each one adds to the rows that are made again where a thread starts.


def chain_convolutions(graph: Graph, backend: Backend[Any]) -> None:
    chains: dict[Node, list[Node]] = {}  # By their last stage.
    classes = SizeClasses(graph)
    with t.Trace(graph) as trace:
        for group in graph.walk():
            if (x := _image_of(group)) is None:
                continue
            conv = _conv_of(group)
            earlier = chains.get(x.node, []) if x.node and x.node.block is group.block and x.use_count == 1 else []
            with trace.at(group, conv.origin):
                joins = 0 < len(earlier) < _MOST_STAGES and _pays(backend.target, classes, [*earlier, group])
            if joins:
                chains[group] = [*chains.pop(earlier[-1]), group]
            elif conv.attrs["before"][0] == conv.attrs["after"][0] == 0:
                chains[group] = [group]
    for *stages, last in chains.values():
        for stage in reversed(stages):
            ir.merge(stage, last)


def _conv_of(group: Node) -> Node:
    assert group.subgraph is not None
    return convolutions(group.subgraph)[0]


def _image_of(group: Node) -> Value | None:
    """The input of a group that is one two-dimensional convolution and pointwise work on its result."""
    if group.kind != FUSED or group.subgraph is None or len(convolutions(group.subgraph)) != 1:
        return None
    conv = _conv_of(group)
    if any(node.kind not in POINTWISE | {"fsl::constant"} for node in group.subgraph.nodes if node is not conv):
        return None
    if any(value.node is not None or value.use_count > 1 or value.dtype != FLOAT32 for value in conv.inputs):
        return None
    if len(conv.output.shape) != 4 or group.output.shape != conv.output.shape:
        return None
    return group.inputs[group.subgraph.inputs.index(conv.inputs[0])]


def _pays(target: Target, classes: SizeClasses, stages: list[Node]) -> bool:
    def cycles(measure: cost.Measure) -> dict[bool, float]:
        convs = [cost.Convolution.of(_conv_of(stage), measure) for stage in stages]
        return {is_chained: cost.last_link(target, convs, is_chained) for is_chained in (False, True)}

    return classes.choose(cycles)
