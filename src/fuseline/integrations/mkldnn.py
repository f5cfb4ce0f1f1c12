"""Undoes the conversion to MKLDNN tensors of `torch.jit.optimize_for_inference`, since those cannot be saved."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

# A plain function for each node, by its kind. It takes the node's inputs, and then its attributes in sorted order.
_PLAIN = """
def to_mkldnn(x: Tensor, dtype: Optional[int]):
    return x.clone(memory_format=0)
def to_dense(x: Tensor, dtype: Optional[int], masked_grad: Optional[bool]):
    return x.clone()
def mkldnn_convolution(x: Tensor, weight: Tensor, bias: Optional[Tensor], stride: List[int], padding: List[int],
                       dilation: List[int], groups: int):
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)
def BroadcastMKLDNNTensors(a: Tensor, b: Tensor):
    shape = torch.broadcast_shapes(a.size(), b.size())
    return a if a.size() == shape else a.expand(shape).clone(), b if b.size() == shape else b.expand(shape).clone()
def MKLDNNHardSwish(x: Tensor):
    return torch.ops.aten.hardswish(x)
def MKLDNNHardSigmoid(x: Tensor):
    return torch.ops.aten.hardsigmoid(x)
def MKLDNNHardTanh(x: Tensor, max_val: float, min_val: float):
    return torch.clamp(x, min_val, max_val)
def MKLDNNClamp(x: Tensor, max_val: float, min_val: float):
    return torch.clamp(x, min_val, max_val)
def MKLDNNScalarMul(x: Tensor, factor: number):
    return x * factor
def MKLDNNLayerNorm(x: Tensor, shape: List[int], weight: Optional[Tensor], bias: Optional[Tensor], eps: float,
                    cudnn_enable: bool):
    return torch.layer_norm(x, shape, weight, bias, eps)
"""


def without_mkldnn(module: Any) -> Any:
    """A script module that gives the same results with dense tensors. The given one is not changed."""
    names = module._c._method_names()
    if not any(_uses_mkldnn(module._c._get_method(name).graph) for name in names):
        return module
    clone = torch._C._freeze_module(module._c, names)  # Unlike a deep copy, it has graphs of its own.
    plain = torch.jit.CompilationUnit(_PLAIN)
    for name in names:
        graph = clone._get_method(name).graph
        for node in list(_nodes(graph)):
            _replace(graph, node, plain)
    return torch.jit._recursive.wrap_cpp_module(clone)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _uses_mkldnn(graph: Any) -> bool:
    return any(node.kind() == "prim::ConstantMKLDNNTensor" for node in _nodes(graph))


def _replace(graph: Any, node: Any, plain: Any) -> None:
    name, inputs = node.kind().partition("::")[2], list(node.inputs())
    function = plain.find_function(name.removesuffix("_"))
    if function is None and name != "ConstantMKLDNNTensor":
        return
    with graph.insert_point_guard(node):
        if function is None:
            results = [graph.insertConstant(node.t("value").to_dense())]
        else:
            attributes = [graph.insertConstant(node.f(attribute)) for attribute in sorted(node.attributeNames())]
            results = graph.insertGraph(function.graph, inputs + attributes)
        if name.endswith("_"):
            results = [graph.insert("aten::copy_", [inputs[0], *results])]
        if node.outputsSize() > 1:
            results = list(graph.insertNode(graph.create("prim::TupleUnpack", results, node.outputsSize())).outputs())
    for old, new in zip(node.outputs(), results, strict=True):
        old.replaceAllUsesWith(new.setType(old.type()))
    node.destroy()
