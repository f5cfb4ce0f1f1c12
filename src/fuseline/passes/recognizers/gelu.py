"""GELU in any association: an expression is multiplied out, and its coefficients compared."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from fuseline.ir.graph import Node, Value
from fuseline.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from fuseline.ops.composites.activations import gelu
from fuseline.passes.rules import rule, uniform_value
from fuseline.trace import Tensor

Polynomial: TypeAlias = dict[tuple[int, int], float]  # In x and in the sigmoid curve: their powers, and a coefficient.

_ARITHMETIC = ("fsl::add", "fsl::mul", "fsl::div")
_TANH_GAIN = math.sqrt(2 / math.pi)
_ARGUMENTS: dict[str, Polynomial] = {
    "fsl::erf": {(1, 0): math.sqrt(0.5)},
    "fsl::tanh": {(1, 0): _TANH_GAIN, (3, 0): _TANH_GAIN * 0.044715},
}
_RESULT: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_TOLERANCES = {BFLOAT16: 1e-2, FLOAT16: 2e-3, FLOAT32: 5e-6, FLOAT64: 1e-10}  # Models write as few as six digits.
_RESULT_DEPTH, _ARGUMENT_DEPTH = 3, 6


@rule(*_ARITHMETIC, after=["add", "mul", "div", "erf", "tanh"])
def spelled_out_gelu(node: Node) -> Tensor | None:
    for curve in _ancestors(node.output, _RESULT_DEPTH):
        if curve.node is None or curve.node.kind not in _ARGUMENTS or curve.use_count > 1:
            continue
        (argument,), tolerance = curve.node.inputs, _TOLERANCES[curve.dtype]
        for x in dict.fromkeys(_ancestors(argument, _ARGUMENT_DEPTH)):
            inside = _expand(argument, x, curve, _ARGUMENT_DEPTH)
            if not _is_close(inside, _ARGUMENTS[curve.node.kind], tolerance):
                continue
            if _is_close(_expand(node.output, x, curve, _RESULT_DEPTH), _RESULT, tolerance):
                return gelu(Tensor(x), approximate=curve.node.kind == "fsl::tanh")
    return None


def _ancestors(value: Value, depth: int) -> Iterator[Value]:
    if depth and value.node and value.node.kind in _ARITHMETIC:
        for operand in value.node.inputs:
            yield operand
            yield from _ancestors(operand, depth - 1)


def _expand(value: Value, x: Value, curve: Value, depth: int) -> Polynomial | None:
    """`value` as a polynomial in `x` and `curve`, if it is one."""
    if value in (x, curve):
        return {(1, 0) if value is x else (0, 1): 1}
    if (number := uniform_value(Tensor(value))) is not None:
        return {(0, 0): number}
    node = value.node
    if depth == 0 or node is None or node.kind not in _ARITHMETIC:
        return None
    left, right = (_expand(operand, x, curve, depth - 1) for operand in node.inputs)
    if left is None or right is None:
        return None
    if node.kind == "fsl::add":
        return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in left | right}
    if node.kind == "fsl::div":
        if right.keys() != {(0, 0)} or right[0, 0] == 0:
            return None
        right = {(0, 0): 1 / right[0, 0]}
    product: Polynomial = defaultdict(float)
    for a, b in itertools.product(left, right):
        product[a[0] + b[0], a[1] + b[1]] += left[a] * right[b]
    return product


def _is_close(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=tolerance) for powers in wanted)


RULES = (spelled_out_gelu,)
