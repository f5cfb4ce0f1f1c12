"""Where a call's time goes, kernel by kernel."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fuseline import ir
from fuseline.cpu.probes import CpuProbes
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ops.composites.attention import ATTENTIONS
from fuseline.ops.composites.winograd import TILE
from fuseline.passes.groups import CONVOLUTIONS
from fuseline.prims.define import Array
from fuseline.runtime.compiler import place_weights
from fuseline.runtime.session import Session
from fuseline.runtime.tensors import row_major
from fuseline.runtime.tracer import Tracer


@dataclass(frozen=True)
class KernelTime:
    """One call site. In a loop, `seconds` and `flops` cover every iteration."""

    name: str
    sources: tuple[str, ...]  # The source operators that were fused into it.
    shape: tuple[int, ...]
    seconds: float
    flops: float  # Of the matrix products and convolutions that it runs; 0 for other kernels.
    in_bytes: bool  # Those multiply integers, so the peak for floats is no measure of them.


def profile(tracer: Tracer, session: Session, arrays: Sequence[Array], seconds: float) -> list[KernelTime]:
    """The kernels in the order that they run, each with its median time over about `seconds` of calls."""
    arrays = [row_major(array) for array in arrays]
    graph, _ = tracer.trace(arrays)
    backend = session.backend
    compilation = backend.compile(graph, timed=True)
    program, plan, launches = compilation.program, compilation.plan, compilation.launches
    counters = np.zeros((len(launches), 2), np.int64)  # Ticks and runs.
    executable = backend.load(program, place_weights(program.links, plan, session), session.streams, counters)
    probes, samples = CpuProbes(session.target), list[Array]()
    start, first_tick = time.perf_counter(), probes.ticks()
    while len(samples) < 3 or time.perf_counter() < start + seconds:
        counters[:] = 0
        executable(*arrays)
        samples.append(counters.copy())
    tick = (time.perf_counter() - start) / (probes.ticks() - first_tick)
    medians = np.median(samples, axis=0).tolist()
    return [_describe(node, ticks * tick, runs) for node, (ticks, runs) in zip(launches, medians, strict=True)]


def _describe(group: Node, seconds: float, runs: float) -> KernelTime:
    if group.subgraph is None:  # A custom operator.
        shape = tuple(dims.traced_value(size) for value in group.outputs[:1] for size in value.shape)
        return KernelTime(group.attrs["name"], (group.attrs["name"],), shape, seconds, 0, False)
    shape, flops = tuple(map(dims.traced_value, group.output.shape)), runs * sum(map(_flops, group.subgraph.nodes))
    in_bytes = any(node.kind.startswith("fsl::byte_") or node.attrs.get("in_bytes") for node in group.subgraph.nodes)
    return KernelTime(ir.group_name(group), sources_of(group.subgraph), shape, seconds, flops, in_bytes)


def sources_of(body: Graph) -> tuple[str, ...]:
    """The source operators that were fused into a kernel. One that gave it several convolutions has their count."""
    nodes = [node for node in body.nodes if node.origin.operator and node.kind != "fsl::constant"]
    counts = collections.Counter(node.origin.operator for node in nodes if node.kind in CONVOLUTIONS)
    operators = dict.fromkeys(node.origin.operator for node in nodes)
    return tuple(f"{operator} ({counts[operator]})" if counts[operator] > 1 else operator for operator in operators)


def _flops(node: Node) -> float:
    result, *operands = (tuple(map(dims.traced_value, value.shape)) for value in (node.output, *node.inputs))
    if node.kind in ATTENTIONS:
        return 2 * math.prod(result[:-1]) * operands[1][-2] * (operands[1][-1] + result[-1])
    if node.kind == "fsl::winograd_conv":
        tiles = result[0] * math.prod(math.ceil(length / TILE) for length in result[1:3])
        return 2 * tiles * math.prod(operands[1])
    if node.kind in CONVOLUTIONS:
        return 2 * math.prod(result) * math.prod(operands[1][:-1])
    is_product = node.kind in ("fsl::matmul", "fsl::byte_matmul", "fsl::block_matmul")
    return 2 * math.prod(result) * operands[0][-1] if is_product else 0
