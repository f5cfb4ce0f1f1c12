"""Running a source graph's operators under the current trace, which leaves their primitives in it.

An operator's `lower` gets its node's inputs by position and attributes by name, and gives one result or a tuple of
them. A list is one result. It also gets each of these that its signature names:

- `opset`: the node's version;
- `outputs`: how many results the node has, for an operator whose last ones are optional;
- `blocks`: a function for each of the node's blocks, from the block's inputs to a list of its results.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from fuseline import trace as t
from fuseline.errors import FuselineError, OperandError, UnsupportedError
from fuseline.ir import registry
from fuseline.ir.dims import Dim, Symbol
from fuseline.ir.graph import Block, Node, Origin, Value
from fuseline.ir.types import TensorType
from fuseline.lower.primitives import is_plain_primitive, lower_primitive, resolve_sizes

# What an operator's function raises when an operand or attribute is of a kind that no valid model gives it.
_MALFORMED = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError)


def lower(block: Block, inputs: Sequence[Any], keep_origin: bool = False) -> list[Any]:
    """The results of `block`. With `keep_origin`, it is the body of the operator being lowered, and stands for it."""
    return Lowering(keep_origin).run(block, *inputs)


def unsupported(graph: Block) -> list[str]:
    """Every operator in `graph` that has no definition, each named once."""
    missing = set()
    for node in graph.walk():
        operator = registry.operator_of(node)
        if operator is None and registry.find(node.kind) is not None:
            missing.add(f"{node.kind} (opset {node.attrs[registry.VERSION]})")
        elif (operator is None or operator.lower is None) and not is_plain_primitive(node):
            missing.add(node.kind)
    return sorted(missing)


@functools.cache
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


class Lowering:
    """`results` holds what each value of the source graph has become."""

    def __init__(self, keep_origin: bool) -> None:
        self.keep_origin = keep_origin
        self.results: dict[Value, Any] = {}
        self.sizes: dict[Symbol, Dim] = {}  # What the symbols in the inputs' stated types are in this call.
        self.located: FuselineError | None = None  # An error that already names its node, on its way out of a block.

    def run(self, block: Block, *inputs: Any) -> list[Any]:
        if len(inputs) != len(block.inputs):
            raise OperandError(f"a graph that takes {len(block.inputs)} inputs was given {len(inputs)}")
        self.results.update(zip(block.inputs, inputs, strict=True))
        for value, x in zip(block.inputs, inputs, strict=True):
            if isinstance(value.type, TensorType) and isinstance(x, t.Tensor):
                pairs = zip(value.type.shape or (), x.shape, strict=False)
                self.sizes.update((stated, size) for stated, size in pairs if isinstance(stated, Symbol))
        trace = t.current()
        for node in block.nodes:
            origin = node.origin if node.origin.operator else Origin(node.kind, node.origin.scope, node.origin.location)
            try:
                with trace.at(origin=None if self.keep_origin else origin):
                    self.results.update(zip(node.outputs, self.run_node(node), strict=False))
            except FuselineError as error:
                if error is not self.located:
                    error.args, self.located = (f"{origin}: {error}",), error
                raise
        return [self.results[value] for value in block.outputs]

    def run_node(self, node: Node) -> tuple[Any, ...]:
        operator = registry.operator_of(node)
        function: Callable[..., Any]
        if operator is not None and operator.lower is not None:
            function = operator.lower
        elif is_plain_primitive(node):
            function = functools.partial(lower_primitive, node.kind)
        else:
            raise UnsupportedError("the operator is not supported")
        keywords = resolve_sizes(node, self.sizes) if node.kind.startswith("fsl::") else dict(node.attrs)
        wanted = frozenset[str]() if is_plain_primitive(node) else _parameters(function)
        if registry.VERSION not in wanted:
            keywords.pop(registry.VERSION, None)
        if "outputs" in wanted:
            keywords["outputs"] = len(node.outputs)
        if "blocks" in wanted:
            keywords["blocks"] = [functools.partial(self.run, block) for block in node.blocks]
        inputs = [self.results[value] for value in node.inputs]
        try:
            result = function(*inputs, **keywords)
        except _MALFORMED as error:
            raise UnsupportedError(_explain(function, inputs, keywords, error)) from error
        results = result if type(result) is tuple else (result,)
        if len(results) < len(node.outputs):
            raise OperandError(f"the node has {len(node.outputs)} results, but the operator gives {len(results)}")
        return results


def _explain(function: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any], error: Exception) -> str:
    try:
        inspect.signature(function).bind(*inputs, **keywords)
    except TypeError as mismatch:
        return f"its inputs or attributes are not supported: {mismatch}"
    return f"cannot be compiled for operands {list(inputs)} ({type(error).__name__}: {error})"
