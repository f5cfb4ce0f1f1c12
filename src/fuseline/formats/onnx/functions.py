"""Standard operators that have no definition in `ops.onnx`, but a function body in ONNX's own schema."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import registry
from fuseline.ir.effects import all_within
from fuseline.ir.graph import Graph
from fuseline.ir.registry import NEWEST_OPSET
from fuseline.lower.lowering import lower

_FIXED_OPERANDS = {("CausalConvWithState", 1)}  # The operands whose sizes ONNX needs to build the body.


def define_operators(graph: Graph) -> None:
    """Register each such operator that `graph` uses."""
    nodes = all_within(graph.nodes)
    for kind, version in {(node.kind, node.attrs.get(registry.VERSION)) for node in nodes}:
        if kind.startswith(("onnx::", "ai.onnx.")) and registry.find(kind, version) is None:
            define_from_body(kind)


def define_from_body(kind: str) -> None:
    """Register `kind`, if it is a standard operator with a function body."""
    from onnx import defs

    domain, name = kind.split("::", 1)
    domain = "" if domain == "onnx" else domain
    if not defs.has(name, domain) or registry.find(kind) is not None:
        return
    versions = [s for s in defs.get_all_schemas_with_history() if (s.domain, s.name) == (domain, name) and _has_body(s)]
    if versions:
        expand = functools.partial(_expand, domain, name)
        with contextlib.suppress(ValueError):  # Another thread was first.
            registry.register(registry.Operator(kind, min(schema.since_version for schema in versions), lower=expand))


def _has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _sizes(x: t.Tensor, fixed: bool) -> list[int | None]:
    return [t.specialize(size) if fixed or isinstance(size, int) else None for size in x.shape]


def _expand(domain: str, name: str, /, *inputs: Any, outputs: int, opset: int | None = None, **attrs: Any) -> Any:
    from onnx import FunctionProto, TypeProto, defs, helper, numpy_helper

    from fuseline.formats.onnx.reader import read_function
    from fuseline.ir.onnx_dtypes import code_of
    from fuseline.ops.onnx.define import BLOCK_NAMES

    schema: Any = defs.get_schema(name, opset or NEWEST_OPSET, domain)
    if BLOCK_NAMES in attrs:
        raise UnsupportedError(f"its graph attributes are not supported: {', '.join(attrs[BLOCK_NAMES])}")
    for key in attrs.keys() - schema.attributes.keys():
        raise OperandError(f"the operator has no attribute '{key}'")
    for key, attribute in schema.attributes.items():
        if key not in attrs and attribute.default_value.type:
            default = helper.get_attribute_value(attribute.default_value)
            attrs[key] = default.decode() if isinstance(default, bytes) else default
    if schema.has_function:
        body = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    else:
        names = ["" if x is None else f"input{place}" for place, x in enumerate(inputs)]
        protos = {key: numpy_helper.from_array(v) if hasattr(v, "ndim") else v for key, v in attrs.items()}
        node = helper.make_node(name, names, [f"output{place}" for place in range(outputs)], domain=domain, **protos)
        types = [
            TypeProto()
            if x is None
            else helper.make_tensor_type_proto(code_of(x.dtype), _sizes(x, fixed=(name, place) in _FIXED_OPERANDS))
            for place, x in enumerate(inputs)
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            min(schema.context_dependent_function_opset_versions),
            node.SerializeToString(),
            [proto.SerializeToString() for proto in types],
        )
    if not body:
        raise OperandError("ONNX defines no result for these operands and attributes")
    function = FunctionProto.FromString(body)
    del function.output[outputs:]
    graph = read_function(function, [x is not None for x in inputs], attrs, NEWEST_OPSET)
    define_operators(graph)
    return tuple(lower(graph, [x for x in inputs if x is not None], keep_origin=True))
