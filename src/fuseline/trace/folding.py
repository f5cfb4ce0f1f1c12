"""Evaluating a primitive at compile time: on constants, or on small tensors that hold dimension expressions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline.errors import RunError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Expr
from fuseline.ir.graph import Node, Value
from fuseline.ir.sealed import Contents, derive
from fuseline.ir.types import BOOL, INT32, INT64, INTEGERS
from fuseline.prims.define import Array
from fuseline.prims.interpreter import evaluate, evaluate_spread
from fuseline.prims.movement import VIEWS
from fuseline.prims.sources import constant_of, contents_of

SMALL = 64  # Elements. A tensor of sizes has about as many as a shape has axes.
_LONGEST_EXPRESSION = 2000  # Characters. Each step can double one, so from here on the arithmetic runs with the model.
# A quantised weight stays so for its kernel.
_NEVER_FOLDED = ("fsl::constant", "fsl::entropy", "fsl::call", "fsl::dequantize", "fsl::dequantize_gguf")
_MOVES = VIEWS | {"fsl::concat", "fsl::pad", "fsl::update"}
_EXACT = (BOOL, INT32, INT64)  # Sizes do not wrap in these.


def fold(node: Node) -> Node | None:
    """A constant or `fsl::dims` node with the same result as `node`, where that can be had now."""
    if len(node.outputs) != 1 or node.kind in _NEVER_FOLDED or node.blocks or node.subgraph or not is_static(node):
        return None
    arrays = [array for value in node.inputs if (array := contents_of(value)) is not None]
    if len(arrays) == len(node.inputs):
        if _would_inflate(node, arrays):
            return None
        try:
            return _constant(node, derive(evaluate_spread, node.kind, node.attrs, *arrays)[0])
        except RunError:  # The node may be in a branch that never runs, so the error is left to run time.
            return None
    if not all(map(_is_stated, node.inputs)):
        return None
    result = evaluate_symbolically(node, [x for value in node.inputs if (x := stated_elements(value)) is not None])
    if result is None:
        return None
    if not any(isinstance(element, Expr) for element in result.flat):
        return _constant(node, result.astype(node.output.dtype))
    if node.output.dtype != INT64:
        return None
    return Node("fsl::dims", (), [node.output.type], {"values": tuple(result.flat), "shape": result.shape}, node.origin)


def is_static(node: Node) -> bool:
    """Whether no symbol stands in the attributes of `node` or in its result's shape."""
    sizes = [size for value in node.outputs for size in value.shape]
    sizes += [item for value in node.attrs.values() for item in (value if type(value) is tuple else (value,))]
    return not any(isinstance(size, Expr) for size in sizes)


def is_small(value: Value) -> bool:
    sizes = [size for size in value.shape if isinstance(size, int)]
    return len(sizes) == len(value.shape) and math.prod(sizes) <= SMALL


def _constant(node: Node, array: Contents) -> Node:
    return Node("fsl::constant", (), [node.output.type], {"value": array}, node.origin)


def _would_inflate(node: Node, arrays: list[Contents]) -> bool:
    """A broadcast or a ramp is cheaper to compute than to store. Padding a weight to whole tiles is allowed."""
    stored, size = sum(array.size for array in arrays), dims.nominal(dims.product(node.output.shape))
    return size > stored if node.kind == "fsl::broadcast" else size > max(SMALL, stored * 16)


def object_array(elements: Sequence[Dim], shape: Sequence[int]) -> Array:
    array = np.empty(len(elements), object)
    array[:] = elements
    return array.reshape(shape)


def stated_elements(value: Value) -> Array | None:
    """The elements of a small integer constant, or of an `fsl::dims`, as an array of dimensions."""
    if value.node is not None and value.node.kind == "fsl::dims":
        return object_array(value.node.attrs["values"], value.node.attrs["shape"])
    array = constant_of(value) if _is_stated(value) else None
    return None if array is None else object_array([int(element) for element in array.flat], array.shape)


def _is_stated(value: Value) -> bool:
    if (array := contents_of(value)) is None:
        return value.node is not None and value.node.kind == "fsl::dims"
    return array.size <= SMALL and (array.dtype in INTEGERS or array.dtype == BOOL)


def _truncated_quotient(a: Dim, b: Dim) -> Dim:
    negative = 1 - dims.equal(dims.less(a, 0), dims.less(b, 0))
    return (1 - 2 * negative) * dims.floor_divide(dims.maximum(a, -a), dims.maximum(b, -b))


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "neg": operator.neg,
    "abs": lambda a: dims.maximum(a, -a),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _truncated_quotient,
    "rem": lambda a, b: (a - b * _truncated_quotient(a, b)) * (1 - dims.equal(b, 0)),
    "max": dims.maximum,
    "min": dims.minimum,
    "eq": dims.equal,
    "lt": dims.less,
    "le": dims.at_most,
    "select": dims.choose,
}
_LOGIC: dict[str, Callable[..., Dim]] = {
    "not": lambda a: 1 - a,
    "and": operator.mul,
    "or": dims.maximum,
    "xor": lambda a, b: 1 - dims.equal(a, b),
    "cast": lambda a: a if dims.interval(a) == (0, 1) else 1 - dims.equal(a, 0),
}


def evaluate_symbolically(node: Node, operands: Sequence[Array]) -> Array | None:
    """The result of `node` on arrays of dimensions, or None where the algebra cannot express it."""
    if node.output.dtype not in _EXACT or not is_small(node.output) or not is_static(node):
        return None
    name = node.kind.removeprefix("fsl::")
    if node.kind in _MOVES:
        return evaluate(node.kind, operands, node.attrs)[0]
    if name == "iota":
        return object_array(range(node.attrs["size"]), [-1])
    if name == "gather":
        return _gather(node, operands)
    if name == "reduce" and operands[0].size:
        return _reduce(operands[0], **node.attrs)
    function = _ARITHMETIC.get(name, _LOGIC.get(name) if node.output.dtype == BOOL else None)
    if function is None:
        return operands[0] if name == "cast" else None
    spread = np.broadcast_arrays(*operands)
    elements = list(map(function, *(array.flat for array in spread)))
    # A size that has no value in this call is kept whole, since its bound is worked out from it.
    is_too_long = any(len(str(x)) > _LONGEST_EXPRESSION and dims.hint(x) is not None for x in elements)
    return None if is_too_long else object_array(elements, spread[0].shape)


def _gather(node: Node, operands: Sequence[Array]) -> Array | None:
    table, *indices = operands
    if any(isinstance(element, Expr) for index in indices for element in index.flat):
        return None
    try:
        return evaluate(node.kind, [table, *(index.astype(INT64) for index in indices)], node.attrs)[0]
    except RunError:
        return None


def _reduce(x: Array, combine: str, axes: tuple[int, ...]) -> Array:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    rows: Any = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return object_array([functools.reduce(_ARITHMETIC[combine], row) for row in rows], shape)
