"""What lowering may know and assume: decisions under guards, run-time checks, and sizes read out of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import LARGEST_SIZE, Dim, Expr, Shape
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import BOOL, FLOATS, INT64, UINT64
from fuseline.prims.control import BIND, is_ordered
from fuseline.prims.define import Array
from fuseline.prims.interpreter import evaluate
from fuseline.prims.sources import constant_of
from fuseline.trace import folding
from fuseline.trace.context import current
from fuseline.trace.tensor import Tensor, cast

Result = TypeVar("Result")


def holds(condition: Dim) -> bool | None:
    """Whether `condition` is true of this call, guarding the answer. None where it depends on computed data."""
    answer = dims.hint(condition)
    if answer is not None and isinstance(condition, Expr):  # The host has no trace, and only plain sizes.
        current().guard(condition if answer else 1 - condition)
    return None if answer is None else bool(answer)


def decide(condition: Dim) -> bool:
    """As `holds`, but an error where the answer depends on computed data."""
    answer = holds(condition)
    if answer is None:
        raise UnsupportedError(f"'{condition}' must be known when the model is compiled, but depends on computed data")
    return answer


def specialize(dim: Dim) -> int:
    """The value of `dim` in this call, under a guard: another value costs another compilation."""
    value = dims.hint(dim)
    if value is None:
        raise UnsupportedError(f"'{dim}' must be known when the model is compiled, but depends on computed data")
    current().guard(dims.equal(dim, value))
    return value


def require(condition: Dim, message: str, *values: Dim | Shape) -> None:
    """Make it an error, now or at run time, unless `condition` holds. Dimensions or shapes fill `message`'s braces."""
    answer = holds(condition)
    if answer:
        return
    slots = (f"({', '.join(['{}'] * len(value))})" if isinstance(value, tuple) else "{}" for value in values)
    message = message.format(*slots) if values else message.replace("{", "{{").replace("}", "}}")
    sizes = tuple(size for value in values for size in (value if isinstance(value, tuple) else (value,)))
    if answer is None:
        current().check(condition, message, sizes)
    else:
        error = OperandError(message.format(*(size if dims.hint(size) is None else dims.hint(size) for size in sizes)))
        error.condition = condition
        raise error


def require_if_reached(condition: Dim, message: str) -> None:
    """As `require`, but the error always waits until run time, since a loop's body may never run."""
    if not (answer := holds(condition)):
        current().check(condition if answer is None else 0, message)


def bind(x: Tensor, low: float = -(2**63), high: float = 2**63 - 1, stem: str = "n") -> Shape:
    """A fresh symbol for each element of a small integer tensor, which the caller knows to lie in these limits."""
    trace = current()
    symbols = tuple(trace.symbol(stem, low, high) for _ in range(specialize(x.size)))
    trace.insert(BIND, [cast(x, INT64).value], (), {"symbols": symbols})
    return symbols


def bind_size(x: Tensor, stem: str = "n") -> Dim:
    """A scalar that counts something, as a dimension."""
    known = known_dims(x)
    return known[0] if known else bind(x, 0, LARGEST_SIZE, stem)[0]


def known_dims(x: Tensor) -> Shape | None:
    """The elements of a small integer or bool tensor, where they follow from constants and shapes alone."""
    elements = _symbolic_elements(x.value, lambda value: None, {})
    return None if elements is None else tuple(elements.flat)


def to_dims(x: Tensor) -> Shape:
    """The elements of a small integer tensor, in row-major order. What is computed from data is bound at run time."""
    if x.dtype in FLOATS:
        raise OperandError(f"sizes and positions must be integers, not {x.dtype}")
    if x.array is not None:
        return tuple(map(int, x.array.flat))
    elements = _symbolic_elements(x.value, _bind_input, current().known_elements)
    return bind(x) if elements is None else tuple(elements.flat)


def to_ints(x: Tensor) -> tuple[int, ...]:
    """As `to_dims`, for what must be known now, such as axes."""
    return tuple(map(int, to_array(x).flat))


def to_array(x: Tensor) -> Array:
    """The contents of a tensor that follows from constants, shapes and small inputs, which are guarded."""
    trace = current()

    def leaf(value: Value) -> Array | None:
        if value.node is not None and not value.node.blocks and not is_ordered(value.node):
            return constant_of(value)
        example = trace.example_of(value).copy()
        if example.size > folding.SMALL:
            raise UnsupportedError("an operand must be known when the model is compiled, but comes from a large input")
        for size in value.shape:
            specialize(size)
        trace.add_to_prologue("fsl::guard_value", [value], {"value": example})
        return example

    def step(node: Node, operands: list[Array]) -> Array:
        return evaluate(node.kind, operands, {k: dims.map_dims(v, specialize) for k, v in node.attrs.items()})[0]

    result = _derive(x.value, leaf, step, {})
    assert result is not None
    return result


def _bind_input(value: Value) -> Array | None:
    trace = current()
    if value not in trace.examples or value.dtype == UINT64:
        return None
    example = trace.examples[value]
    limits = (0, 1) if value.dtype == BOOL else (-(2**63), 2**63 - 1)
    symbols = tuple(trace.symbol(value.name or "value", *limits, hint=int(element)) for element in example.flat)
    trace.add_to_prologue(BIND, [value], {"symbols": symbols})
    return folding.object_array(symbols, example.shape)


def _symbolic_elements(
    root: Value, of_input: Callable[[Value], Array | None], known: dict[Value, Array]
) -> Array | None:
    def leaf(value: Value) -> Array | None:
        if value.dtype in FLOATS or not folding.is_small(value):
            raise _Underivable
        elements = folding.stated_elements(value) if value.node else of_input(value)
        if elements is None and (value.node is None or value.node.blocks or len(value.node.outputs) != 1):
            raise _Underivable
        return elements

    try:
        return _derive(root, leaf, folding.evaluate_symbolically, known)
    except _Underivable:
        return None


class _Underivable(Exception):
    """A value depends on a node that cannot be evaluated at compile time."""


def _derive(
    root: Value,
    leaf: Callable[[Value], Result | None],
    step: Callable[[Node, list[Result]], Result | None],
    known: dict[Value, Result],
) -> Result | None:
    """Evaluate `root` from its producers, without recursion. `leaf` gives a result where there is no need to go on."""
    pending = [root]
    while pending:
        value = pending[-1]
        result = known[value] if value in known else leaf(value)
        if result is None:
            assert value.node is not None
            if missing := [operand for operand in value.node.inputs if operand not in known]:
                pending += missing
                continue
            result = step(value.node, [known[operand] for operand in value.node.inputs])
            if result is None:
                return None
        known[pending.pop()] = result
    return known[root]


def require_sizes(shape: Shape) -> None:
    for size in shape:
        if isinstance(size, Expr) or size < 0:
            require(dims.at_most(0, size), "a tensor cannot have shape {}", shape)
