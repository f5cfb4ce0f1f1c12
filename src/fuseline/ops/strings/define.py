"""How an operator on strings or maps is declared, and found."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import registry
from fuseline.ir.graph import Node, Value
from fuseline.prims.define import Array
from fuseline.structs import frozen

ML = "ai.onnx.ml::"
ResultRule: TypeAlias = Callable[[Node, Container[Value]], bool]
Builder = TypeVar("Builder", bound=Callable[..., Callable[..., Any]])


@frozen
class _HostOperator:
    """`build` takes a node's attributes, once, and gives the function of its inputs.

    is_forced: whether the host runs a node even if no operand holds strings.
    gives_strings: whether a node's first result holds strings, given the values that do. A map counts as its values,
        but ZipMap's result as strings. Any other result is numbers, but for Split's.
    """

    build: Callable[..., Callable[..., Any]]
    is_forced: Callable[[Node], bool]
    gives_strings: ResultRule


_OPERATORS: dict[str, _HostOperator] = {}


def of_strings(node: Node, known: Container[Value]) -> bool:
    return True


def of_numbers(node: Node, known: Container[Value]) -> bool:
    return False


def _refuse(*inputs: Any, **attrs: Any) -> NoReturn:
    raise UnsupportedError("it works on strings or maps, so it runs on the host")


def on_strings(
    name: str, gives_strings: ResultRule = of_strings, is_forced: Callable[[Node], bool] = lambda node: False
) -> Callable[[Builder], Builder]:
    """Declare what an operator that is defined elsewhere for numbers does with strings."""

    def declare(build: Builder) -> Builder:
        _OPERATORS[name if "::" in name else f"onnx::{name}"] = _HostOperator(build, is_forced, gives_strings)
        return build

    return declare


def host_only(kind: str, gives_strings: ResultRule = of_strings) -> Callable[[Builder], Builder]:
    registry.register(registry.Operator(kind, lower=_refuse))
    return on_strings(kind, gives_strings, lambda node: True)


def runs_on_host(node: Node, has_strings: bool) -> bool:
    """`has_strings` says whether any of the node's operands holds strings."""
    return node.kind in _OPERATORS and (has_strings or _OPERATORS[node.kind].is_forced(node))


def string_results(node: Node, known: Container[Value]) -> Sequence[Value]:
    """The outputs, of a node that runs on the host, that hold strings if the values in `known` do."""
    if not _OPERATORS[node.kind].gives_strings(node, known):
        return ()
    return node.outputs if node.kind == "onnx::Split" else node.outputs[:1]


def holds_strings(x: Any) -> bool:
    return type(x) is np.ndarray and x.dtype.hasobject


def function_of(node: Node) -> Callable[..., Any]:
    """From the node's inputs to its result, or a tuple of them."""
    return built(_OPERATORS[node.kind].build, node)


def built(build: Callable[..., Callable[..., Any]], node: Node) -> Callable[..., Any]:
    """Besides the node's attributes, a builder may ask for its `opset`, and for its number of `outputs`."""
    wanted, attrs = inspect.signature(build).parameters, {**node.attrs, "outputs": len(node.outputs)}
    return build(**{key: x for key, x in attrs.items() if key in wanted or key not in ("outputs", registry.VERSION)})


def strings(items: Iterable[str], shape: Sequence[int] = (-1,)) -> Array:
    return np.fromiter(items, object).reshape(shape)


def texts_of(x: Array) -> list[str]:
    if not holds_strings(x):
        raise OperandError(f"its input must be strings, not {getattr(x, 'dtype', type(x).__name__)}")
    texts: list[str] = x.ravel().tolist()
    return texts


def padded(rows: Sequence[Sequence[str]], shape: Sequence[int], padding: str) -> Array:
    """Lists of any lengths along a new last axis."""
    result = np.full((len(rows), max(map(len, rows), default=0)), padding, object)
    for place, row in enumerate(rows):
        result[place, : len(row)] = row
    return result.reshape(*shape, result.shape[1])
