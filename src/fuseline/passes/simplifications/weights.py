"""Folding padding, scales and shifts into the convolution or matrix product beside them, as batch norm needs.

These round differently, as any reordered sum does, so they apply only to the results of contractions.
"""

from __future__ import annotations

from fuseline.ir.dims import Shape
from fuseline.ir.graph import Node
from fuseline.ir.sealed import ask
from fuseline.ir.types import FLOAT32, FLOAT64
from fuseline.passes.rules import fsl, is_private, operands, producer, rebuild, rule, uniform_value
from fuseline.passes.simplifications.views import reshaped
from fuseline.trace import Tensor
from fuseline.weights.questions import is_finite, is_within

_COPIED_ELEMENTS = 1 << 16  # A larger weight that others share is not worth a second copy.
_LARGEST_SHIFT = 2.0**12  # A larger one may be there to round, as in x + 2**23 - 2**23.


@rule(lambda x, fill, low, high, weight: fsl.conv(fsl.pad(x, fill, before=low, after=high), weight))
def pad_inside_conv(x: Tensor, fill: Tensor, low: Shape, high: Shape, weight: Tensor, node: Node) -> Tensor | None:
    if uniform_value(fill) != 0 or any(amount != 0 for amount in (low[0], low[-1], high[0], high[-1])):
        return None
    before = tuple(own + added for own, added in zip(node.attrs["before"], low[1:-1], strict=True))
    after = tuple(own + added for own, added in zip(node.attrs["after"], high[1:-1], strict=True))
    return rebuild(node, x, weight, before=before, after=after)


@rule(lambda y, scale: fsl.mul(y, scale), lambda y, scale: fsl.div(y, scale), after=["conv", "matmul", "add"])
def scale_inside_weights(y: Tensor, scale: Tensor, node: Node) -> Tensor | None:
    """`(x @ w + b) * s` becomes `x @ (w * s) + b * s`. The bias `b` may be absent."""
    if not _is_per_channel(scale, y):
        return None
    product, shift = _split_shift(y)
    contraction = _private_contraction(product)
    if contraction is None or contraction.block is not node.block:  # In a loop, it would run every time.
        return None
    x, weight = operands(contraction)
    if not weight.is_constant or not (is_private(weight) or weight.contents.size <= _COPIED_ELEMENTS):
        return None
    scale = reshaped(scale, scale.shape[-1:])
    scaled = [rebuild(node, constant, scale) for constant in (weight, shift) if constant is not None]
    if not all(constant.is_constant and ask(is_finite, constant.contents) for constant in scaled):
        return None
    product = rebuild(contraction, x, scaled[0])
    if product.value.node is not None:
        product.value.node.origin = contraction.origin
    return product if shift is None else product + scaled[1]


@rule(lambda y, second: fsl.add(y, second), after=["add"])
def merge_biases(y: Tensor, second: Tensor) -> Tensor | None:
    if not _is_per_channel(second, y):
        return None
    product, first = _split_shift(y)
    if first is None or _private_contraction(product) is None:
        return None
    modest = all(ask(is_within, x.contents, _LARGEST_SHIFT) for x in (first, second))
    return product + (first + second) if modest else None


def _is_per_channel(constant: Tensor, y: Tensor) -> bool:
    if not constant.is_constant or y.dtype not in (FLOAT32, FLOAT64) or constant.rank > y.rank:
        return False
    return constant.size == 1 or constant.size == constant.shape[-1] == y.shape[-1]


def _split_shift(y: Tensor) -> tuple[Tensor, Tensor | None]:
    """`y` without the constant that was added to each of its channels, and that constant."""
    if (node := producer(y, "add")) and is_private(y):
        for x, shift in operands(node), operands(node)[::-1]:
            if _is_per_channel(shift, x):
                return x, shift
    return y, None


def _private_contraction(y: Tensor) -> Node | None:
    return producer(y, "conv", "matmul") if is_private(y) else None


RULES = (pad_inside_conv, scale_inside_weights, merge_biases)
