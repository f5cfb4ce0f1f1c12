"""PyTorch's CPU autocast, as casts in a source graph.

An exported operator follows the dispatcher's rules, in its innermost region or else in the autocast around the call.
A scripted one follows TorchScript's in the same way. An autocast around the call then applies the dispatcher's to it
as well, whatever regions the script has, as it does under torch.jit.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fuseline.errors import UnsupportedError
from fuseline.ir.constants import is_constant
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.objects import Item, ScriptFunction
from fuseline.ir.registry import KEYWORDS
from fuseline.ir.types import BFLOAT16, BOOLEAN, FLOAT, FLOAT16, FLOAT32, INT, TENSOR, DType, NamedType, TensorType
from fuseline.ops.aten import dtypes
from fuseline.ops.script.autocast_policies import DISPATCHER_RULES, ELIGIBLE, HALVES, SCRIPT_FLOAT32, SCRIPT_LOWER
from fuseline.ops.script.define import TENSORS, aten, script
from fuseline.trace.views import map_tensors

REGION = "autocast"  # The attribute that has the dtype's name, or OFF, of the innermost region around a node.
OFF = "off"

_SURROUNDING = "surrounding"
_CAST, _SCRIPT_CAST = "prim::Autocast", "prim::ScriptAutocast"
_CALLEE, _QUERY = "prim::AutocastCallee", "aten::is_autocast_cpu_enabled"


def apply_region(nodes: Iterable[Node], dtype: str) -> None:
    """Put nodes in a region of the dtype with this name, but for those that an inner region has claimed."""
    for node in list(nodes):
        for block in node.blocks:
            apply_region(block.nodes, dtype)
        if REGION in node.attrs:
            continue
        if node.kind in ("prim::CallMethod", "prim::CallFunction"):
            _redirect(node, dtype)
        elif is_exported(node):
            node.attrs[REGION] = dtype
            _dispatch(node, dtype)
        elif node.kind in SCRIPT_LOWER or node.kind in SCRIPT_FLOAT32 or node.kind == _QUERY:
            node.attrs[REGION] = dtype
            _insert_cast(node, _SCRIPT_CAST, dtype)


def under_autocast(function: ScriptFunction, region: str, surrounding: str) -> ScriptFunction:
    """`function` as it runs when called from a region, with an autocast around the whole model's call."""
    if region == surrounding == OFF:
        return function

    def build() -> Graph:
        graph = function.graph.copy()
        apply_region(graph.nodes, region)
        for node in list(graph.walk()) if surrounding != OFF else ():
            if node.kind in (_CALLEE, _QUERY):
                node.attrs[_SURROUNDING] = surrounding
            elif not is_exported(node):
                _dispatch(node, surrounding)
        return graph

    return function.variants.setdefault((region, surrounding), replace(function, build=build))


def is_exported(node: Node) -> bool:
    """Whether it is an operator from an fx graph, where each names its overload."""
    return "overload" in node.attrs


def _redirect(call: Node, dtype: str) -> None:
    """A method is not known until its object is, so the callee is swapped as the graph runs."""
    target, *arguments = call.inputs
    callee = Node(_CALLEE, [target], [NamedType("Function")], {**call.attrs, REGION: dtype}, call.origin)
    call.set_inputs([callee.insert_before(call).output, *(call.inputs if "name" in call.attrs else arguments)])
    call.kind, call.attrs = "prim::CallFunction", {REGION: dtype}


def _dispatch(node: Node, dtype: str) -> None:
    if node.kind in DISPATCHER_RULES:
        _insert_cast(node, _CAST, dtype)


def _insert_cast(node: Node, kind: str, dtype: str) -> None:
    """The cast takes all of the operator's arguments and gives them back, since its rule may depend on any."""
    keywords = node.attrs.get(KEYWORDS, [])
    if dtype == OFF or "out" in keywords or not any(map(_may_hold_tensors, node.inputs)):
        return
    types = [TENSOR if isinstance(value.type, TensorType) else value.type for value in node.inputs]
    attrs = {"operator": node.kind, "dtype": dtype, **({KEYWORDS: keywords} if keywords else {})}
    results = Node(kind, node.inputs, types, attrs, node.origin).insert_before(node).outputs
    node.set_inputs(new if _may_hold_tensors(old) else old for old, new in zip(node.inputs, results, strict=True))


def _may_hold_tensors(value: Value) -> bool:
    if value.node is not None and is_constant(value.node):
        return _holds_tensors(value.node.attrs.get("value"))
    return value.type not in (INT, FLOAT, BOOLEAN)


def _holds_tensors(x: Item) -> bool:
    return any(map(_holds_tensors, x)) if isinstance(x, (list, tuple)) else isinstance(x, TENSORS)


def _convert(x: Item, sources: Iterable[DType], dtype: DType) -> Item:
    return aten("to", x, dtype) if isinstance(x, TENSORS) and x.dtype in sources and x.dtype != dtype else x


def _results(operands: list[Item]) -> Item:
    return operands if len(operands) > 1 else operands[0]


@script(_CAST, _holds_tensors, takes_node=True, computes=True)
def dispatcher_cast(node: Node, /, *args: Item, **kwargs: Item) -> Item:
    dtype = DISPATCHER_RULES[node.attrs["operator"]](np.dtype(node.attrs["dtype"]), *args, **kwargs)
    operands = [*args, *kwargs.values()]
    return _results(operands if dtype is None else map_tensors(operands, lambda x: _convert(x, ELIGIBLE, dtype)))


@script(_SCRIPT_CAST, _holds_tensors, takes_node=True, computes=True)
def script_cast(node: Node, /, *args: Item, **kwargs: Item) -> Item:
    """TorchScript leaves the members of a list alone, and never turns one half precision into the other."""
    lowers = node.attrs["operator"] in SCRIPT_LOWER
    sources, dtype = ((FLOAT32,), np.dtype(node.attrs["dtype"])) if lowers else (HALVES, FLOAT32)
    return _results([_convert(x, sources, dtype) for x in (*args, *kwargs.values())])


script(f"{_CAST} {_SCRIPT_CAST}")(lambda *args, **kwargs: _results([*args, *kwargs.values()]))


@script(_CALLEE, takes_node=True)
def callee(node: Node, target: Item) -> ScriptFunction:
    function = target.script_class.methods[node.attrs["name"]] if "name" in node.attrs else target
    return under_autocast(function, node.attrs[REGION], node.attrs.get(_SURROUNDING, OFF))


@script(_QUERY, takes_node=True)
def is_enabled(node: Node) -> bool:
    return node.attrs.get(REGION, OFF) != OFF or _SURROUNDING in node.attrs


# A frozen module has TorchScript's casts written out.
@script("_autocast_to_reduced_precision", computes=True)
def to_reduced_precision(x: Item, cuda_enabled: bool, cpu_enabled: bool, cuda_dtype: int, cpu_dtype: int) -> Item:
    return _convert(x, [FLOAT32], dtypes.from_scalar_type(cpu_dtype)) if cpu_enabled else x


@script("_autocast_to_full_precision", computes=True)
def to_full_precision(x: Item, cuda_enabled: bool, cpu_enabled: bool) -> Item:
    return _convert(x, HALVES, FLOAT32) if cpu_enabled else x


script("get_autocast_dtype")(lambda device: dtypes.to_scalar_type(BFLOAT16 if device == "cpu" else FLOAT16))


def region_of(device: Item, dtype: Item, enabled: Item) -> str | None:
    """What `torch.autocast` with these arguments makes of its body, or None if it is for another device."""
    if isinstance(device, str) and device != "cpu":
        return None
    if any(isinstance(argument, Value) for argument in (device, dtype, enabled)):
        raise UnsupportedError("the arguments of torch.autocast must be constants")
    return OFF if not enabled else BFLOAT16.name if dtype is None else dtypes.from_scalar_type(dtype).name
