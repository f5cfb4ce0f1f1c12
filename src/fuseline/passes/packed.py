"""Keeps a weight in a GGUF format packed, where a product or a gather uses it."""

from __future__ import annotations

import numpy as np

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import FLOAT16, UINT8
from fuseline.ops.composites.block_quantization import block_matmul
from fuseline.ops.composites.gguf import FORMATS
from fuseline.passes.dead_code import remove_dead_code
from fuseline.passes.rules import apply_rules, fsl, operands, producer, rebuild, rule
from fuseline.prims import indices
from fuseline.prims.define import Array
from fuseline.prims.interpreter import interpret
from fuseline.trace import Tensor


def keep_packed(graph: Graph) -> None:
    if any(node.kind == "fsl::dequantize_gguf" for node in graph.walk()):
        apply_rules(graph, (gather_packed, packed_product))
        remove_dead_code(graph)


@rule("fsl::gather")
def gather_packed(node: Node) -> Tensor | None:
    table, *keys = operands(node)
    source = producer(table, "dequantize_gguf")
    if source is None or node.attrs["axis"] + len(keys) == table.rank:
        return None
    return rebuild(source, rebuild(node, *operands(source), *keys))


@rule(lambda x, weight: fsl.matmul(x, weight))
def packed_product(x: Tensor, weight: Tensor, node: Node) -> Tensor | None:
    """For the transpose of a constant. An offset is multiplied by the sum of the activations that share it."""
    views = list(indices.views_above(weight.value))
    source = producer(Tensor(views[-1].inputs[0]), "dequantize_gguf") if views else None
    if source is None or (payload := operands(source)[0].array) is None or not payload.size:
        return None
    depth, columns = map(dims.nominal, weight.shape[-2:])
    strides = [indices.stride_of(weight.value, axis, views) for axis in (-2, -1)]
    if source.output.shape != (columns, depth) or weight.size != columns * depth or strides != [1, depth]:
        return None
    codes, bits, zero, scales, offsets = _read(payload, source.attrs["format"])
    block_size, per_byte = depth // scales.shape[1], 8 // bits
    parts = [np.bitwise_or.reduce([codes[:, n::per_byte] << n * bits for n in range(per_byte)]), _narrowest(scales)]
    parts += [np.full(scales.shape, zero, UINT8)] * (zero != 2 ** (bits - 1))
    y = block_matmul(x, *map(t.constant, parts), bits=bits, block_size=block_size, in_bytes=False)
    if offsets is not None:
        sums = t.reduce(t.reshape(x, (*x.shape[:-1], scales.shape[1], block_size)), "add", [-1])
        y += sums @ t.constant(np.ascontiguousarray(offsets.T))
    return t.reshape(y, node.output.shape)


def _read(payload: Array, format: str) -> tuple[Array, int, int, Array, Array | None]:
    """A `Coded` as arrays, with a row for each of the payload's. Its own graph lets the steps between be freed."""
    graph = Graph()
    with t.Trace(graph):
        coded = FORMATS[format].coded(t.constant(payload))
        graph.outputs = [part.value for part in coded if isinstance(part, Tensor)]
    codes, scales, *offsets = (array.reshape(len(payload), -1) for array in interpret(graph, []))
    return codes, coded.bits, coded.zero, scales, offsets[0] if offsets else None


def _narrowest(scales: Array) -> Array:
    with np.errstate(all="ignore"):
        halves = scales.astype(FLOAT16)
    return halves if np.array_equal(halves, scales) else scales
