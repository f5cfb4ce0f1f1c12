"""Expanding the composites that no kernel takes whole."""

from __future__ import annotations

from typing import Any

from fuseline import trace as t
from fuseline.ir import registry
from fuseline.ir.graph import Block, Graph
from fuseline.passes.backend import Backend, KernelSet
from fuseline.trace.composite import as_list


def expand_composites(graph: Graph, backend: Backend[Any]) -> None:
    with t.Trace(graph):
        _expand_block(graph, backend.kernels)


def _expand_block(block: Block, kernels: KernelSet) -> None:
    node = block.end.next
    while node is not block.end:
        operator = registry.operator_of(node)
        if operator is None or operator.lower is None or kernels.accepts(node):
            for inner in node.blocks:
                _expand_block(inner, kernels)
            node = node.next
            continue
        before = node.previous
        with t.current().at(node, node.origin):
            results = as_list(operator.lower(*map(t.Tensor, node.inputs), **node.attrs))
            for value, result in zip(node.outputs, results, strict=True):
                value.replace_uses(t.assume_shape(result, value.shape).value)
        node.erase()
        node = before.next  # What it expanded to may hold composites too.
