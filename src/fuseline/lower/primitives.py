"""Primitives in a source graph, as IR text may hold them.

Generated code trusts what tracing has proved, such as that a slice lies inside its operand. Text proves nothing, so
here each of those conditions is required.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims, registry
from fuseline.ir.dims import Dim, Expr, Shape, Symbol
from fuseline.ir.graph import Node
from fuseline.prims.define import Axes, expect
from fuseline.trace import Tensor
from fuseline.trace.sizes import require_sizes


def is_plain_primitive(node: Node) -> bool:
    """Whether `node` is a primitive that binds no symbol, has no body, and has no tables that its kernel trusts."""
    if not node.kind.startswith("fsl::") or node.kind in ("fsl::guard_value", "fsl::trees"):
        return False
    operator = registry.operator_of(node)
    return operator is not None and operator.evaluate is not None and operator.lower is None


def resolve_sizes(node: Node, sizes: Mapping[Symbol, Dim]) -> Node:
    """A stand-in for the node, with the text's symbols replaced by the sizes of this call."""

    def resolve(size: Expr) -> Dim:
        if unknown := sorted(map(str, size.symbols - sizes.keys())):
            raise UnsupportedError(f"'{unknown[0]}' is not the size of any input")
        return dims.substitute(size, sizes)

    attrs = {name: dims.map_dims(value, resolve) for name, value in node.attrs.items()}
    return Node(node.kind, (), [value.type for value in node.outputs], attrs, node.origin)


def lower_primitive(*inputs: Tensor, node: Node, **attrs: Any) -> tuple[Tensor, ...]:
    kind = node.kind
    attrs = {name: tuple(value) if isinstance(value, list) else value for name, value in attrs.items()}
    if kind in ("fsl::guard", "fsl::check"):
        t.require(attrs["condition"], attrs.get("message", "the inputs' sizes fail a guard"), *attrs.get("values", ()))
        return ()
    if kind == "fsl::constant" and not isinstance(attrs["value"], np.ndarray):
        raise OperandError("the text does not hold this constant's elements")
    axes = (attrs["axis"],) if "axis" in attrs else attrs.get("axes", ())
    fits = len(set(axes)) == len(axes) and all(axis in range(inputs[0].rank) for axis in axes)
    expect(fits, f"{axes} are not distinct axes of the operand")
    for name in "shape", "before", "after", "counts", "sizes", "strides", "dilations":
        for size in attrs.get(name, ()):
            t.require(dims.at_most(0, size), f"'{name}' cannot hold {{}}", size)
    if kind in _CONDITIONS:
        t.require(_CONDITIONS[kind](*inputs, **attrs), "its attributes do not fit its operands")
    results = tuple(map(Tensor, t.current().emit(kind, [x.value for x in inputs], attrs)))
    require_sizes(results[0].shape)
    return results


def _is_inside(x: Tensor, starts: Shape, steps: Shape, shape: Shape) -> Dim:
    inside = dims.product(
        dims.at_most(0, end) * dims.less(end, size)
        for size, start, step, count in zip(x.shape, starts, steps, shape, strict=True)
        for end in (start, start + step * (count - 1))
    )
    return dims.maximum(inside, dims.equal(dims.product(shape), 0))


def _has_as_many(x: Tensor, descending: bool, count: Dim = 0) -> Dim:
    return dims.at_most(0, count) * dims.at_most(count, x.shape[-1]) if x.rank else 0


def _windows_fit(x: Tensor, axes: Axes, counts: Shape, sizes: Shape, strides: Shape, dilations: Shape) -> Dim:
    inside = dims.product(
        dims.less((count - 1) * stride + (size - 1) * dilation, x.shape[axis])
        for axis, count, size, stride, dilation in zip(axes, counts, sizes, strides, dilations, strict=True)
    )
    return dims.maximum(inside, dims.equal(dims.product((*counts, *sizes)), 0))


_CONDITIONS: dict[str, Callable[..., Dim]] = {
    "fsl::argsort": _has_as_many,
    "fsl::conv": lambda x, weight, strides, dilations, **_: dims.less(0, dims.product((*strides, *dilations))),
    "fsl::dims": lambda values, shape: dims.equal(len(values), dims.product(shape)),
    "fsl::reshape": lambda x, shape: dims.equal(x.size, dims.product(shape)),
    "fsl::slice": _is_inside,
    "fsl::update": lambda x, patch, starts, steps: _is_inside(x, starts, steps, patch.shape),
    "fsl::window": _windows_fit,
}
