"""Taking a product out of a loop: `xs[i] @ w` in each iteration becomes a row of one `xs @ w` before it.

One large product reads the weights once and is worth sharing among threads, where many small ones are neither.
"""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.graph import Block, Graph, Node, Value
from fuseline.prims.control import BIND, LOOP
from fuseline.trace import Tensor


def hoist_products(graph: Graph) -> None:
    with t.Trace(graph):
        for loop in graph.walk():
            if loop.kind == LOOP:
                for node in loop.blocks[0].nodes:
                    if node.kind == "fsl::matmul":
                        _hoist(loop, node)


def _hoist(loop: Node, product: Node) -> None:
    body, (left, right), trace = loop.blocks[0], map(Tensor, product.inputs), t.current()
    row = left.value
    while row.node is not None and row.node.kind == "fsl::reshape":
        row = row.node.inputs[0]
    if row.node is None or not _is_current_row(row.node, body) or not right.is_constant or right.rank != 2:
        return
    sequence = Tensor(row.node.inputs[0])
    if sequence.value.block is body or not _runs_once_for_each_row(loop, sequence):
        return
    if any(not dims.symbols_of(size) <= dims.symbols_of(sequence.size) for size in left.shape):
        return
    with trace.at(loop, product.origin):
        products = t.emit("reshape", sequence, shape=(sequence.shape[0], *left.shape)) @ t.constant(right.contents)
    with trace.at(product, product.origin):
        product.output.replace_uses(t.gather(products, [Tensor(body.inputs[0])]).value)
    product.erase()


def _is_current_row(node: Node, body: Block) -> bool:
    iteration = body.inputs[0]
    if node.kind == "fsl::gather":
        return node.inputs[1:] == (iteration,) and node.attrs["axis"] == 0
    if node.kind != "fsl::slice" or node.output.shape != (1, *node.inputs[0].shape[1:]):
        return False
    counters = [use.node.attrs["symbols"][0] for use in iteration.uses if use.node.kind == BIND]
    first, *others = node.attrs["starts"]
    return first in counters and all(start == 0 for start in others) and all(step == 1 for step in node.attrs["steps"])


def _runs_once_for_each_row(loop: Node, sequence: Tensor) -> bool:
    conditions: tuple[Value, ...] = loop.inputs[1], loop.blocks[0].outputs[0]
    limit = t.known_dims(Tensor(loop.inputs[0]))
    return limit == sequence.shape[:1] and all(t.known_dims(Tensor(value)) == (1,) for value in conditions)
