"""Choosing Winograd's method, by tiles of 2x2 or by pairs, for the convolutions that it speeds up."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fuseline import trace as t
from fuseline.cpu import cost
from fuseline.cpu.passes.convolution_forms import form_cycles
from fuseline.cpu.size_classes import SizeClasses, without_class
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node
from fuseline.ir.sealed import derive
from fuseline.ir.types import FLOAT32, TensorType
from fuseline.ops.composites.pairs import paired_conv
from fuseline.ops.composites.winograd import (
    tile_counts,
    winograd_conv,
    winograd_input,
    winograd_output,
    winograd_products,
)
from fuseline.parallel import map_in_shares
from fuseline.passes.backend import Backend
from fuseline.prims.sources import contents_of
from fuseline.target import Target
from fuseline.trace import Tensor
from fuseline.weights.pairs import PIECE
from fuseline.weights.winograd import POINTS, transform

_PAIRS = "pairs"


def use_winograd(graph: Graph, backend: Backend[Any]) -> None:
    classes = SizeClasses(graph)
    with t.Trace(graph) as trace:
        forms: dict[Node, str] = {}
        for node in graph.walk():
            if node.kind == "fsl::conv" and _is_eligible(node):
                with trace.at(node, node.origin):
                    if form := _choose(node, backend.target, classes):
                        forms[node] = form
        keys = {node: (node.inputs[1], form == _PAIRS) for node, form in forms.items()}  # Layers may share a weight.
        jobs = {key: (Tensor(key[0]).contents, key[1]) for key in keys.values()}
        sizes = [2 * weight.nbytes for weight, _ in jobs.values()]
        results = map_in_shares(lambda: lambda job: derive(transform, *job), [*jobs.values()], sizes, backend.threads)
        weights_of = dict(zip(jobs, results, strict=True))
        for node, form in forms.items():
            if weights := weights_of[keys[node]]:
                with trace.at(node, node.origin):
                    node.output.replace_uses(_convolve(node, form, *map(t.constant, weights)).value)
                node.erase()


def _is_eligible(node: Node) -> bool:
    weight, attrs = contents_of(node.inputs[1]), node.attrs
    if weight is None or weight.dtype != FLOAT32 or 0 in (*weight.shape, *node.inputs[0].shape, *node.output.shape):
        return False
    has_many_taps = weight.shape[-3] >= PIECE and math.prod(weight.shape[:-2]) > PIECE  # One piece gains too little.
    return has_many_taps and attrs["groups"] == attrs["strides"][-1] == 1


def _choose(node: Node, target: Target, classes: SizeClasses) -> str | None:
    is_plain = node.inputs[1].shape[:-2] == (3, 3) and node.attrs["strides"] + node.attrs["dilations"] == (1,) * 4
    if is_plain and (form := classes.choose(partial(_cycles, target, node))) != "no tiles":
        return form
    conv = cost.Convolution.of(node, without_class)
    return _PAIRS if cost.in_pairs(target, conv) < min(form_cycles(target, conv).values()) else None


def _cycles(target: Target, node: Node, measure: cost.Measure) -> dict[str, float]:
    conv = cost.Convolution.of(node, measure)
    return {
        "no tiles": min(cost.in_pairs(target, conv), *form_cycles(target, conv).values()),
        "one kernel": cost.winograd(target, conv, as_one_kernel=True),
        "three kernels": cost.winograd(target, conv, as_one_kernel=False),
    }


def _convolve(node: Node, form: str, *weights: Tensor) -> Tensor:
    x, shape = Tensor(node.inputs[0]), node.output.shape
    if form == _PAIRS:
        return _insert(paired_conv, [x, *weights], shape, **node.attrs, taps=node.inputs[1].shape[-3])
    transformed, weight = weights
    attrs = {"before": node.attrs["before"], "extent": shape[1:3]}
    if form == "one kernel":
        return _insert(winograd_conv, [x, transformed, weight], shape, **attrs)
    patches = _insert(winograd_input, [x], (POINTS, x.shape[0], *tile_counts(shape[1:3]), x.shape[3]), **attrs)
    return _insert(winograd_output, [winograd_products(patches, transformed), x, weight], shape, **attrs)


def _insert(step: Callable[..., Tensor], operands: list[Tensor], shape: dims.Shape, **attrs: object) -> Tensor:
    """The sizes are known to fit, and tracing the step's definition would guard them again."""
    values, types = [x.value for x in operands], [TensorType(FLOAT32, shape)]
    return Tensor(t.current().insert(f"fsl::{step.__name__}", values, types, attrs).output)
