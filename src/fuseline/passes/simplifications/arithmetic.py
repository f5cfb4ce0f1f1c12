"""Identities of elementwise operations. Each holds for every value, so `x * 0` and a float's `x + 0` stay."""

from __future__ import annotations

import math

import numpy as np

from fuseline import trace as t
from fuseline.ir.graph import Node
from fuseline.ir.types import BOOL, FLOATS, INTEGERS, DType
from fuseline.passes.rules import MAY_BE_UNIFORM, fsl, operands, producer, rule, uniform_value
from fuseline.trace import Tensor

_SIGN_DEPTH = 8


@rule("fsl::add", "fsl::mul", "fsl::div", "fsl::and", "fsl::or", "fsl::max", "fsl::min", after=MAY_BE_UNIFORM)
def drop_identity(node: Node) -> Tensor | None:
    left, right = operands(node)
    if _is_identity(node.kind, right):
        return left
    return right if node.kind != "fsl::div" and _is_identity(node.kind, left) else None


def _is_identity(kind: str, x: Tensor) -> bool:
    value = uniform_value(x, among=(0, 1, -1, math.inf, -math.inf))
    if value is None:
        return False
    match kind:
        case "fsl::add":
            return value == 0 and (x.dtype not in FLOATS or math.copysign(1, value) < 0)  # -0.0 + 0.0 is 0.0.
        case "fsl::and":
            return value == (1 if x.dtype == BOOL else -1)
        case "fsl::or":
            return value == 0
        case "fsl::max":
            return value == -math.inf
        case "fsl::min":
            return value == math.inf
    return value == 1


@rule(lambda x, amount: fsl.sub(x, amount), after=["constant"])
def subtract_constant(x: Tensor, amount: Tensor) -> Tensor | None:
    """Other rules then need to match a shift only as an addition."""
    return None if not amount.is_constant else x + -amount


@rule(lambda x, first, second: fsl.add(fsl.add(x, first), second), after=["constant"])
def merge_integer_shifts(x: Tensor, first: Tensor, second: Tensor) -> Tensor | None:
    if x.dtype not in INTEGERS or not first.is_constant or not second.is_constant or 1 not in (first.size, second.size):
        return None
    return x + (first + second)


@rule(lambda x, exponent: fsl.pow(x, exponent))
def power_by_constant(x: Tensor, exponent: Tensor) -> Tensor | None:
    value = uniform_value(exponent)
    if value in (1, 2):
        return x * x if value == 2 else x
    if value == 3:
        wide = t.widen(x)
        return t.cast(wide * wide * wide, x.dtype)
    if value == -1 and x.dtype in FLOATS:
        return 1 / x
    if value in (0.5, -0.5):
        root = t.sqrt(t.widen(x))
        if not _has_no_minus(x, _SIGN_DEPTH):
            root = t.where(t.equal(x, -math.inf), math.inf, abs(root))  # pow differs from sqrt at -inf and -0.0.
        return t.cast(root if value == 0.5 else 1 / root, x.dtype)
    return None


def _has_no_minus(x: Tensor, depth: int) -> bool:
    """Whether no element of a float tensor can be negative, or -0.0."""
    if x.array is not None:
        return not np.signbit(x.array).any()
    node = producer(x, "abs", "exp", "mul", "add", "div", "reduce", "reshape")
    if node is None or depth == 0 or node.attrs.get("combine") == "max":  # The maximum of nothing is -inf.
        return False
    if node.kind in ("fsl::abs", "fsl::exp") or (node.kind == "fsl::mul" and node.inputs[0] is node.inputs[1]):
        return True
    return all(_has_no_minus(y, depth - 1) for y in operands(node))


@rule(lambda condition, if_true, if_false: fsl.select(condition, if_true, if_false))
def select_with_known_outcome(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor | None:
    value = True if if_true.value is if_false.value else uniform_value(condition)
    return None if value is None else if_true if value else if_false


@rule(lambda condition, if_true, if_false: fsl.select(getattr(fsl, "not")(condition), if_true, if_false))
def select_without_not(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return t.where(condition, if_false, if_true)


@rule(lambda x, dtype: fsl.cast(x, dtype=dtype))
def drop_cast_to_same_dtype(x: Tensor, dtype: DType) -> Tensor | None:
    return x if x.dtype == dtype else None


@rule(lambda x, middle, dtype: fsl.cast(fsl.cast(x, dtype=middle), dtype=dtype))
def skip_lossless_cast(x: Tensor, middle: DType, dtype: DType) -> Tensor | None:
    return t.cast(x, dtype) if _holds_every_value(middle, x.dtype) else None


def _holds_every_value(wide: DType, narrow: DType) -> bool:
    if narrow in INTEGERS and wide in FLOATS:
        return narrow.itemsize < wide.itemsize  # Even bfloat16 has 8 significant bits.
    if narrow in FLOATS:
        return wide in FLOATS and wide.itemsize > narrow.itemsize
    return narrow == BOOL or bool(np.can_cast(narrow, wide))


RULES = (
    drop_identity,
    subtract_constant,
    merge_integer_shifts,
    power_by_constant,
    select_with_known_outcome,
    select_without_not,
    drop_cast_to_same_dtype,
    skip_lossless_cast,
)
