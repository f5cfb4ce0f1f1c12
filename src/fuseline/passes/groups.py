"""Fused groups, as fusion makes them and as memory planning and code generation read them."""

from __future__ import annotations

from fuseline.ir.dims import Shape
from fuseline.ir.graph import Graph, Node, Value
from fuseline.passes.backend import Absorbs, KernelSet
from fuseline.prims.elementwise import ELEMENTWISE

FUSED = "fsl::fused"
BESIDE = "beside"  # The attribute of a loop that may run at the same time as the loop just before it.
POINTWISE = frozenset(ELEMENTWISE | {"fsl::gelu", "fsl::special", "fsl::quantize"})
CONVOLUTIONS: tuple[str, ...] = ("fsl::conv", "fsl::byte_conv")


def anchor_of(body: Graph, kernels: KernelSet) -> Node:
    """The node whose kernel runs a group: the one that has an epilogue, or else the last."""
    root = body.outputs[0].node
    assert root is not None
    return next((node for node in body.nodes if kernels.absorbs(node, Absorbs.EPILOGUE)), root)


def overwritten_input(group: Node) -> Value | None:
    """The input that a group's output must hold before its kernel runs, if that changes only some elements."""
    return group.inputs[group.attrs["overwrites"]] if group.kind == FUSED and "overwrites" in group.attrs else None


def row_reduction_start(node: Node, shape: Shape) -> int | None:
    """Where `node` reduces a tensor of `shape` over all of its last axes, the first of those."""
    if node.kind != "fsl::reduce" or node.inputs[0].shape != shape:
        return None
    start = min(node.attrs["axes"])
    return start if all(size == 1 for size in node.output.shape[start:]) else None
