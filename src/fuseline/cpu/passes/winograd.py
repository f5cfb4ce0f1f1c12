"""Choosing Winograd's method for the 3x3 convolutions that it speeds up."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from fuseline import trace as t
from fuseline.cpu import cost
from fuseline.cpu.passes.convolution_forms import form_cycles
from fuseline.cpu.size_classes import SizeClasses
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ir.types import FLOAT32, TensorType
from fuseline.ops.composites.winograd import (
    POINTS,
    can_be_transformed,
    tile_counts,
    winograd_conv,
    winograd_input,
    winograd_output,
    winograd_products,
    winograd_weights,
)
from fuseline.parallel import map_in_shares
from fuseline.passes.backend import Backend
from fuseline.prims.define import Array
from fuseline.target import Target
from fuseline.trace import Tensor


def use_winograd(graph: Graph, backend: Backend[Any]) -> None:
    classes = SizeClasses(graph)
    with t.Trace(graph) as trace:
        forms: dict[Node, str] = {}
        for node in graph.walk():
            if node.kind == "fsl::conv" and _is_eligible(node):
                with trace.at(node, node.origin):
                    if (form := classes.choose(partial(_cycles, backend.target, node))) != "direct":
                        forms[node] = form
        arrays = {node.inputs[1]: t.to_array(Tensor(node.inputs[1])) for node in forms}  # Layers may share one.
        sizes = [2 * array.nbytes for array in arrays.values()]
        results = map_in_shares(lambda: _both_forms, list(arrays.values()), sizes, backend.threads)
        weights_of = dict(zip(arrays, results, strict=True))
        for node, form in forms.items():
            if weights := weights_of[node.inputs[1]]:
                with trace.at(node, node.origin):
                    transformed, plain = map(t.constant, weights)
                    node.output.replace_uses(_convolve(node, transformed, plain, form == "one kernel").value)
                node.erase()


def _both_forms(weight: Array) -> tuple[Array, Array] | None:
    plain = weight.transpose(3, 2, 0, 1)
    return (winograd_weights(plain), plain) if can_be_transformed(weight) else None


def _is_eligible(node: Node) -> bool:
    weight, attrs = Tensor(node.inputs[1]).array, node.attrs
    if weight is None or weight.dtype != FLOAT32 or weight.shape[:-2] != (3, 3) or attrs["groups"] != 1:
        return False
    return attrs["strides"] + attrs["dilations"] == (1,) * 4 and 0 not in node.inputs[0].shape + node.output.shape


def _cycles(target: Target, node: Node, measure: cost.Measure) -> dict[str, float]:
    conv = cost.Convolution.of(node, measure)
    return {
        "direct": min(form_cycles(target, conv).values()),
        "one kernel": cost.winograd(target, conv, as_one_kernel=True),
        "three kernels": cost.winograd(target, conv, as_one_kernel=False),
    }


def _convolve(node: Node, transformed: Tensor, weight: Tensor, as_one_kernel: bool) -> Tensor:
    x, shape = Tensor(node.inputs[0]), node.output.shape
    attrs = {"before": node.attrs["before"], "extent": shape[1:3]}
    if as_one_kernel:
        return _insert(winograd_conv, [x, transformed, weight], shape, **attrs)
    patches = _insert(winograd_input, [x], (POINTS, x.shape[0], *tile_counts(shape[1:3]), x.shape[3]), **attrs)
    return _insert(winograd_output, [winograd_products(patches, transformed), x, weight], shape, **attrs)


def _insert(step: Callable[..., Tensor], operands: list[Tensor], shape: dims.Shape, **attrs: object) -> Tensor:
    """The sizes are known to fit, and tracing the step's definition would guard them again."""
    values, types = [x.value for x in operands], [TensorType(FLOAT32, shape)]
    return Tensor(t.current().insert(f"fsl::{step.__name__}", values, types, attrs).output)
