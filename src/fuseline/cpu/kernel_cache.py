"""Generating the kernel of each fused group. Groups of one structure share a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np

from fuseline.codegen.builder import Module
from fuseline.codegen.frame import Frame, Kernel
from fuseline.ir.graph import Graph, Node
from fuseline.passes.backend import KernelSet, KernelSpec
from fuseline.passes.groups import anchor_of
from fuseline.prims.sources import constant_of


class KernelFrame(Frame):
    """The frame that `KernelSpec.emit` is given."""

    def __init__(self, cache: KernelCache, graph: Graph, variant: Any, threads: int) -> None:
        super().__init__(cache.module, graph)
        self.cache, self.variant, self.threads = cache, variant, threads


class KernelCache:
    def __init__(self, module: Module, kernels: KernelSet, threads: int) -> None:
        self.module, self._kernels, self._threads = module, kernels, threads
        self._known: dict[Hashable, Kernel] = {}
        self._names = (f"kernel{number}" for number in itertools.count())

    def __len__(self) -> int:
        return len(self._known)

    def of(self, group: Node) -> Kernel:
        body = group.subgraph
        assert body is not None
        node = group if self._kernels.accepts(group) else anchor_of(body, self._kernels)
        arrays = zip(body.inputs, map(constant_of, group.inputs), strict=True)
        constants = {value: array for value, array in arrays if array is not None}
        return self._generate(body, node, self._spec(node).variant(node, constants, self.module.target), self._threads)

    def nested(self, body: Graph, variant: Hashable) -> Kernel:
        """A kernel for another kernel to call, on its own thread."""
        return self._generate(body, anchor_of(body, self._kernels), variant, threads=1)

    def _spec(self, node: Node) -> KernelSpec:
        spec = self._kernels.find(node)
        assert spec is not None, node.kind
        return spec

    def _generate(self, body: Graph, node: Node, variant: Hashable, threads: int) -> Kernel:
        key = variant, threads, _structure(body)
        if key not in self._known:
            name, frame = next(self._names), KernelFrame(self, body, variant, threads)
            self._known[key] = frame.finish(name, *self._spec(node).emit(frame, node))
        return self._known[key]


def _structure(graph: Graph) -> Hashable:
    numbers = {value: number for number, value in enumerate(graph.inputs)}
    parts: list[Hashable] = [value.type for value in graph.inputs]
    for node in graph.nodes:
        attrs = tuple(v.tobytes() if isinstance(v, np.ndarray) else repr(v) for v in node.attrs.values())
        parts.append((node.kind, attrs, tuple(numbers[value] for value in node.inputs), node.output.type))
        numbers[node.output] = len(numbers)
    return tuple(parts)
