"""How one of onnxruntime's operators is declared, and how it refuses what it does not handle."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fuseline import trace as t
from fuseline.errors import UnsupportedError
from fuseline.ir import registry
from fuseline.ir.graph import Block
from fuseline.ir.types import NONE
from fuseline.ops.composites.selection import not_negative
from fuseline.ops.onnx.define import Definition, onnx
from fuseline.trace import Tensor

DOMAIN = "com.microsoft::"
_MACHINE_LAYOUTS = ("com.microsoft.nchwc::", "com.ms.internal.nhwc::", DOMAIN + "NhwcFusedConv")

# For each operator: given its inputs and attributes, what it objects to.
_OBJECTIONS: dict[str, Callable[[Sequence[Any], Mapping[str, Any]], list[str]]] = {}


def microsoft(name: str, **only: Sequence[Any]) -> Callable[[Definition], Definition]:
    """`only` has the attributes of which some values are not handled, with those that are.

    An input that is not handled has none, so it must be left out.
    """

    def declare(definition: Definition) -> Definition:
        parameters = inspect.signature(definition).parameters
        names = [key for key, parameter in parameters.items() if parameter.kind < parameter.KEYWORD_ONLY]
        is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values())
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        most = sys.maxsize if is_variadic else len(names)

        def objections(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[str]:
            given = {key: x for key, x in zip(names, inputs, strict=False) if x is not None}
            found = [f"input '{key}'" for key in given if key in only]
            found += [f"input {place}" for place, x in enumerate(inputs) if place >= most and x is not None]
            return found + [
                f"attribute '{key}' = {value!r}"
                for key, value in attributes.items()
                if not (key in parameters or takes_any)
                or (key in only and not any(map(functools.partial(_equal, value), only[key])))
            ]

        @functools.wraps(definition)
        def lower(*inputs: Any, **attributes: Any) -> Any:
            if found := objections(inputs, attributes):
                raise UnsupportedError(f"not supported: {', '.join(found)}")
            return definition(*inputs[:most], **attributes)

        _OBJECTIONS[DOMAIN + name] = objections
        onnx(DOMAIN + name)(lower)
        return definition

    return declare


def _equal(value: Any, handled: Any) -> bool:
    return isinstance(value, (int, float, str)) and bool(value == handled)


def refuse_unhandled(graph: Block) -> None:
    """Name every input and attribute in `graph` that its operator does not handle. This needs no call."""
    found: dict[str, None] = {}
    for node in graph.walk():
        if node.kind.startswith(_MACHINE_LAYOUTS):
            raise UnsupportedError(
                f"the model uses {node.kind}: onnxruntime saved it in a layout for the processor that optimised it. "
                "Load the original model, or save it again at GraphOptimizationLevel.ORT_ENABLE_EXTENDED"
            )
        if objections := _OBJECTIONS.get(node.kind):
            inputs = [None if value.type == NONE else value for value in node.inputs]
            attributes = {key: value for key, value in node.attrs.items() if key != registry.VERSION}
            found |= dict.fromkeys(f"{node.kind}'s {objection}" for objection in objections(inputs, attributes))
    if found:
        raise UnsupportedError(f"the model uses what Fuseline does not support: {', '.join(found)}")


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def in_channels_last(layer: Callable[[Tensor], Tensor], x: Tensor, is_last: int = 1) -> Tensor:
    """Apply a channels-first `layer` to an image whose channels may be last."""
    return t.move_axis(layer(t.move_axis(x, -1, 1)), 1, -1) if is_last else layer(x)


def rows_of(table: Tensor, ids: Tensor) -> Tensor:
    """A negative id is out of range here. It does not count from the end, as it does in Gather."""
    return t.gather(table, [not_negative(ids)])
