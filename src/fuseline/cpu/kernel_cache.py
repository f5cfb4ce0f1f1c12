"""Generating the kernel of each fused group. Groups of one structure share a kernel, in any model."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from fuseline.codegen.builder import Module
from fuseline.codegen.frame import Frame, Kernel
from fuseline.ir.dims import Application, Expr, Symbol
from fuseline.ir.graph import Graph, Node, Value
from fuseline.passes.backend import KernelSet, KernelSpec
from fuseline.passes.groups import anchor_of
from fuseline.prims.sources import constant_of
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
    arrays = zip(body.inputs, map(constant_of, group.inputs), strict=True)
    spec = kernels.find(node)
    assert spec is not None, node.kind
    return node, spec.variant(node, {value: array for value, array in arrays if array is not None}, target)


class KernelCache:
    def __init__(self, module: Module, kernels: KernelSet, threads: int) -> None:
        self.module, self._kernels, self._threads = module, kernels, threads
        self._known: dict[str, tuple[Kernel, list[Symbol]]] = {}

    def __len__(self) -> int:
        return len({kernel.name for kernel, _ in self._known.values()})

    def of(self, group: Node) -> Kernel:
        assert group.subgraph is not None
        return self._generate(group.subgraph, *variant_of(group, self._kernels, self.module.target), self._threads)

    def nested(self, body: Graph, variant: Hashable) -> Kernel:
        """A kernel for another kernel to call, on its own thread."""
        return self._generate(body, anchor_of(body, self._kernels), variant, threads=1)

    def _spec(self, node: Node) -> KernelSpec:
        spec = self._kernels.find(node)
        assert spec is not None, node.kind
        return spec

    def _generate(self, body: Graph, node: Node, variant: Hashable, threads: int) -> Kernel:
        structure = _Structure(body, variant, threads)
        description, symbols = structure.text, list(structure.symbols)
        known = self._known.get(description) or self.module.recall(description)
        if known is None:
            frame = KernelFrame(self, body, variant, threads)
            known = frame.finish(*self._spec(node).emit(frame, node)), symbols
            self.module.keep(description, known[0].name, known)
        kernel, its_symbols = self._known[description] = known
        return kernel if its_symbols == symbols else kernel.renamed(dict(zip(its_symbols, symbols, strict=True)))


class _Structure:
    """All of a graph that its kernel can depend on, as text. Symbols are numbered, so their names do not count."""

    def __init__(self, graph: Graph, *options: Hashable) -> None:
        self.symbols: dict[Symbol, int] = {}
        self._spelled: dict[int, str] = {}  # By identity: symbols of one name may know different limits.
        numbers = {value: number for number, value in enumerate(graph.inputs)}
        lines = [self._type(value) for value in graph.inputs]
        for node in graph.nodes:
            attrs = [f"{name}={self._spell(value)}" for name, value in node.attrs.items()]
            lines.append(f"{node.kind} {[numbers[x] for x in node.inputs]} {' '.join(attrs)} {self._type(node.output)}")
            numbers[node.output] = len(numbers)
        self.text = "\n".join([*lines, str([numbers[value] for value in graph.outputs]), self._spell(options)])

    def _type(self, value: Value) -> str:
        return _name_of(value.dtype) + self._spell(value.shape)

    def _spell(self, value: Any) -> str:
        if isinstance(value, (tuple, list)):
            return f"({','.join([str(item) if type(item) is int else self._spell(item) for item in value])})"
        if isinstance(value, np.ndarray):
            return f"{_name_of(value.dtype)}{value.shape}{value.tobytes().hex()}"
        if not isinstance(value, Expr):
            return repr(value)
        if id(value) not in self._spelled:
            self._spelled[id(value)] = self._spell_expression(value)
        return self._spelled[id(value)]

    def _spell_expression(self, dim: Expr) -> str:
        if isinstance(dim, Symbol):
            number = self.symbols.setdefault(dim, len(self.symbols))
            return f"${number}{dim.interval, dim.nominal, dim.is_batch}{self._spell(dim.below)}"
        if isinstance(dim, Application):
            return dim.function + self._spell((dim.left, dim.right, dim.interval))
        return "sum" + self._spell([(scale, *monomial) for monomial, scale in dim.terms.items()])


_name_of = functools.cache(str)  # NumPy spells a dtype in Python.
