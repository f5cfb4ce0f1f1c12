"""What both methods of attention share: its operands, a score's bias, and the way from sums to the result."""

from __future__ import annotations

from math import inf, nan

from fuseline.codegen import math
from fuseline.codegen.elements import Elements
from fuseline.codegen.frame import Frame, VectorSite
from fuseline.codegen.registers import Register
from fuseline.cpu.kernels import epilogue
from fuseline.ir.dims import Dim
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import FLOAT32
from fuseline.prims import indices
from fuseline.prims.indices import Index


class Attention:
    """A `row` is the index of a query: the batch's axes, and then its position."""

    def __init__(self, frame: Frame, node: Node) -> None:
        self.frame, self.node, self.lanes = frame, node, frame.target.lanes
        self.query, self.key, self.value, *others = node.inputs
        self.span, self.bias = (others[:2], others[2:]) if node.kind == "fsl::span_attention" else ([], others)
        *self.batch, self.queries, self.features = node.output.shape
        self.keys, self.depth = self.key.shape[-2:]

    def element(self, operand: Value, index: Index, site: VectorSite) -> Register:
        return Elements(self.frame)(operand, indices.broadcast_index(index, operand.shape), site)

    def visible(self, row: Index) -> tuple[Register, Register]:
        """The first key that a query sees, and the one after its last. They are in order, and within the keys."""
        code, keys = self.frame.code, self.frame.sizes(self.keys)
        if not self.span:
            return self.frame.sizes(0), keys
        first, end = (self.element(limit, (*row, 0), VectorSite()) for limit in self.span)
        end = code.intrinsic("smin", code.intrinsic("smax", end, 0), keys)
        return first if first.literal == 0 else code.intrinsic("smin", code.intrinsic("smax", first, 0), end), end

    def score(self, product: Register, row: Index, key: Dim, site: VectorSite) -> Register:
        """Lanes that `site` masks off get minus infinity."""
        code, attrs = self.frame.code, self.node.attrs
        score = product * attrs["scale"]
        for operand in self.bias:
            shift = self.element(operand, (*row, key), site)
            score += shift
            if "fill" in attrs:
                score = code.select(shift <= attrs["fill"], shift, score)
        return score if site.mask is None else code.select(site.mask, score, -inf)

    def reciprocal(self, total: Register) -> Register:
        """Of a row's sum of weights, which is zero if all its keys are masked."""
        code, attrs = self.frame.code, self.node.attrs
        if attrs["zero_masked_rows"]:
            return code.select(total.eq(0), 0, 1 / total)
        return code.select(total.eq(0), code.select(self.frame.sizes(self.keys).eq(0), 0, nan, FLOAT32), 1 / total)

    def finish(self, row: Index, column: Dim, site: VectorSite, result: Register) -> None:
        frame, code = self.frame, self.frame.code
        if self.node.attrs.get("zero_nan_weights"):
            # Where the result is NaN, either the row's weights were, or the values make it so for any weights.
            repaired, is_nan = code.variable(result), result.ne(result)
            with code.when(code.any(is_nan), likelihood=0):
                total = code.variable(0, FLOAT32, result.lanes)
                with frame.loop(self.keys) as key:
                    total.set(total.get() + self.element(self.value, (*row[:-1], key, column), site) * 0)
                repaired.set(code.select(is_nan, total.get(), result))
            result = repaired.get()
        epilogue.finish(frame, self.node, (*row, column), site, result)


def higher(score: Register, peak: Register) -> Register:
    """A NaN is passed over. It reaches the result through the sum of the weights."""
    return score.code.select(score > peak, score, peak)


def weight(score: Register, peak: Register) -> Register:
    """Before it is divided by its row's sum. While every score has been masked, `peak` is minus infinity."""
    return math.exp_of_negative(score - peak.code.select(peak.eq(-inf), 0, peak))
