"""Where a call's time goes, kernel by kernel."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fuseline.cpu.probes import CpuProbes
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ops.composites.attention import ATTENTIONS
from fuseline.ops.composites.pairs import PAIRED_CONV
from fuseline.passes.groups import CONVOLUTIONS
from fuseline.prims.define import Array
from fuseline.target import Target
from fuseline.weights.pairs import Slots
from fuseline.weights.winograd import TILE


@dataclass(frozen=True)
class Work:
    """Of one run of a kernel."""

    flops: float = 0  # Of its matrix products and convolutions.
    in_bytes: bool = False  # Those multiply integers, so the peak for floats is no measure of them.


def time_launches(call: Callable[[], object], counters: Array, target: Target, seconds: float) -> list[list[float]]:
    """The median seconds and runs of each launch, over about `seconds` of calls. `counters` gets ticks and runs."""
    probes, samples = CpuProbes(target), list[Array]()
    start, first_tick = time.perf_counter(), probes.ticks()
    while len(samples) < 3 or time.perf_counter() < start + seconds:
        counters[:] = 0
        call()
        samples.append(counters.copy())
    tick = (time.perf_counter() - start) / (probes.ticks() - first_tick)
    medians: list[list[float]] = (np.median(samples, axis=0) * [tick, 1]).tolist()
    return medians


def work_of(body: Graph) -> Work:
    in_bytes = any(node.kind.startswith("fsl::byte_") or node.attrs.get("in_bytes") for node in body.nodes)
    return Work(sum(map(flops_of, body.nodes)), in_bytes)


def sources_of(body: Graph) -> tuple[str, ...]:
    """The source operators that were fused into a kernel. One that gave it several convolutions has their count."""
    nodes = [node for node in body.nodes if node.origin.operator and node.kind != "fsl::constant"]
    counts = collections.Counter(node.origin.operator for node in nodes if node.kind in CONVOLUTIONS)
    operators = dict.fromkeys(node.origin.operator for node in nodes)
    return tuple(f"{operator} ({counts[operator]})" if counts[operator] > 1 else operator for operator in operators)


def flops_of(node: Node) -> float:
    result, *operands = (tuple(map(dims.traced_value, value.shape)) for value in (node.output, *node.inputs))
    if node.kind in ATTENTIONS:
        return 2 * math.prod(result[:-1]) * operands[1][-2] * (operands[1][-1] + result[-1])
    if node.kind == "fsl::winograd_conv":
        tiles = result[0] * math.prod(math.ceil(length / TILE) for length in result[1:3])
        return 2 * tiles * math.prod(operands[1])
    if node.kind == PAIRED_CONV:  # Half a row of products for each output.
        return math.prod(result) * Slots(node.attrs["taps"]).starts[-1] * math.prod(operands[1][1:-1])
    if node.kind in CONVOLUTIONS:
        return 2 * math.prod(result) * math.prod(operands[1][:-1])
    is_product = node.kind in ("fsl::matmul", "fsl::byte_matmul", "fsl::block_matmul")
    return 2 * math.prod(result) * operands[0][-1] if is_product else 0
