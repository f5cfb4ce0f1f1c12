"""Discrete Fourier transforms of any length, as matrix products. Complex values are a real and an imaginary tensor.

This form is exported, serves lengths that are symbols or short primes, and is the reference for the fast transform.
"""

from __future__ import annotations

import math

import numpy as np

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOAT64, DType
from fuseline.trace import Tensor

Parts = tuple[Tensor, Tensor]

_LONGEST_PRODUCT = 512  # Up to this length one dense product runs faster than two short ones and their transposes.


def roots(rows: Dim, columns: Dim, length: Dim, inverse: bool, dtype: DType) -> Parts:
    """`exp(-2 pi i r c / length)`, conjugated for the inverse. Reducing `r c` first keeps the angle exact."""
    turn = 2 * math.pi if inverse else -2 * math.pi
    if isinstance(rows, int) and isinstance(columns, int) and isinstance(length, int):
        angles = np.outer(np.arange(rows), np.arange(columns)) % length * (turn / length)
        # Zeros must be exact: the sign of a rounding error would decide the phase of a real coefficient.
        cosine, sine = (t.constant(np.where(abs(f) < 1e-15, 0, f), dtype) for f in (np.cos(angles), np.sin(angles)))
        return cosine, sine
    steps = t.fmod(t.iota(rows)[:, None] * t.iota(columns), length)
    angle = t.cast(steps, FLOAT64) * turn / length
    return t.cast(t.cos(angle), dtype), t.cast(t.where(t.equal(steps * 2, length), 0, t.sin(angle)), dtype)


def is_own_mirror(count: Dim, length: Dim) -> Tensor:
    """Which of the first `count` coefficients are real for every real signal: the DC and Nyquist bins."""
    return t.equal(t.iota(count), 0) | t.equal(t.iota(count) * 2, length)


def multiply(a: Parts, b: Parts) -> Parts:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def is_long(length: Dim) -> bool:
    """A long transform is compiled for its one length, which an exported file cannot be."""
    return (isinstance(length, int) or not t.current().for_export) and bool(
        t.holds(dims.less(_LONGEST_PRODUCT, length))
    )


def transform(real: Tensor, imaginary: Tensor | None, inverse: bool, count: Dim) -> Parts:
    """The first `count` unscaled coefficients along the last axis."""
    length = real.shape[-1]
    if is_long(length):
        length = t.specialize(length)
    # A lone factor of two is split off first, as NumPy's FFT does: half the products, and rounding closer to its own.
    if imaginary is not None and isinstance(length, int) and 2 < length <= _LONGEST_PRODUCT and length % 4 == 2:
        y = _in_two_stages(real, imaginary, inverse, 2, length // 2)
        return t.narrow(y[0], -1, 0, count), t.narrow(y[1], -1, 0, count)
    if not isinstance(length, int) or length <= _LONGEST_PRODUCT:
        cosine, sine = roots(length, count, length, inverse, real.dtype)
        if imaginary is None:
            return real @ cosine, real @ sine
        return real @ cosine - imaginary @ sine, real @ sine + imaginary @ cosine
    factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    if factor > 1:
        y = _in_two_stages(real, imaginary, inverse, factor, length // factor)
    else:
        y = _by_convolution(real, imaginary, inverse, length)
    if imaginary is None:
        y = y[0], t.where(is_own_mirror(length, length), 0, y[1])
    return t.narrow(y[0], -1, 0, count), t.narrow(y[1], -1, 0, count)


def _in_two_stages(real: Tensor, imaginary: Tensor | None, inverse: bool, rows: int, columns: int) -> Parts:
    """One Cooley-Tukey step: transform down the columns, twiddle, and transform along the rows."""
    batch = real.shape[:-1]

    def by_columns(x: Tensor) -> Tensor:
        return t.swap_axes(t.reshape(x, [*batch, rows, columns]), -1, -2)

    y = transform(by_columns(real), None if imaginary is None else by_columns(imaginary), inverse, rows)
    y = multiply(y, roots(columns, rows, rows * columns, inverse, real.dtype))
    y = transform(t.swap_axes(y[0], -1, -2), t.swap_axes(y[1], -1, -2), inverse, columns)
    first, second = (t.reshape(t.swap_axes(part, -1, -2), [*batch, rows * columns]) for part in y)
    return first, second


def _by_convolution(real: Tensor, imaginary: Tensor | None, inverse: bool, length: int) -> Parts:
    """Bluestein's algorithm, for a prime length: a convolution with a chirp, done at a power of two."""
    padded = 1 << (2 * length - 2).bit_length()
    angles = np.arange(length) ** 2 % (2 * length) * ((math.pi if inverse else -math.pi) / length)
    chirp = t.constant(np.cos(angles), real.dtype), t.constant(np.sin(angles), real.dtype)
    mirrored = np.concatenate([angles, np.zeros(padded - 2 * length + 1), angles[:0:-1]])
    kernel = t.constant(np.cos(mirrored) / padded, real.dtype), t.constant(-np.sin(mirrored) / padded, real.dtype)
    y = (real * chirp[0], real * chirp[1]) if imaginary is None else multiply((real, imaginary), chirp)
    y = transform(resize(y[0], -1, padded), resize(y[1], -1, padded), False, padded)
    return multiply(transform(*multiply(y, transform(*kernel, False, padded)), True, length), chirp)


def resize(x: Tensor, axis: int, length: Dim) -> Tensor:
    """`x` cut, or padded with zeros, to `length` along `axis`."""
    axis = x.axis(axis)
    return t.pad(x, [0] * x.rank, [length - size if other == axis else 0 for other, size in enumerate(x.shape)])


def as_one_sided(real: Tensor, imaginary: Tensor, length: Dim) -> Parts:
    """Half of a Hermitian spectrum, weighted so that the real part of its transform is that of the whole."""
    alone = is_own_mirror(real.shape[-1], length)
    return t.where(alone, real, real * 2), t.where(alone, 0, imaginary * 2)


def real_transform(real: Tensor, imaginary: Tensor, inverse: bool, length: Dim) -> Tensor:
    """The real signal whose spectrum starts with these `length // 2 + 1` coefficients, along the last axis."""
    a, b = as_one_sided(real, imaginary, length)
    if is_long(length):
        return transform(resize(a, -1, length), resize(b, -1, length), inverse, length)[0]
    cosine, sine = roots(a.shape[-1], length, length, inverse, a.dtype)
    return a @ cosine - b @ sine
