"""How a primitive is declared: a type rule, and a NumPy reference that gives its meaning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from numpy.typing import NDArray

from fuseline.errors import OperandError
from fuseline.ir import registry
from fuseline.ir.dims import Dim, Shape
from fuseline.ir.graph import Node, Value
from fuseline.ir.types import DType, TensorType, Type

Array: TypeAlias = NDArray[Any]
Axes: TypeAlias = tuple[int, ...]
Reference = TypeVar("Reference", bound=Callable[..., Any])

ORDERED = registry.Effects(ordered=True)


def primitive(
    name: str,
    type_rule: Callable[..., TensorType | None],
    effects: registry.Effects = registry.PURE,
    commutative: bool = False,
) -> Callable[[Reference], Reference]:
    """Register `fsl::name`. Its type rule takes values where the reference takes arrays, and None means no result."""

    def infer(node: Node) -> Sequence[Type]:
        result = type_rule(*node.inputs, **node.attrs)
        return () if result is None else (result,)

    def declare(reference: Reference) -> Reference:
        registry.register(
            registry.Operator(f"fsl::{name}", effects=effects, infer=infer, evaluate=reference, commutative=commutative)
        )
        return reference

    return declare


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise OperandError(problem)


def common_dtype(*values: Value) -> DType:
    dtype = values[0].dtype
    if any(value.dtype != dtype for value in values):
        raise OperandError(f"operands must have one dtype, but have {', '.join(str(v.dtype) for v in values)}")
    return dtype


def common_shape(*shapes: Shape) -> Shape:
    """Primitives broadcast as NumPy does, but only sizes that are 1 whatever the call."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise OperandError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def replace_axes(shape: Shape, sizes: dict[int, Dim]) -> Shape:
    return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))
