"""Fourier transforms of any length. Complex values are a real and an imaginary tensor.

`fsl::fft` transforms many signals side by side, if their length has only small factors. A signal that is long, or has
few others beside it, is folded into a matrix, whose columns and then rows are such signals. One kernel does both for a
row whose length allows it, and otherwise it takes two.
"""

from __future__ import annotations

import math

import numpy as np

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ops.composites import fourier_products as products
from fuseline.ops.composites.fft import FOLD, complex_constant, fft, folds, is_smooth, powers
from fuseline.ops.composites.fourier_products import Parts, is_own_mirror, multiply, resize
from fuseline.trace import Tensor

__all__ = ["Parts", "dft", "is_own_mirror", "multiply", "real_dft", "resize", "stft"]

_LONGEST = 2048  # Complex elements. A vector of such signals, twice over, stays in the second cache.
_LONGEST_ALONE = 256  # Up to this length, idle lanes cost less than a second kernel.
_LONGEST_DENSE = 60  # Up to this length, a product costs less than Bluestein's two transforms.
_FEW_SIGNALS = 6


def _is_folded_row(x: Tensor, axis: int, length: int, is_real: bool) -> bool:
    is_row = dims.nominal(dims.product(x.shape[axis + 1 :])) < _FEW_SIGNALS
    return is_row and length % 2 == 0 and folds(length // 2 if is_real else length)


def _split(pairs: Tensor) -> Parts:
    return pairs[..., 0], pairs[..., 1]


def _fast_length(length: Dim, is_real: bool) -> int | None:
    """`length` as a number, unless the transform is to be a product."""
    if t.current().for_export or not (isinstance(length, int) or products.is_long(length)):
        return None
    known = t.specialize(length)
    return known if known > _LONGEST_DENSE * (3 if is_real else 1) or (known > 2 and is_smooth(known)) else None


def _is_one_kernel(length: int, signals: Dim, is_real: bool) -> bool:
    longest = _LONGEST if dims.nominal(signals) >= _FEW_SIGNALS else _LONGEST_ALONE
    return is_smooth(length) and length <= longest * (2 if is_real else 1)


def _along(parts: list[Tensor], axis: int, length: int, count: int, inverse: bool, to_real: bool = False) -> Tensor:
    """One kernel. It takes the signals where they lie, unless they are columns that would leave most lanes idle."""
    before, given, after = parts[0].shape[:axis], parts[0].shape[axis], parts[0].shape[axis + 1 :]
    outer, inner = dims.product(before), dims.product(after)
    if dims.nominal(inner) >= _FEW_SIGNALS:
        y = fft([t.reshape(x, [outer, given, inner]) for x in parts], length, count, inverse, False, False, to_real)
        return t.reshape(y, [*before, count, *after, *y.shape[3:]])
    rows = [t.reshape(t.move_axis(x, axis, -1), [1, outer * inner, given]) for x in parts]
    y = fft(rows, length, count, inverse, True, True, to_real)
    return t.move_axis(t.reshape(y, [*before, *after, count, *y.shape[3:]]), parts[0].rank - 1, axis)


def _pairs(parts: list[Tensor], axis: int, count: int, inverse: bool) -> Tensor:
    """The first `count` coefficients along `axis`, with a new last axis for their two parts."""
    x, length = parts[0], t.specialize(parts[0].shape[axis])
    is_real, signals = len(parts) == 1, dims.product(x.shape[:axis] + x.shape[axis + 1 :])
    whole = length // 2 + 1 if is_real else length
    if is_real and (length % 2 or (count > whole and _is_folded_row(x, axis, length, is_real=False))):
        parts, whole = [x, t.full(x.shape, 0, x.dtype)], length
    if count <= whole and _is_folded_row(x, axis, length, len(parts) == 1):
        return t.narrow(_along(parts, axis, length, whole, inverse), axis, 0, count)
    if _is_one_kernel(length, signals, len(parts) == 1):
        return _along(parts, axis, length, count, inverse)
    moved = [t.move_axis(part, axis, -1) for part in parts]
    rows = [t.reshape(part, [signals, length]) for part in moved]
    y = (_in_two_stages if is_smooth(length) else _by_convolution)(rows, count, inverse)
    if is_real:
        y = t.stack([y[..., 0], t.where(t.constant(np.arange(count) * 2 % length == 0), 0, y[..., 1])], -1)
    return t.move_axis(t.reshape(y, [*moved[0].shape[:-1], count, 2]), x.rank - 1, axis)


def _in_two_stages(parts: list[Tensor], count: int, inverse: bool) -> Tensor:
    """One Cooley-Tukey step: transform down the columns, twiddle, and transform along the rows."""
    signals, length = parts[0].shape[0], t.specialize(parts[0].shape[1])
    rows = next(n for n in range(min(math.isqrt(length), _LONGEST_ALONE), 0, -1) if length % n == 0)
    columns = length // rows
    y = _pairs([t.reshape(part, [signals, rows, columns]) for part in parts], 1, rows, inverse)
    twiddles = complex_constant(powers(np.outer(np.arange(rows), np.arange(columns)), length, inverse), y.dtype)
    twiddled, needed = list(multiply(_split(y), twiddles)), math.ceil(count / rows)
    if columns <= _LONGEST:
        y = fft(twiddled, columns, needed, inverse, from_rows=True, to_rows=False)
    else:
        y = t.swap_axes(_pairs(twiddled, 2, needed, inverse), 1, 2)
    return t.narrow(t.reshape(y, [signals, needed * rows, 2]), 1, 0, count)


def _by_convolution(parts: list[Tensor], count: int, inverse: bool) -> Tensor:
    """Bluestein's algorithm, for a length with a large factor: a convolution with a chirp, at a length with none."""
    length, dtype = t.specialize(parts[0].shape[1]), parts[0].dtype
    step = FOLD**2 if length + count > 1.5 * FOLD**2 else FOLD
    least = math.ceil((length + count - 1) / step)
    padded = step * next(n for n in range(least, 2 * least + 1) if is_smooth(n, (2, 3, 5)))
    chirp = powers(np.arange(length) ** 2, 2 * length, inverse)
    response = np.concatenate([chirp[:count], np.zeros(padded - length - count + 1), chirp[:0:-1]]).conj()
    weights, x = complex_constant(chirp, dtype), parts[0]
    y = (x * weights[0], x * weights[1]) if len(parts) == 1 else multiply((x, parts[1]), weights)
    y = _split(_pairs([resize(part, 1, padded) for part in y], 1, padded, False))
    y = multiply(y, complex_constant(np.fft.fft(response) / padded, dtype))
    return t.stack(multiply(_split(_pairs(list(y), 1, count, True)), complex_constant(chirp[:count], dtype)), -1)


def dft(
    real: Tensor,
    imaginary: Tensor | None,
    axis: int = -1,
    length: Dim | None = None,
    inverse: bool = False,
    onesided: bool = False,
) -> Parts:
    """The transform of the signal cut or padded to `length`. Neither direction is scaled.

    `onesided` keeps the first `length // 2 + 1` coefficients.
    """
    axis = real.axis(axis)
    length = real.shape[axis] if length is None else length
    t.require(dims.less(0, length), "a Fourier transform cannot have length {}", length)
    fast = _fast_length(length, imaginary is None)
    parts = [resize(t.widen(x), axis, fast or length) for x in (real, imaginary) if x is not None]
    if fast:
        return _split(t.cast(_pairs(parts, axis, fast // 2 + 1 if onesided else fast, inverse), real.dtype))
    a, *b = (t.move_axis(x, axis, -1) for x in parts)
    y = products.transform(a, b[0] if b else None, inverse, length // 2 + 1 if onesided else length)
    first, second = (t.cast(t.move_axis(part, -1, axis), real.dtype) for part in y)
    return first, second


def real_dft(real: Tensor, imaginary: Tensor, axis: int, length: Dim, inverse: bool = True) -> Tensor:
    """The unscaled real signal of `length` whose spectrum is Hermitian and starts with these coefficients."""
    t.require(dims.less(0, length), "a Fourier transform cannot have length {}", length)
    axis, fast = real.axis(axis), _fast_length(length, True)
    parts = [resize(t.widen(x), axis, (fast or length) // 2 + 1) for x in (real, imaginary)]
    signals = dims.product(real.shape[:axis] + real.shape[axis + 1 :])
    if fast and fast % 2 == 0 and (_is_one_kernel(fast, signals, True) or _is_folded_row(real, axis, fast, True)):
        return t.cast(_along(parts, axis, fast, fast, inverse, to_real=True), real.dtype)
    a, b = (t.move_axis(x, axis, -1) for x in parts)
    if fast:
        y = dft(*products.as_one_sided(a, b, fast), -1, fast, inverse)[0]
    else:
        y = products.real_transform(a, b, inverse, length)
    return t.cast(t.move_axis(y, -1, axis), real.dtype)


def stft(
    real: Tensor,
    imaginary: Tensor | None,
    window: Tensor | None,
    length: Dim,
    hop: int,
    onesided: bool,
    transposed: bool = False,
) -> Parts:
    """Transforms of windowed frames of the last axis, which becomes two: frames, then frequencies.

    `transposed` puts the frequencies first.
    """

    def frames(x: Tensor) -> Tensor:
        cut = t.windows(x, [-1], [length], [hop], [1])
        return cut if window is None else cut * window

    parts = [frames(x) for x in (real, imaginary) if x is not None]
    (*batch, count, _), fast = parts[0].shape, _fast_length(length, imaginary is None)
    if transposed and fast and fast % 2 == 0 and _is_one_kernel(fast, count, imaginary is None):
        rows, kept = (
            [t.reshape(t.widen(x), [dims.product(batch), count, fast]) for x in parts],
            fast // 2 + 1 if onesided else fast,
        )
        pairs = fft(rows, fast, kept, inverse=False, from_rows=True, to_rows=False)
        return _split(t.cast(t.reshape(pairs, [*batch, kept, count, 2]), real.dtype))
    y = dft(parts[0], None if imaginary is None else parts[1], onesided=onesided)
    return (t.swap_axes(y[0], -1, -2), t.swap_axes(y[1], -1, -2)) if transposed else y
