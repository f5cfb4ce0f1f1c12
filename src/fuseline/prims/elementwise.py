"""Elementwise primitives. Operands share a dtype and broadcast."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable

import numpy as np

from fuseline.ir.graph import Value
from fuseline.ir.types import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, NATIVE_DTYPES, UINT64, DType, TensorType
from fuseline.prims.define import Array, common_dtype, common_shape, expect, primitive

ELEMENTWISE = {"fsl::select", "fsl::cast", "fsl::bitcast"}
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {BOOL}


def widen(x: Array) -> Array:
    """Half-precision values are stored narrow and computed with in float32."""
    return x.astype(FLOAT32) if x.dtype in FLOATS and x.itemsize < 4 else x


def _elementwise(
    name: str,
    function: Callable[..., Array],
    accepts: frozenset[DType],
    result: DType | None = None,
    commutative: bool = False,
) -> None:
    arity = function.nin if isinstance(function, np.ufunc) else len(inspect.signature(function).parameters)

    def type_rule(*operands: Value) -> TensorType:
        if len(operands) != arity:
            expect(False, f"{name} takes {arity} operands, not {len(operands)}")
        dtype = common_dtype(*operands)
        if dtype not in accepts:
            expect(False, f"{name} does not take {dtype}")
        return TensorType(dtype if result is None else result, common_shape(*(x.shape for x in operands)))

    @primitive(name, type_rule, commutative=commutative)
    def reference(*operands: Array) -> Array:
        return np.asarray(function(*map(widen, operands)), operands[0].dtype if result is None else result)

    ELEMENTWISE.add(f"fsl::{name}")


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, and dividing one by zero gives zero."""
    quotient: Array = a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b
    return quotient


def _power(base: Array, exponent: Array) -> Array:
    """An integer to a negative power is the true result, truncated."""
    if base.dtype in FLOATS:
        return np.asarray(np.power(base.astype(FLOAT64), exponent.astype(FLOAT64)))
    magnitude = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, magnitude)


def _erf(x: Array) -> Array:
    return np.asarray(np.vectorize(math.erf, otypes=[float])(x))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x.astype(FLOAT64))))


_elementwise("neg", np.negative, NUMBERS)
_elementwise("abs", np.abs, NUMBERS)
_elementwise("not", np.invert, BITS)
_elementwise("sqrt", np.sqrt, FLOATS)
_elementwise("exp", np.exp, FLOATS)
_elementwise("expm1", np.expm1, FLOATS)
_elementwise("log", np.log, FLOATS)
_elementwise("log1p", np.log1p, FLOATS)
_elementwise("tanh", np.tanh, FLOATS)
_elementwise("erf", _erf, FLOATS)
_elementwise("sigmoid", _sigmoid, FLOATS)
_elementwise("sin", np.sin, FLOATS)
_elementwise("cos", np.cos, FLOATS)
_elementwise("floor", np.floor, FLOATS)
_elementwise("ceil", np.ceil, FLOATS)
_elementwise("trunc", np.trunc, FLOATS)
_elementwise("round", np.rint, FLOATS)  # Ties go to even.

_elementwise("add", np.add, NUMBERS, commutative=True)
_elementwise("sub", np.subtract, NUMBERS)
_elementwise("mul", np.multiply, NUMBERS, commutative=True)
_elementwise("div", _divide, NUMBERS)
_elementwise("rem", np.fmod, NUMBERS)  # It has the dividend's sign, and an integer's by zero is zero.
_elementwise("pow", _power, NUMBERS)
_elementwise("atan2", np.arctan2, FLOATS)
_elementwise("max", np.maximum, NATIVE_DTYPES, commutative=True)  # NaN wins.
_elementwise("min", np.minimum, NATIVE_DTYPES, commutative=True)
_elementwise("and", np.bitwise_and, BITS, commutative=True)
_elementwise("or", np.bitwise_or, BITS, commutative=True)
_elementwise("xor", np.bitwise_xor, BITS, commutative=True)
_elementwise("shl", np.left_shift, INTEGERS)  # A count outside the type's width shifts every bit out.
_elementwise("shr", np.right_shift, INTEGERS)
_elementwise("eq", np.equal, NATIVE_DTYPES, BOOL, commutative=True)
_elementwise("lt", np.less, NATIVE_DTYPES, BOOL)
_elementwise("le", np.less_equal, NATIVE_DTYPES, BOOL)


def _select_type(condition: Value, if_true: Value, if_false: Value) -> TensorType:
    expect(condition.dtype == BOOL, "a condition must be bool")
    return TensorType(common_dtype(if_true, if_false), common_shape(condition.shape, if_true.shape, if_false.shape))


@primitive("select", _select_type)
def select(condition: Array, if_true: Array, if_false: Array) -> Array:
    return np.where(condition, if_true, if_false)


@primitive("cast", lambda x, dtype: TensorType(dtype, x.shape))
def cast(x: Array, dtype: DType) -> Array:
    """A float becomes an integer by truncation and then wraps. Past 64 bits, or for NaN, the result is unspecified."""
    x = widen(x)
    if x.dtype in FLOATS and dtype in INTEGERS and dtype != UINT64:
        x = x.astype(INT64)
    return x.astype(dtype)


def _bitcast_type(x: Value, dtype: DType) -> TensorType:
    expect(x.dtype.itemsize == dtype.itemsize and BOOL not in (x.dtype, dtype), f"cannot view {x.dtype} as {dtype}")
    return TensorType(dtype, x.shape)


@primitive("bitcast", _bitcast_type)
def bitcast(x: Array, dtype: DType) -> Array:
    return x.view(dtype)
