"""Attention in one kernel. Softmax runs online, over a chunk of keys at a time, and hidden keys are skipped.

A few queries, as in a decoder's step, and many have a method each. A branch on their number picks one.
"""

from __future__ import annotations

from fuseline.codegen.frame import Frame
from fuseline.cpu.kernels.attention.operands import Attention
from fuseline.cpu.kernels.attention.steps import FewQueries
from fuseline.cpu.kernels.attention.tiles import ManyQueries
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node
from fuseline.ir.types import FLOAT32, INT64
from fuseline.ops.composites.attention import ATTENTIONS
from fuseline.passes.backend import Absorbs, KernelSpec
from fuseline.target import Target

_FEW_QUERIES = 4  # Packing the keys would cost more than using them.


def _emit(frame: Frame, node: Node) -> tuple[Dim, Dim]:
    attention = Attention(frame, node)
    queries, keys = attention.queries, attention.keys
    # Without a cache, few queries bring as few keys, and one method will do.
    is_few = 0 if queries == keys and not isinstance(keys, int) else dims.at_most(queries, _FEW_QUERIES)
    units: Dim = 0
    for condition, method in (1 - is_few, ManyQueries), (is_few, FewQueries):
        if condition != 0:
            kernel = method(attention, condition)
            with frame.when(condition):
                kernel.emit()
            units += condition * dims.product(kernel.grid)
    scores = dims.product(attention.batch) * (queries + 4) * keys  # 4 is for reading or packing the keys.
    return units, scores * (attention.depth + attention.features + 32) // (2 * frame.target.lanes)


def _accepts(node: Node, target: Target) -> bool:
    (query, key, value, *others), shape = node.inputs, node.output.shape
    span, bias = (others[:2], others[2:]) if node.kind == "fsl::span_attention" else ([], others)
    if any(x.dtype != (INT64 if x in span else FLOAT32) or 0 in x.shape for x in node.inputs):
        return False
    # The kernel walks the result's leading axes and its queries, and needs the operands' sizes written alike.
    scores = (*shape[:-1], key.shape[-2])
    broadcast = [(x.shape[:-2], shape[:-2]) for x in (query, key, value)] + [(x.shape, scores) for x in (*span, *bias)]
    fits = all(
        size in (1, whole) for part, full in broadcast for size, whole in zip(part[::-1], full[::-1], strict=False)
    )
    return fits and query.shape[-2:] == (shape[-2], key.shape[-1]) and value.shape[-2:] == (scores[-1], shape[-1])


_ABSORBS = Absorbs.VIEWS | Absorbs.PRODUCERS | Absorbs.WIDENING | Absorbs.EPILOGUE
KERNELS = [KernelSpec(ATTENTIONS, _emit, _accepts, absorbs=_ABSORBS, in_memory=[0])]
