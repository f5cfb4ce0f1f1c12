"""Complex numbers: their parts, and their arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.types import BOOL
from fuseline.ops.aten import layouts
from fuseline.ops.aten.arguments import Complex, Ints, Numeric, Single
from fuseline.ops.aten.arithmetic import with_in_place
from fuseline.ops.aten.define import aten, pointwise
from fuseline.ops.aten.dtypes import convert
from fuseline.ops.aten.views import diagonal, select, transpose_matrices, view
from fuseline.ops.composites import arithmetic
from fuseline.ops.composites import einsum as summation
from fuseline.ops.composites.fourier import Parts, multiply
from fuseline.trace import Tensor, views
from fuseline.trace.views import TorchTensor, ViewStep, from_parts, parts


@view("view_as_real", copies="view_as_real_copy")
def view_as_real(x: TorchTensor) -> TorchTensor:
    if not x.is_complex:
        raise OperandError(f"expected a complex tensor, but got {x.dtype}")
    return views.reinterpret(x, False)


@view("view_as_complex", copies="view_as_complex_copy")
def view_as_complex(x: TorchTensor) -> TorchTensor:
    if x.dtype not in views.COMPLEX_OF:
        raise UnsupportedError(f"complex numbers made of {x.dtype} are not supported")
    t.require(dims.equal(x.shape[x.axis(-1)], 2), "pairs of reals need a last axis of 2, not shape {}", x.shape)
    return views.reinterpret(views.strided_slice(x, {x.rank - 1: (0, 1, 2)}), True)


@view("real")
def real(x: TorchTensor) -> TorchTensor:
    return select(view_as_real(x), -1, 0) if x.is_complex else x


@view("imag")
def imag(x: TorchTensor) -> TorchTensor:
    return select(view_as_real(x), -1, 1)


def _conjugate_pairs(pairs: Tensor) -> Tensor:
    return t.where(t.constant([False, True]), -pairs, pairs)


@view("conj", "_conj", copies="_conj_copy")
def conj(x: TorchTensor) -> TorchTensor:
    return x.view(ViewStep(_conjugate_pairs, lambda _, new: _conjugate_pairs(new)), x.strides) if x.is_complex else x


@aten("conj_physical", "_conj_physical", view=True)
def conj_physical(x: TorchTensor) -> Tensor:
    return views.copy(conj(x), layouts.like_first(x.shape, [x])) if x.is_complex else x


@view("mH", "adjoint", "matrix_H")
def adjoint(x: TorchTensor) -> TorchTensor:
    return conj(transpose_matrices(x))


@pointwise("complex")
def complex_(real: Tensor, imag: Tensor) -> Tensor:
    return from_parts(real, imag)


@pointwise("polar")
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    return from_parts(*_polar(abs, angle))


def _polar(size: Tensor, angle: Tensor) -> Parts:
    return size * t.cos(angle), size * t.sin(angle)


def _divide(a: Parts, b: Parts) -> Parts:
    """Scaling by the divisor's larger part keeps its square in range."""
    scale = t.maximum(abs(b[0]), abs(b[1]))
    c, d = b[0] / scale, b[1] / scale
    top, bottom = multiply(a, (c, -d)), (c * c + d * d) * scale
    first, second = (
        t.where(t.equal(scale, 0), part / scale, value / bottom) for part, value in zip(a, top, strict=True)
    )
    return first, second


def _log(z: Parts) -> Parts:
    return t.log(arithmetic.hypot(*z)), t.atan2(z[1], z[0])


def _exp(z: Parts) -> Parts:
    return _polar(t.exp(z[0]), z[1])


def _sqrt(z: Parts) -> Parts:
    larger = t.sqrt((arithmetic.hypot(*z) + abs(z[0])) * 0.5)
    smaller = t.where(t.equal(larger, 0), 0, abs(z[1]) / (2 * larger))
    return t.where(z[0] >= 0, larger, smaller), arithmetic.copy_sign(t.where(z[0] >= 0, smaller, larger), z[1])


def _sign(z: Parts) -> Parts:
    size = arithmetic.hypot(*z)
    size = t.where(t.equal(size, 0), 1, size)
    return z[0] / size, z[1] / size


def _power(z: Parts, exponent: Parts) -> Parts:
    y, at_origin = _exp(multiply(exponent, _log(z))), _equal(z, (t.constant(0, z[0].dtype),) * 2)
    return t.where(at_origin, t.power(0, exponent[0]), y[0]), t.where(at_origin, 0, y[1])


def _equal(a: Parts, b: Parts) -> Tensor:
    return t.equal(a[0], b[0]) & t.equal(a[1], b[1])


def _joined(result: Parts | Tensor) -> Tensor:
    return result if isinstance(result, Tensor) else from_parts(*result)


def _unary(names: list[str], function: Callable[[Parts], Parts | Tensor]) -> None:
    @pointwise(*names)
    def operator(x: Complex) -> Tensor:
        return _joined(function(parts(x)))


def _binary(names: list[str], function: Callable[[Parts, Parts], Parts | Tensor]) -> None:
    @pointwise(*names)
    def operator(x: Complex, other: Complex) -> Tensor:
        return _joined(function(parts(x), parts(other)))


_unary(["abs", "absolute"], lambda z: arithmetic.hypot(*z))
_unary(["angle"], lambda z: t.atan2(z[1], z[0]))
_unary(["isnan"], lambda z: t.is_nan(z[0]) | t.is_nan(z[1]))
_unary(["isfinite"], lambda z: arithmetic.is_finite(z[0]) & arithmetic.is_finite(z[1]))
_unary(["isreal"], lambda z: t.equal(z[1], 0))
_unary(with_in_place("neg negative"), lambda z: (-z[0], -z[1]))
_unary(with_in_place("square"), lambda z: multiply(z, z))
_unary(with_in_place("reciprocal"), lambda z: _divide((t.constant(1, z[0].dtype), t.constant(0, z[0].dtype)), z))
_unary(with_in_place("exp"), _exp)
_unary(with_in_place("log"), _log)
_unary(with_in_place("sqrt"), _sqrt)
_unary(with_in_place("sgn"), _sign)
_binary(with_in_place("mul multiply"), multiply)
_binary(with_in_place("div divide true_divide"), _divide)
_binary(with_in_place("pow"), _power)
_binary(["eq"], _equal)
_binary(["ne", "not_equal"], lambda a, b: ~_equal(a, b))


def _scaled(x: Tensor, alpha: Any) -> Parts:
    return parts(x) if alpha == 1 else multiply(parts(x), parts(convert(alpha, x.dtype)))


@pointwise("add", "add_")
def add(x: Complex, other: Complex, alpha: Numeric = 1) -> Tensor:
    return from_parts(*(a + b for a, b in zip(parts(x), _scaled(other, alpha), strict=True)))


@pointwise("sub", "sub_", "subtract", "subtract_")
def sub(x: Complex, other: Complex, alpha: Numeric = 1) -> Tensor:
    return from_parts(*(a - b for a, b in zip(parts(x), _scaled(other, alpha), strict=True)))


@pointwise("rsub")
def rsub(x: Complex, other: Complex, alpha: Numeric = 1) -> Tensor:
    return sub(other, x, alpha)


@pointwise("where")
def where(condition: Tensor, self: Complex, other: Complex) -> Tensor:
    return from_parts(*(t.where(t.cast(condition, BOOL), a, b) for a, b in zip(parts(self), parts(other), strict=True)))


@aten("masked_fill", "masked_fill_")
def masked_fill(x: Complex, mask: Tensor, value: Numeric) -> Tensor:
    return where(mask, convert(value, x.dtype), x)


def _product(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, other: Tensor) -> Tensor:
    (a, b), (c, d) = parts(x), parts(other)
    return from_parts(function(a, c) - function(b, d), function(a, d) + function(b, c))


@aten("matmul", "mm", "bmm", "mv", "dot")
def matmul(x: Complex, other: Complex) -> Tensor:
    return _product(t.matmul, x, other)


@aten("einsum", layout=layouts.einsum, view=True, source=1)
def einsum_of_one(equation: str, tensors: Single, path: Ints | None = None) -> Tensor:
    """With nothing to sum it is a view."""
    (x,), ((labels,), wanted) = tensors, summation.parse(equation, tensors)
    if set(labels) != set(wanted):
        return einsum(equation, tensors)
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        first = labels.index(repeated)
        second = labels.index(repeated, first + 1)
        t.require(dims.equal(x.shape[first], x.shape[second]), "shape {} has no diagonal for this equation", x.shape)
        x = diagonal(x, 0, first, second)
        labels = [*(label for axis, label in enumerate(labels) if axis not in (first, second)), repeated]
    return views.transpose(x, [labels.index(label) for label in wanted])


@aten("einsum", layout=layouts.einsum)
def einsum(equation: str, tensors: list[TorchTensor], path: Ints | None = None) -> Tensor:
    if not any(x.is_complex for x in tensors):
        return summation.einsum(equation, tensors)
    if len(tensors) != 2:
        raise UnsupportedError("a complex einsum is supported only for two operands")
    return _product(lambda a, b: summation.einsum(equation, [a, b]), *tensors)
