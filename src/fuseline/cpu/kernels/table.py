"""Which generator takes a fused group, and what each can absorb. Groups of one structure share a kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable

import numpy as np

from fuseline.codegen import indices
from fuseline.codegen.builder import Module
from fuseline.codegen.frame import Kernel
from fuseline.cpu.kernels import winograd
from fuseline.cpu.kernels.attention import attention_kernel
from fuseline.cpu.kernels.chain import chain_kernel, convolutions
from fuseline.cpu.kernels.contraction import contraction_kernel
from fuseline.cpu.kernels.depthwise import depthwise_kernel, has_narrow_groups
from fuseline.cpu.kernels.loops import loop_kernel
from fuseline.cpu.kernels.sort import sort_kernel
from fuseline.ir import dims
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, DType
from fuseline.prims.define import Array
from fuseline.prims.elementwise import ELEMENTWISE
from fuseline.prims.sources import constant_of

FUSED = "fsl::fused"
POINTWISE = frozenset(ELEMENTWISE | {"fsl::gelu"})
# These have epilogues.
CONTRACTIONS = frozenset(("fsl::matmul", "fsl::conv", "fsl::attention", "fsl::winograd_conv", "fsl::winograd_output"))
ALONE = frozenset(("fsl::argsort", "fsl::winograd_input"))  # These absorb nothing.
IN_PLACE = frozenset(("fsl::update", "fsl::scatter"))  # The output starts as the first operand.

_NARROW_UP_TO_ROWS = 24  # With more rows a product is bound by arithmetic, and widening weights only adds to that.
_GENERATORS = {
    "fsl::attention": attention_kernel,
    "fsl::argsort": sort_kernel,
    "fsl::winograd_conv": winograd.convolution_kernel,
    "fsl::winograd_input": winograd.input_kernel,
    "fsl::winograd_output": winograd.output_kernel,
}


def needs_memory(node: Node, position: int) -> bool:
    """Whether a kernel reads this operand through pointers, so that it cannot compute it on the way."""
    return node.kind in ALONE or (position == 0 and node.kind in CONTRACTIONS | IN_PLACE)


def readable_views(node: Node, position: int, is_available: Callable[[Node], bool]) -> list[Node]:
    """The available views above an operand that `needs_memory` through which the kernel can still read it."""
    if node.kind not in CONTRACTIONS:
        return []
    value = node.inputs[position]
    views = list(itertools.takewhile(is_available, indices.views_above(value)))
    while views and value.shape[-1] != 1 and indices.stride_of(value, -1, views) != 1:
        views.pop()
    return views


def anchor_of(graph: Graph) -> Node:
    """The node that decides what kind of kernel a group is."""
    root = graph.outputs[0].node
    assert root is not None
    return next((node for node in graph.nodes if node.kind in CONTRACTIONS), root)


class Kernels:
    def __init__(self, module: Module, threads: int) -> None:
        self._module, self._threads = module, threads
        self._known: dict[Hashable, Kernel] = {}
        self._names = (f"kernel{number}" for number in itertools.count())

    def __len__(self) -> int:
        return len(self._known)

    def of(self, group: Node) -> Kernel:
        graph = group.subgraph
        assert graph is not None
        outside = dict(zip(graph.inputs, group.inputs, strict=True))

        def stage_kernel(stage: Graph, weight: Value) -> Kernel:
            return self._single(stage, None if constant_of(outside[weight]) is None else weight.dtype, threads=1)

        if len(convs := convolutions(graph)) < 2:
            return self._single(graph, _weight_storage(group, graph, anchor_of(graph)), self._threads)
        key = tuple(constant_of(outside[conv.inputs[1]]) is None for conv in convs), _structure(graph)
        if key not in self._known:
            self._known[key] = chain_kernel(self._module, next(self._names), graph, stage_kernel)
        return self._known[key]

    def _single(self, graph: Graph, stored: DType | None, threads: int) -> Kernel:
        key = stored, threads, _structure(graph)
        if key not in self._known:
            self._known[key] = self._generate(next(self._names), graph, stored, threads)
        return self._known[key]

    def _generate(self, name: str, graph: Graph, stored: DType | None, threads: int) -> Kernel:
        module, anchor = self._module, anchor_of(graph)
        if anchor.kind in _GENERATORS:
            return _GENERATORS[anchor.kind](module, name, graph, anchor)
        if has_narrow_groups(anchor, module.target):
            return depthwise_kernel(module, name, graph, anchor)
        if anchor.kind in CONTRACTIONS:
            return contraction_kernel(module, name, graph, anchor, stored, threads)
        return loop_kernel(module, name, graph)


def _structure(graph: Graph) -> Hashable:
    numbers = {value: number for number, value in enumerate(graph.inputs)}
    parts: list[Hashable] = [value.type for value in graph.inputs]
    for node in graph.nodes:
        attrs = tuple(v.tobytes() if isinstance(v, np.ndarray) else repr(v) for v in node.attrs.values())
        parts.append((node.kind, attrs, tuple(numbers[value] for value in node.inputs), node.output.type))
        numbers[node.output] = len(numbers)
    return tuple(parts)


def _weight_storage(group: Node, graph: Graph, anchor: Node) -> DType | None:
    """The type to pack a contraction's constant right operand in: a narrow one if that loses nothing and pays."""
    if anchor.kind not in ("fsl::matmul", "fsl::conv") or anchor.inputs[1].node is not None:
        return None
    weight = constant_of(group.inputs[graph.inputs.index(anchor.inputs[1])])
    if weight is None:
        return None
    if weight.dtype == FLOAT32 and dims.estimate(dims.product(anchor.output.shape[:-1])) <= _NARROW_UP_TO_ROWS:
        return next((dtype for dtype in (BFLOAT16, FLOAT16) if _is_exact(weight, dtype)), FLOAT32)
    return weight.dtype


def _is_exact(weight: Array, dtype: DType) -> bool:
    # In pieces, so that an ordinary weight is turned down at once and a large one is never copied whole.
    with np.errstate(all="ignore"):
        pieces = np.nditer(weight, ["external_loop", "buffered"], buffersize=1 << 16)
        return all(np.array_equal(np.asarray(piece).astype(dtype).astype(FLOAT32), piece) for piece in pieces)


def overwritten_input(group: Node) -> Value | None:
    """The input that a group's output must hold before its kernel runs, if it only changes some elements."""
    if group.subgraph is None or (root := group.subgraph.outputs[0].node) is None or root.kind not in IN_PLACE:
        return None
    return group.inputs[group.subgraph.inputs.index(root.inputs[0])]
