"""Joining fused convolutions into chains, where the image between two of them is too large to stay in the cache."""

from __future__ import annotations

from typing import Any

from fuseline import ir
from fuseline.cpu.kernels.chain import convolutions
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.types import FLOAT32
from fuseline.passes.backend import Backend
from fuseline.passes.groups import FUSED, POINTWISE

_LARGE_BYTES = 1 << 20
_LEAST_WIDTH = 24  # Of a row, whose pixels are all that share a load of the weights.
_MOST_WEIGHT_BYTES = 192 << 10  # Every row reads them all.
_MOST_STAGES = 6


def chain_convolutions(graph: Graph, backend: Backend[Any]) -> None:
    chains: dict[Node, list[Node]] = {}  # By their last stage.
    for group in graph.walk():
        if (x := _image_of(group)) is None:
            continue
        earlier = chains.get(x.node, []) if x.node and x.node.block is group.block and x.use_count == 1 else []
        if earlier and _pays(x, [*earlier, group]):
            chains[group] = [*chains.pop(earlier[-1]), group]
        elif _conv_of(group).attrs["before"][0] == _conv_of(group).attrs["after"][0] == 0:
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


def _pays(between: Value, stages: list[Node]) -> bool:
    convs = list(map(_conv_of, stages))
    weights = sum(dims.estimate(dims.product(conv.inputs[1].shape)) for conv in convs) * FLOAT32.itemsize
    is_large = dims.estimate(dims.product(between.shape)) * FLOAT32.itemsize >= _LARGE_BYTES
    is_wide = dims.estimate(convs[-1].output.shape[2]) >= _LEAST_WIDTH
    return is_large and is_wide and weights <= _MOST_WEIGHT_BYTES and len(stages) <= _MOST_STAGES
