"""Arithmetic on ints, floats and bools: Python's where they are known, and symbolic or native where they are not."""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.errors import RunError
from fuseline.ir import dims
from fuseline.ir.dims import Dim, Expr
from fuseline.ir.objects import Item
from fuseline.ir.types import BOOL, FLOAT64, INT64
from fuseline.ops.script.define import all_numbers, aten, concrete, first_is, script, truth
from fuseline.trace import Tensor
from fuseline.trace.numbers import dtype_of, from_tensor, to_tensor
from fuseline.trace.views import Number, wrap

_FIRST_ZERO_FACTORIAL = 66  # From here on, 64 bits hold only zeros.
_AS_IN_NUMPY = "sqrt exp expm1 log1p log10 log2 sin cos tan sinh cosh tanh fmod copysign isnan isinf isfinite"


def _is_known(*args: Item) -> bool:
    return not any(isinstance(x, (Expr, Number)) for x in args)


def wrapped(x: Item) -> Item:
    """An int as 64 bits hold it."""
    return (x + 2**63) % 2**64 - 2**63 if type(x) is int else x


def _arithmetic(
    names: str, known: Callable[..., Any], sizes: Callable[..., Any] | None, floating: bool = False
) -> None:
    """`sizes` is the form for dimensions. The tensor operator of the first name serves other run-time numbers."""
    native = names.split()[0]

    @script(names, all_numbers)
    def compute(*args: Item) -> Item:
        if _is_known(*args):
            return wrapped(known(*args))
        if sizes is not None and all(isinstance(x, (int, Expr)) for x in args):
            return sizes(*args)
        dtypes = set(map(dtype_of, args))
        dtype = FLOAT64 if floating or FLOAT64 in dtypes else INT64 if INT64 in dtypes else BOOL
        return from_tensor(aten(native, *(wrap(to_tensor(x, dtype)) for x in args)))


def _ieee(function: Callable[..., Any]) -> Callable[..., Any]:
    """A float function that gives infinity or NaN where Python would raise."""

    def compute(*args: Item) -> Item:
        with np.errstate(all="ignore"):
            return function(*(x if isinstance(x, complex) else float(x) for x in args)).item()

    return compute


def _nonzero(divisor: Dim) -> Dim:
    if isinstance(divisor, Expr):
        t.require(1 - dims.equal(divisor, 0), "ZeroDivisionError: division by zero")
    elif divisor == 0:
        raise ZeroDivisionError("division by zero")
    return divisor


def _floor_divide(a: Item, b: Item) -> Item:
    return a // b if isinstance(a, int) and isinstance(b, int) else _ieee(lambda x, y: np.floor(np.divide(x, y)))(a, b)


def _remainder(a: Item, b: Item) -> Item:
    return a % b if b or (isinstance(a, int) and isinstance(b, int)) else math.nan


def _promoted(result: Item, a: Item, b: Item) -> Item:
    return float(result) if isinstance(a, float) or isinstance(b, float) else result


def _as_in_c(function: Callable[..., Any], at_error: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `math`, which gives `at_error` of its arguments where Python would raise."""

    def compute(*args: Item) -> Item:
        args = tuple(map(concrete, args))
        try:
            return function(*args)
        except (ValueError, OverflowError):
            return at_error(*args)

    return compute


_arithmetic("add", operator.add, operator.add)
_arithmetic("sub", operator.sub, operator.sub)
_arithmetic("mul", operator.mul, operator.mul)
_arithmetic("neg", operator.neg, operator.neg)
_arithmetic("floor_divide floordiv", _floor_divide, lambda a, b: a // _nonzero(b))
_arithmetic("remainder", _remainder, lambda a, b: a % _nonzero(b))
_arithmetic("abs prim::abs", abs, lambda a: dims.maximum(a, -a))
_arithmetic("minimum prim::min sym_min", lambda a, b: _promoted(a if a < b else b, a, b), dims.minimum)
_arithmetic("maximum prim::max sym_max", lambda a, b: _promoted(a if a > b else b, a, b), dims.maximum)
_arithmetic("eq", operator.eq, lambda a, b: truth(dims.equal(a, b)))
_arithmetic("ne", operator.ne, lambda a, b: truth(1 - dims.equal(a, b)))
_arithmetic("lt", operator.lt, lambda a, b: truth(dims.less(a, b)))
_arithmetic("le", operator.le, lambda a, b: truth(dims.at_most(a, b)))
_arithmetic("gt", operator.gt, lambda a, b: truth(dims.less(b, a)))
_arithmetic("ge", operator.ge, lambda a, b: truth(dims.at_most(b, a)))
_arithmetic("bitwise_and __and__", operator.and_, None)
_arithmetic("bitwise_or __or__", operator.or_, None)
_arithmetic("bitwise_xor __xor__", operator.xor, None)
_arithmetic("__lshift__", lambda a, b: a << min(b, 64), None)
_arithmetic("__rshift__", operator.rshift, None)
_arithmetic("logical_not __not__ sym_not", operator.not_, None)
_arithmetic("div", _ieee(np.divide), None, floating=True)
_arithmetic("pow", _ieee(np.power), None, floating=True)
_arithmetic("round", _ieee(np.rint), None, floating=True)
_arithmetic("abs fabs", _ieee(np.fabs), None, floating=True)
for _name in _AS_IN_NUMPY.split():
    _arithmetic(_name, _ieee(getattr(np, _name)), None, floating=True)
for _name in ["sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2"]:
    _arithmetic(f"a{_name}", _ieee(getattr(np, f"arc{_name}")), None, floating=True)
for _name in ("erf", "erfc"):
    _arithmetic(_name, getattr(math, _name), None, floating=True)
_arithmetic("lgamma", _as_in_c(math.lgamma, lambda x: math.inf), None, floating=True)
_arithmetic("deg2rad radians", math.radians, None, floating=True)
_arithmetic("rad2deg degrees", math.degrees, None, floating=True)


@script("log", all_numbers)
def log(x: Item, base: Item = None) -> Item:
    if base is not None:
        return _ieee(np.divide)(log(concrete(x)), log(concrete(base)))
    return _ieee(np.log)(x) if _is_known(x) else Number(t.log(to_tensor(x, FLOAT64)).value)


@script("Float FloatImplicit sym_float", all_numbers)
def to_float(x: Item) -> Item:
    return float(x) if _is_known(x) else Number(to_tensor(x, FLOAT64).value)


@script("Bool", all_numbers)
def to_bool(x: Item) -> Item:
    if isinstance(x, Expr):
        return truth(1 - dims.equal(x, 0))
    return Number(t.cast(x, BOOL).value) if isinstance(x, Number) else bool(x)


def _rounding(names: str, known: Callable[[Item], int], native: Callable[[Tensor], Tensor]) -> None:
    @script(names, all_numbers)
    def to_int(x: Item) -> Dim:
        if isinstance(x, Number):
            return t.to_dims(t.cast(native(x) if x.dtype == FLOAT64 else x, INT64))[0]
        return x if isinstance(x, Expr) else known(x) if abs(x) < 2**63 else -(2**63)  # As on x86-64.


_rounding("Int IntImplicit sym_int trunc", int, t.trunc)
_rounding("floor", math.floor, t.floor)
_rounding("ceil", math.ceil, t.ceil)

script("ScalarImplicit", all_numbers)(lambda x: x)
script("Int", first_is(str))(int)
script("Float", first_is(str))(float)
script("Complex", all_numbers)(lambda *parts: complex(*map(concrete, parts)))
script("angle", all_numbers)(lambda z: cmath.phase(concrete(z)))
script("polar", all_numbers)(_as_in_c(cmath.rect, lambda radius, angle: complex(math.nan, math.nan)))
script("frexp", all_numbers)(lambda x: math.frexp(concrete(x)))
script("ldexp", all_numbers)(_as_in_c(math.ldexp, lambda x, exponent: math.copysign(math.inf, x)))
script("gcd", all_numbers)(lambda a, b: math.gcd(concrete(a), concrete(b)))
script("factorial", all_numbers)(lambda n: wrapped(math.factorial(min(concrete(n), _FIRST_ZERO_FACTORIAL))))
script("gamma", all_numbers)(_as_in_c(math.gamma, lambda x: math.nan if x < 0 else math.copysign(math.inf, x)))
script("modf", all_numbers)(lambda x: math.modf(concrete(x)))
script("mathremainder", all_numbers)(_as_in_c(math.remainder, lambda a, b: math.nan))
script("divmod", all_numbers)(lambda a, b: (wrapped(a // _nonzero(b)), a % b))
script("__round_to_zero_floordiv", all_numbers)(lambda a, b: int(Fraction(concrete(a), concrete(b))))
script("__derive_index")(lambda index, start, step: start + index * step)


@script("__range_length")
def range_length(start: Dim, stop: Dim, step: Dim) -> Dim:
    step = concrete(step)
    if step == 0:
        raise RunError("range() arg 3 must not be zero")
    span, stride = (stop - start, step) if concrete(step) > 0 else (start - stop, -step)
    return dims.ceil_divide(dims.maximum(span, 0), stride)


@script("sym_pow")
def power(base: Item, exponent: Item) -> Item:
    """Python's `**`, which unlike TorchScript's gives an int from ints."""
    exponent = concrete(exponent)
    if isinstance(base, Expr) and isinstance(exponent, int) and exponent >= 0:
        return dims.product([base] * exponent)
    return concrete(base) ** exponent


script("sym_ite prim::IfThenElse")(lambda condition, if_true, if_false: if_true if concrete(condition) else if_false)
