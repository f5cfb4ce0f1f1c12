"""Elementwise primitives, reductions and sorting, as ONNX.

ONNX's types for an operator grew opset by opset, and runtimes implement fewer still. So small integers are computed
with as int32, and what an old opset lacks is spelled out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from fuseline import trace as t
from fuseline.codegen.math import coefficients
from fuseline.errors import UnsupportedError
from fuseline.export import layers
from fuseline.export.define import Site, made_by, op, ops, translates
from fuseline.ir.dims import Dim
from fuseline.ir.onnx_dtypes import code_of
from fuseline.ir.types import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, UINT32, UINT64, DType, TensorType
from fuseline.prims.reductions import identity_of
from fuseline.random_streams import seed_of
from fuseline.trace import Tensor
from fuseline.trace.elementwise import apply

_SAME = {name: name.title() for name in ("neg", "abs", "sqrt", "exp", "log", "tanh", "sigmoid", "sin", "cos")}
_SAME |= {name: name.title() for name in ("floor", "ceil", "add", "sub", "mul", "div")}
_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}


def _common(x: Tensor) -> Tensor:
    """`x` in a type that every runtime computes with."""
    if x.dtype in FLOATS or x.dtype in (INT32, INT64, UINT64):
        return x
    return t.cast(x, INT64 if x.dtype == UINT32 else INT32)


def _compute(site: Site, name: str, *operands: Tensor, **attrs: object) -> Tensor:
    operands, result = tuple(map(_common, operands)), site.node.output
    return t.cast(op(name, operands[0].dtype, result.shape, *operands, **attrs), result.dtype)


def _define_same(name: str, onnx_name: str) -> None:
    translates(name)(lambda site, *operands: _compute(site, onnx_name, *operands))


def _define_logic(name: str) -> None:
    @translates(name)
    def logic(site: Site, *operands: Tensor) -> Tensor:
        if operands[0].dtype == BOOL:
            return site.op(name.title(), *operands)
        site.need(18, f"a bitwise {name}")
        return site.op(f"Bitwise{name.title()}", *operands)


def _define_extreme(name: str) -> None:
    @translates(name)
    def extreme(site: Site, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype == BOOL:
            return a | b if name == "max" else a & b
        if a.dtype not in FLOATS and site.opset < 12:
            return t.where(a < b if name == "min" else b < a, a, b)
        if name == "max" and a.dtype in FLOATS and b.array is not None and b.rank == 0 and b.array == 0:
            return site.op("Relu", a)
        return _compute(site, name.title(), a, b)


for _name, _onnx_name in _SAME.items():
    _define_same(_name, _onnx_name)
for _name in "and", "or", "xor", "not":
    _define_logic(_name)
for _name in "max", "min":
    _define_extreme(_name)


@translates("cast")
def cast(site: Site, x: Tensor, dtype: DType) -> Tensor:
    if x.dtype in FLOATS and dtype not in FLOATS and dtype != BOOL and dtype.itemsize < 4:
        return t.cast(t.cast(x, INT64), dtype)  # ONNX promises to wrap only from an integer.
    return site.op("Cast", x, to=code_of(dtype))


@translates("bitcast")
def bitcast(site: Site, x: Tensor, dtype: DType) -> Tensor:
    if x.dtype not in FLOATS and dtype not in FLOATS:
        return t.cast(x, dtype)
    site.need(26, "reading a float's bits")
    return site.op("BitCast", x, to=code_of(dtype))


@translates("select")
def select(site: Site, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == BOOL:
        return (condition & a) | (~condition & b)
    a, b = (t.cast(x, INT64) if x.dtype == UINT64 else _common(x) for x in (a, b))
    return t.cast(op("Where", a.dtype, site.node.output.shape, condition, a, b), site.node.output.dtype)


@translates("lt")
def less(site: Site, a: Tensor, b: Tensor) -> Tensor:
    bits = made_by(a, "bitcast")
    if bits and bits.inputs[0].dtype in FLOATS and b.rank == 0 and b.array == 0:  # The sign bit, which -0.0 has too.
        x = Tensor(bits.inputs[0])
        return (x < 0) | (1 / x < 0)
    return site.op("Less", _common(a), _common(b))


@translates("le")
def at_most(site: Site, a: Tensor, b: Tensor) -> Tensor:
    return site.op("LessOrEqual", _common(a), _common(b)) if site.opset >= 12 else (a < b) | t.equal(a, b)


@translates("eq")
def equal(site: Site, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in FLOATS and site.opset < 11:
        return ~((a < b) | (b < a) | op("IsNaN", BOOL, a.shape, a) | op("IsNaN", BOOL, b.shape, b))
    return site.op("Equal", _common(a), _common(b))


@translates("pow")
def power(site: Site, base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype not in FLOATS:
        site.need(12, "an integer power")
    return _compute(site, "Pow", base, exponent)


@translates("rem")
def remainder(site: Site, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype not in FLOATS:
        return a - a / b * b
    site.need(10, "the remainder of floats")
    return site.op("Mod", a, b, fmod=1)


@translates("trunc")
def truncate(site: Site, x: Tensor) -> Tensor:
    return t.where(x < 0, t.ceil(x), t.floor(x))


@translates("round")
def round_even(site: Site, x: Tensor) -> Tensor:
    if site.opset >= 11:
        return site.op("Round", x)
    low = t.floor(x)
    is_odd = t.floor(low * 0.5) * 2 < low
    return t.where((x - low > 0.5) | (t.equal(x - low, 0.5) & is_odd), low + 1, low)


@translates("expm1")
def expm1(site: Site, x: Tensor) -> Tensor:
    return site.op("Expm1", x) if site.opset >= 29 else t.tanh(x * 0.5) * (t.exp(x) + 1)


def _polynomial(x: Tensor, terms: Sequence[float]) -> Tensor:
    return functools.reduce(lambda total, term: total * x + term, reversed(terms[:-1]), t.constant(terms[-1], x.dtype))


@translates("erf")
def erf(site: Site, x: Tensor) -> Tensor:
    """onnxruntime has no Erf in float64, so that is written out as generated code computes it."""
    if x.dtype != FLOAT64:
        return site.op("Erf", x)
    a = t.where(abs(x) > 6, 6, abs(x))
    near = x * _polynomial(a * a, coefficients.ERF[FLOAT64])
    far = 1 - t.exp(-a * a) * _polynomial((a - 1) / (a + 3), coefficients.ERFC_SCALED[FLOAT64])
    return t.where(a < 1, near, t.where(x < 0, -far, far))


def _atan(x: Tensor) -> Tensor:
    """onnxruntime has no Atan in float64. One step of Newton's method doubles the digits of the one in float32."""
    if x.dtype != FLOAT64:
        return op("Atan", x.dtype, x.shape, x)
    small = t.where(abs(x) > 1, 1 / x, x)
    rough = t.cast(_atan(t.cast(small, FLOAT32)), FLOAT64)
    sine = t.sin(rough)
    cosine = t.sqrt(1 - sine * sine)
    angle = rough + (small * cosine - sine) / (cosine + small * sine)
    return t.where(x > 1, math.pi / 2 - angle, t.where(x < -1, -math.pi / 2 - angle, angle))


@translates("log1p")
def log1p(site: Site, x: Tensor) -> Tensor:
    if site.opset >= 29:
        return site.op("Log1p", x)
    rounded = x + 1  # The ratio below undoes this sum's rounding error.
    plain = t.log(rounded)
    return t.where(abs(x) < 0.5, t.where(t.equal(rounded, 1), x, plain * (x / (rounded - 1))), plain)


@translates("atan2")
def atan2(site: Site, y: Tensor, x: Tensor) -> Tensor:
    if x.rank == 0 and x.array == 1:
        return _atan(y)
    unit = t.constant(1, y.dtype)
    y_sign, x_sign = (t.where((v < 0) | (1 / v < 0), -1, unit) for v in (y, x))
    diagonal = t.where(t.equal(y, 0), 0, y_sign * x_sign)  # y / x where |y| == |x|, even for 0 / 0 and inf / inf.
    angle = _atan(t.where(t.equal(abs(y), abs(x)), diagonal, y / x))
    return t.where(x_sign < 0, angle + y_sign * math.pi, angle)


def _shift(site: Site, x: Tensor, count: Tensor, direction: str) -> Tensor:
    site.need(11, "a bit shift")
    bits, places = t.cast(x, UINT64), t.cast(count, UINT64)
    return t.cast(op("BitShift", UINT64, site.node.output.shape, bits, places, direction=direction), x.dtype)


@translates("shl")
def shift_left(site: Site, x: Tensor, count: Tensor) -> Tensor:
    return _shift(site, x, count, "LEFT")


@translates("shr")
def shift_right(site: Site, x: Tensor, count: Tensor) -> Tensor:
    if x.dtype.kind == "u":
        return _shift(site, x, count, "RIGHT")
    shifted = _shift(site, t.where(x < 0, -1 - x, x), count, "RIGHT")
    return t.where(x < 0, -1 - shifted, shifted)


@translates("entropy")
def entropy(site: Site, stream: str = "") -> Tensor:
    seed = seed_of(stream)
    attrs = {"shape": [2], "dtype": code_of(FLOAT64), "high": 2.0**31} | ({} if seed is None else {"seed": seed})
    draws = t.cast(op("RandomUniform", FLOAT64, [2], **attrs), INT64)
    return t.cast(draws[0] * 2**31 + draws[1], UINT64)


@translates("reduce")
def reduce(site: Site, x: Tensor, combine: str, axes: tuple[int, ...]) -> Tensor:
    if (pooled := layers.as_pool(site, x, combine, axes)) is not None:
        return pooled
    wide = t.cast(x, INT64) if x.dtype == UINT64 and combine in ("add", "mul") else _common(x)
    shape = site.node.output.shape
    if site.opset >= (13 if combine == "add" else 18):
        total = op(_REDUCTIONS[combine], wide.dtype, shape, wide, t.from_dims(axes))
    else:
        total = op(_REDUCTIONS[combine], wide.dtype, shape, wide, axes=axes)
    return total > 0 if x.dtype == BOOL else t.cast(total, x.dtype)


@translates("scan")
def scan(site: Site, x: Tensor, combine: str, axis: int) -> Tensor:
    if site.opset >= {"add": 11, "mul": 26}.get(combine, math.inf):
        return _compute(site, "CumSum" if combine == "add" else "CumProd", x, t.constant(axis))
    rows = t.move_axis(x, axis, 0)

    def step(index: Tensor, carried: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        total = apply(combine, carried[0], t.gather(rows, [index]))
        return None, [total], [total]

    start = t.full(rows.shape[1:], identity_of(combine, x.dtype), x.dtype)
    return t.move_axis(t.loop(rows.shape[0], None, [start], step)[1][0], 0, axis)


@translates("argsort")
def argsort(site: Site, x: Tensor, descending: bool, count: Dim | None = None) -> Tensor:
    x, count = _common(x), x.shape[-1] if count is None else count
    types = [TensorType(dtype, (*x.shape[:-1], count)) for dtype in (x.dtype, INT64)]
    if site.opset >= 11:
        return ops("TopK", types, x, t.from_dims([count]), largest=int(descending))[1]
    if x.dtype not in FLOATS or (site.opset < 10 and not isinstance(count, int)):
        raise UnsupportedError("sorting integers, or along a dynamic axis, needs opset 11 or newer")
    keys = x if descending else -x
    _, order = ops("TopK", types, keys, t.from_dims([count])) if site.opset == 10 else ops("TopK", types, keys, k=count)
    return order
