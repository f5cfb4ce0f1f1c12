"""Composites: named functions over primitives, which stay whole until a pass expands them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from fuseline.ir import dims, registry
from fuseline.ir.graph import Block, Graph, Node
from fuseline.ir.types import FLOATS, TensorType, Type
from fuseline.prims.define import Array
from fuseline.prims.interpreter import interpret
from fuseline.trace.context import Trace, current
from fuseline.trace.tensor import Tensor

Definition = TypeVar("Definition", bound=Callable[..., Any])


def as_list(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def register(
    definition: Callable[..., Any], name: str = "", infer: Callable[[Node], Sequence[Type]] | None = None
) -> str:
    """Make `definition` the meaning of a kind of node, and give that kind. With `infer`, `emit` can make one."""

    def reference(*arrays: Array, **attrs: Any) -> list[Array]:
        graph = Graph()
        inputs = [Tensor(graph.add_input(TensorType(array.dtype, array.shape))) for array in arrays]
        with Trace(graph):
            graph.outputs = [x.value for x in as_list(definition(*inputs, **attrs))]
        return interpret(graph, arrays)

    kind = f"fsl::{name or definition.__name__}"
    return registry.register(registry.Operator(kind, infer=infer, evaluate=reference, lower=definition)).kind


def composite(definition: Definition) -> Definition:
    """Make calls to `definition` give one `fsl::` node of its name.

    Tensors go by position, and only trailing ones may be None. Attributes go by keyword and have no default but
    None, so that a node states all that it has. Where a result's shape uses a symbol that the definition binds, it is
    inlined instead.
    """
    kind = register(definition)

    @functools.wraps(definition)
    def call(*operands: Tensor | None, **attrs: Any) -> Any:
        trace, tensors = current(), [Tensor(x.value) for x in operands if x is not None]
        assert all(x is not None for x in operands[: len(tensors)]), f"{kind} may leave out only its last operands"
        if all(x.is_constant for x in tensors):
            return definition(*tensors, **attrs)
        results = _result_types(definition, tensors, attrs)
        if results is None:
            return definition(*tensors, **attrs)
        types = results if isinstance(results, list) else [results]
        node = trace.insert(kind, [x.value for x in tensors], types, attrs)
        return tuple(map(Tensor, node.outputs)) if isinstance(results, list) else Tensor(node.output)

    return cast(Definition, call)


def _result_types(
    definition: Callable[..., Any], tensors: list[Tensor], attrs: dict[str, Any]
) -> Type | list[Type] | None:
    """None where one uses a symbol that the definition binds. Layers repeat, so a trace remembers these."""
    trace = current()
    key = definition, repr(attrs), *(x.value.type for x in tensors)
    is_by_types = all(x.dtype in FLOATS for x in tensors)  # Other operands may hold sizes.
    if is_by_types and key in trace.composite_results:
        return trace.composite_results[key]
    scratch = Block()
    try:
        with trace.at(scratch.end):
            sample = definition(*tensors, **attrs)
        private = {symbol for node in scratch.walk() for symbol in node.attrs.get("symbols", ())}
    finally:
        scratch.clear()
    is_private = any(dims.symbols_of(size) & private for x in as_list(sample) for size in x.shape)
    types = sample.value.type if isinstance(sample, Tensor) else [x.value.type for x in sample]
    trace.composite_results[key] = None if is_private else types
    return trace.composite_results[key]
