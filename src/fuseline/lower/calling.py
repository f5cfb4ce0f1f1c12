"""How a node's operands reach its operator's function, and how an error comes to name the node.

A PyTorch operator gets arguments by position and keyword, as in its schema. Any other gets its inputs by position and
its attributes by name, and gives one result or a tuple of them. It also gets each of these that its signature names:

- `opset`: the node's version;
- `node`, and `outputs`: how many results the node has, for an operator whose last ones are optional;
- `blocks`: a function for each of the node's blocks, from the block's inputs to a list of its results;
- `branch` and `loop`: those of the `Evaluator` that runs the node.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence

from fuseline import trace as t
from fuseline.errors import FuselineError, GraphError, OperandError, RunError, UnsupportedError
from fuseline.ir import registry
from fuseline.ir.graph import Node, Origin
from fuseline.ir.objects import Item
from fuseline.ir.quantized import any_quantized
from fuseline.ir.registry import TORCH_DOMAINS, VERSION
from fuseline.lower.upgrades import is_outdated, upgrade

# What an operator's function raises when an operand or attribute is of a kind that no valid model gives it.
MALFORMED = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError)
# These take a quantised tensor as they would any value, without looking inside it.
_HOLDERS = frozenset(
    [
        "prim::ListConstruct",
        "prim::TupleConstruct",
        "prim::DictConstruct",
        "prim::unchecked_cast",
        "prim::unchecked_unwrap_optional",
        "prim::isinstance",
        "aten::_unwrap_optional",
        "aten::__is__",
        "aten::__isnot__",
        "aten::wait",
    ]
)


def is_torch(node: Node) -> bool:
    return node.kind.startswith(TORCH_DOMAINS)


def operator_for(node: Node, args: Sequence[Item]) -> registry.Operator | None:
    """The operator that runs `node` on these operands. As in PyTorch, quantised ones have operators of their own."""
    operator = registry.operator_of(node)
    if not any_quantized(args) or node.kind in _HOLDERS or node.kind.startswith("quantized::"):
        return operator
    is_on_container = type(args[0]) in (list, dict) and operator and operator.host_overload(args)
    return registry.find(f"quantized::{node.kind}") or (operator if is_on_container else None)


def origin_of(node: Node) -> Origin:
    return node.origin if node.origin.operator else Origin(node.kind, node.origin.scope, node.origin.location)


def locate(error: FuselineError, node: Node) -> None:
    """Make an operator's error say, once, which node it came from."""
    if vars(error).get("located") or (is_torch(node) and not isinstance(error, (OperandError, UnsupportedError))):
        return
    place = f" at {node.origin.location.removesuffix(':0')}" if node.origin.location else ""
    error.args = (f"{error} (in {node.kind}{place})" if is_torch(node) else f"{origin_of(node)}: {error}",)
    vars(error)["located"] = True


def as_results(node: Node, result: Item) -> Sequence[Item]:
    """What a PyTorch operator returned, as one item for each of the node's outputs."""
    if len(node.outputs) < 2:
        return (result,) * len(node.outputs)
    if not isinstance(result, (list, tuple)) or len(result) != len(node.outputs):
        raise GraphError(f"{node.kind} does not have {len(node.outputs)} results")
    return result


def script_overload(
    overload: registry.HostOverload, node: Node, args: list[Item], method: Callable[..., Item] | None = None
) -> Sequence[Item]:
    """`method` is `Host.method`, for an overload that `takes_methods`."""
    args, kwargs = registry.split_keywords(node, args)
    first = [node] * overload.takes_node + [method] * overload.takes_methods
    try:
        return as_results(node, overload.function(*first, *args, **kwargs))
    except MALFORMED as error:
        raise script_error(error, node) from error


def script_error(error: Exception, node: Node) -> RunError:
    return RunError(f"{type(error).__name__}: {error} (in {node.origin or node.kind})")


def torch_operator(function: Callable[..., Item], node: Node, args: list[Item]) -> Sequence[Item]:
    args, kwargs = registry.split_keywords(node, args)
    if node.kind == "prim::ConstantChunk":
        return list(function(*args, **node.attrs))
    if VERSION in node.attrs and is_outdated(node.kind, node.attrs[VERSION]):
        args, kwargs = upgrade(node.kind, args, kwargs)
    return as_results(node, function(*args, **kwargs))


def with_attributes(
    function: Callable[..., Item], node: Node, args: list[Item], extras: Mapping[str, Item]
) -> Sequence[Item]:
    wanted = _parameters(function)
    keywords = {name: value for name, value in node.attrs.items() if name != VERSION or name in wanted}
    keywords.update((name, value) for name, value in extras.items() if name in wanted)
    try:
        result = function(*args, **keywords)
    except MALFORMED as error:
        raise _explain(function, args, keywords, error) from error
    results = result if type(result) is tuple else (result,)
    if len(results) < len(node.outputs):
        raise OperandError(f"the node has {len(node.outputs)} results, but the operator gives {len(results)}")
    return results[: len(node.outputs)]


@functools.cache
def _parameters(function: Callable[..., Item]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _explain(
    function: Callable[..., Item], args: list[Item], keywords: Mapping[str, Item], error: Exception
) -> FuselineError:
    try:
        inspect.signature(function).bind(*args, **keywords)
    except TypeError as mismatch:
        return UnsupportedError(f"its inputs or attributes are not supported: {mismatch}")
    if not t.is_tracing():
        return OperandError(f"its operands do not fit: {error}")
    return UnsupportedError(f"cannot be compiled for operands {args} ({type(error).__name__}: {error})")
