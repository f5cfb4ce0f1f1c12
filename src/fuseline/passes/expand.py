"""Expanding the composites that no kernel takes whole."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ir import registry
from fuseline.ir.graph import Block, Graph, Node
from fuseline.ir.types import FLOAT32, FLOAT64
from fuseline.trace.composite import as_list


def expand_composites(graph: Graph) -> None:
    with t.Trace(graph):
        _expand_block(graph)


def _has_kernel(node: Node) -> bool:
    if node.kind == "fsl::segment_sum":
        return True
    if node.kind == "fsl::gelu":
        return not node.attrs["approximate"] and node.output.dtype != FLOAT64
    if node.kind != "fsl::attention" or any(value.dtype != FLOAT32 or 0 in value.shape for value in node.inputs):
        return False
    # The kernel walks the result's leading axes and its queries, and needs the operands' sizes written alike.
    (query, key, value, *bias), shape = node.inputs, node.output.shape
    scores = (*shape[:-1], key.shape[-2])
    broadcast = [(x.shape[:-2], shape[:-2]) for x in (query, key, value)] + [(x.shape, scores) for x in bias]
    fits = all(
        size in (1, whole) for part, full in broadcast for size, whole in zip(part[::-1], full[::-1], strict=False)
    )
    return fits and query.shape[-2:] == (shape[-2], key.shape[-1]) and value.shape[-2:] == (scores[-1], shape[-1])


def _expand_block(block: Block) -> None:
    node = block.end.next
    while node is not block.end:
        operator = registry.operator_of(node)
        if operator is None or operator.lower is None or _has_kernel(node):
            for inner in node.blocks:
                _expand_block(inner)
            node = node.next
            continue
        before = node.previous
        with t.current().at(node, node.origin):
            results = as_list(operator.lower(*map(t.Tensor, node.inputs), **node.attrs))
            for value, result in zip(node.outputs, results, strict=True):
                value.replace_uses(t.assume_shape(result, value.shape).value)
        node.erase()
        node = before.next  # What it expanded to may hold composites too.
