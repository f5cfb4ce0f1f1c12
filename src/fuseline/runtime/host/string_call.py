"""Calling an operator on strings or maps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuseline.errors import FuselineError, OperandError
from fuseline.interrupts import whole_imports
from fuseline.ir.graph import Node
from fuseline.ir.objects import Item
from fuseline.lower import calling
from fuseline.ops.strings.define import function_of

_MALFORMED = (FuselineError, TypeError, ValueError, AttributeError, LookupError, ArithmeticError)


def string_call(node: Node) -> Callable[..., Sequence[Item]]:
    """A function from the node's inputs to its outputs, whose errors name the node."""
    count = len(node.outputs)
    try:
        with whole_imports():
            function = function_of(node)
    except _MALFORMED as error:
        raise _located(error, node) from None

    def call(*args: Item) -> Sequence[Item]:
        try:
            results = function(*args)
        except _MALFORMED as error:
            raise _located(error, node) from None
        if count == 1 and type(results) is not tuple:
            return (results,)
        results = results[:count] if type(results) is tuple else (results,)[:count]
        if len(results) < count:
            raise _located(OperandError(f"the node has {count} results, but the operator gives {len(results)}"), node)
        return results

    return call


def _located(error: Exception, node: Node) -> FuselineError:
    ours = error if isinstance(error, FuselineError) else OperandError(f"its operands do not fit: {error}")
    calling.locate(ours, node)
    return ours
