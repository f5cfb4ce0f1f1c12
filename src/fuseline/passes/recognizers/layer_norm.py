"""Layer norm: the normalisation first, and then the scale and the bias that follow it."""

from __future__ import annotations

import math

from fuseline.ir import dims
from fuseline.ir.graph import Node
from fuseline.ops.composites.normalization import layer_norm
from fuseline.passes.rules import fsl, is_private, operands, producer, rule, uniform_value
from fuseline.trace import Tensor


@rule(
    lambda x, mean, spread: fsl.div(fsl.sub(x, mean), fsl.sqrt(spread)),
    lambda x, mean, spread: fsl.mul(fsl.sub(x, mean), fsl.div(1, fsl.sqrt(spread))),
)
def spelled_out_layer_norm(x: Tensor, mean: Tensor, spread: Tensor) -> Tensor | None:
    total, axis = producer(spread, "add"), _first_reduced_axis(x, mean)
    averaged = _averaged(mean)
    if total is None or axis is None or averaged is None or averaged.value is not x.value:
        return None
    for variance, small in operands(total), operands(total)[::-1]:
        epsilon, squares = uniform_value(small), _averaged(variance)
        if epsilon is not None and squares is not None and variance.shape == mean.shape:
            square = producer(squares, "mul")
            if square and all(_is_difference(factor, x, mean) for factor in operands(square)):
                return layer_norm(x, axis=axis, epsilon=float(epsilon))
    return None


def _is_difference(y: Tensor, x: Tensor, mean: Tensor) -> bool:
    node = producer(y, "sub")
    return node is not None and node.inputs == (x.value, mean.value)


def _first_reduced_axis(x: Tensor, mean: Tensor) -> int | None:
    """Where the axes that `mean` has lost begin, if they are the last ones."""
    if mean.rank != x.rank:
        return None
    axis = next((axis for axis in range(x.rank) if x.shape[axis] != mean.shape[axis]), None)
    return axis if axis is not None and all(size == 1 for size in mean.shape[axis:]) else None


def _averaged(mean: Tensor) -> Tensor | None:
    """The tensor whose mean this is, with the reduced axes kept."""
    node = producer(_before_reshape(mean), "div", "mul")
    if node is None:
        return None
    total, factor = operands(node)
    reduction, number = producer(_before_reshape(total), "reduce"), uniform_value(factor)
    if reduction is None or number is None or reduction.attrs["combine"] != "add":
        return None
    (x,) = operands(reduction)
    count = dims.product(x.shape[axis] for axis in reduction.attrs["axes"])
    if not isinstance(count, int) or reduction.output.shape != mean.shape:
        return None
    return (
        x if (number == count if node.kind == "fsl::div" else math.isclose(number * count, 1, rel_tol=1e-7)) else None
    )


def _before_reshape(x: Tensor) -> Tensor:
    node = producer(x, "reshape")
    return x if node is None else operands(node)[0]


@rule(lambda y, parameter: fsl.mul(y, parameter), lambda y, parameter: fsl.add(y, parameter), after=["layer_norm"])
def absorb_scale_or_bias(y: Tensor, parameter: Tensor, node: Node) -> Tensor | None:
    norm = producer(y, "layer_norm")
    if norm is None or norm.block is not node.block or len(norm.inputs) != (1 if node.kind == "fsl::mul" else 2):
        return None
    if not is_private(y) or parameter.shape != y.shape[norm.attrs["axis"] :]:
        return None
    inputs = [*operands(norm), parameter]
    return layer_norm(*inputs, **norm.attrs)


RULES = (spelled_out_layer_norm, absorb_scale_or_bias)
