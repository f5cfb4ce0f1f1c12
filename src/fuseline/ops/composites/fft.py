"""`fsl::fft`: the Fourier transforms that one kernel does, of lengths that have only small factors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.ir.graph import Value
from fuseline.ir.types import FLOAT32, FLOAT64, DType, TensorType
from fuseline.ops.composites import fourier_products as products
from fuseline.ops.composites.fourier_products import Parts
from fuseline.prims.define import expect
from fuseline.trace import Tensor
from fuseline.trace.composite import register

RADICES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)
FOLD = 16  # The columns of a row that one kernel folds: whole vectors on every CPU.
_LONGEST_FOLDED = 2**15


def _definition(
    roots: Tensor,
    *parts: Tensor,
    length: int,
    count: int,
    inverse: bool,
    to_real: bool,
    from_rows: bool,
    to_rows: bool,
    folded: bool,
) -> Tensor:
    """The first `count` coefficients of each row or column of a batch of matrices, as rows or columns of pairs.

    `parts` are a complex signal or a real one, or with `to_real` half of a Hermitian spectrum. The last two need an
    even `length`. The rest is for the kernels. `roots` has real parts above imaginary ones: the powers of the root of
    unity, and then, if each row is to be `folded` into a matrix, the twiddles for that.
    """
    layout = {"to_real": to_real, "from_rows": from_rows, "to_rows": to_rows, "folded": folded}
    _result_type(*(x.value for x in (roots, *parts)), length=length, count=count, **layout)  # IR text comes unchecked.
    real, *imaginary = (part if from_rows else t.swap_axes(part, 1, 2) for part in parts)
    if to_real:
        y = products.real_transform(real, imaginary[0], inverse, length)
    else:
        y = t.stack(products.transform(real, imaginary[0] if imaginary else None, inverse, count), -1)
    return y if to_rows else t.swap_axes(y, 1, 2)


def _extents(length: int, from_real: bool, to_real: bool) -> tuple[int, int]:
    """The length of the complex transform that does the work, and how many results do not mirror others."""
    return length // 2 if from_real or to_real else length, length // 2 + 1 if from_real else length


def _result_type(roots: Value, x: Value, /, *imaginary: Value, **attrs: Any) -> TensorType:
    length, count, to_real = attrs["length"], attrs["count"], attrs["to_real"]
    expect(len(x.shape) == 3 and x.dtype in (FLOAT32, FLOAT64), "fft takes a batch of matrices of float32 or float64")
    expect([part.type for part in imaginary] in ([x.type], [x.type] * to_real), "fft needs two parts of one type")
    size, whole = _extents(length, not imaginary, to_real)
    expect(size > 1 and is_smooth(length) and length in (size, 2 * size), f"fft cannot have length {length}")
    given = size + 1 if to_real else length
    expect(x.shape[2 if attrs["from_rows"] else 1] == given, f"fft needs signals of {given}, not shape {x.shape}")
    expect(count == length or (0 < count < length and not to_real), f"fft cannot give {count} of {length} elements")
    can_fold = attrs["from_rows"] and attrs["to_rows"] and x.shape[0] == 1 and count == whole and folds(size)
    expect(can_fold or not attrs["folded"], "fft cannot fold these signals")
    table = TensorType(x.dtype, (2, length + size * attrs["folded"]))
    expect(roots.type == table, f"fft needs roots of type {table}")
    plane = x.shape[1 if attrs["from_rows"] else 2], attrs["count"]
    pair = () if attrs["to_real"] else (2,)
    return TensorType(x.dtype, (x.shape[0], *(plane if attrs["to_rows"] else plane[::-1]), *pair))


register(_definition, "fft", lambda node: [_result_type(*node.inputs, **node.attrs)])


def fft(
    parts: list[Tensor], length: int, count: int, inverse: bool, from_rows: bool, to_rows: bool, to_real: bool = False
) -> Tensor:
    (size, whole), table = _extents(length, len(parts) == 1, to_real), powers(np.arange(length), length, inverse)
    folded = from_rows and to_rows and parts[0].shape[0] == 1 and count == whole and folds(size)
    if folded:
        table = np.append(table, powers(np.outer(np.arange(size // FOLD), np.arange(FOLD)), size, inverse))
    layout = {"to_real": to_real, "from_rows": from_rows, "to_rows": to_rows, "folded": folded}
    roots = t.stack(complex_constant(table, parts[0].dtype))
    return t.emit("fft", roots, *parts, length=length, count=count, inverse=inverse, **layout)


def folds(size: int) -> bool:
    return size % FOLD**2 == 0 and size <= _LONGEST_FOLDED and is_smooth(size)


def powers(exponents: np.ndarray, length: int, inverse: bool) -> np.ndarray:
    return np.asarray(np.exp(exponents % length * ((2j if inverse else -2j) * math.pi / length)))


def complex_constant(z: np.ndarray, dtype: DType) -> Parts:
    real, imaginary = (t.constant(np.where(abs(part) < 1e-15, 0, part), dtype) for part in (z.real, z.imag))
    return real, imaginary


def is_smooth(length: int, primes: tuple[int, ...] = RADICES) -> bool:
    return pow(math.prod(primes), length.bit_length(), length) == 0
