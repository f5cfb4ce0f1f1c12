"""Generating the kernel of each fused group. Groups of one structure share a kernel, in any model."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from typing import Any

from fuseline.codegen.builder import Module
from fuseline.codegen.frame import Frame, Kernel
from fuseline.cpu.structure import Structure, with_any_steps
from fuseline.ir.dims import Symbol
from fuseline.ir.graph import Graph, Node
from fuseline.passes.backend import KernelSet, KernelSpec
from fuseline.passes.groups import anchor_of
from fuseline.prims.sources import contents_of
from fuseline.target import Target


class KernelFrame(Frame):
    """The frame that `KernelSpec.emit` is given."""

    def __init__(self, cache: KernelCache, graph: Graph, variant: Any, threads: int) -> None:
        super().__init__(cache.module, graph)
        self.cache, self.variant, self.threads = cache, variant, threads


def variant_of(group: Node, kernels: KernelSet, target: Target) -> tuple[Node, Hashable]:
    """The node that picks a group's kernel, and all that the kernel's code takes from the values of weights."""
    body = group.subgraph
    assert body is not None
    node = group if kernels.accepts(group) else anchor_of(body, kernels)
    arrays = zip(body.inputs, map(contents_of, group.inputs), strict=True)
    constants = {value: array for value, array in arrays if array is not None}
    return node, _spec(kernels, node).variant(node, constants, target)


def _spec(kernels: KernelSet, node: Node) -> KernelSpec:
    spec = kernels.find(node)
    assert spec is not None, node.kind
    return spec


class KernelCache:
    def __init__(self, module: Module, kernels: KernelSet, threads: int) -> None:
        self.module, self._kernels, self.threads = module, kernels, threads
        self._known: dict[str, tuple[Kernel, list[Symbol]]] = {}

    def __len__(self) -> int:
        return len({kernel.name for kernel, _ in self._known.values()})

    def for_one_thread(self) -> KernelCache:
        """It shares what is known with this one."""
        alone = copy.copy(self)
        alone.threads = 1
        return alone

    def of(self, group: Node) -> Kernel:
        assert group.subgraph is not None
        node, variant = variant_of(group, self._kernels, self.module.target)
        body, steps = (group.subgraph, {}) if node is group else with_any_steps(group.subgraph)
        node = anchor_of(body, self._kernels) if steps else node
        return self._generate(body, node, variant, self.threads).substitute(steps)

    def nested(self, body: Graph, variant: Hashable) -> Kernel:
        """A kernel for another kernel to call, on its own thread."""
        return self._generate(body, anchor_of(body, self._kernels), variant, threads=1)

    def _generate(self, body: Graph, node: Node, variant: Hashable, threads: int) -> Kernel:
        structure = Structure(body, variant, threads)
        description, symbols = structure.text, list(structure.symbols)
        known = self._known.get(description) or self.module.recall(description)
        if known is None:
            frame = KernelFrame(self, body, variant, threads)
            known = frame.finish(*_spec(self._kernels, node).emit(frame, node)), symbols
            self.module.keep(description, known[0].name, known)
        kernel, its_symbols = self._known[description] = known
        return kernel if its_symbols == symbols else kernel.substitute(dict(zip(its_symbols, symbols, strict=True)))
