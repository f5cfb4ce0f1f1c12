"""Fourier transforms and mel filters. A complex tensor has a last axis of two parts, and a real one of one."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.dims import Dim
from fuseline.ir.onnx_dtypes import dtype_of
from fuseline.ir.types import FLOAT64
from fuseline.ops.composites import fourier
from fuseline.ops.onnx.define import along, onnx, scalar, size_of
from fuseline.trace import Tensor


def _parts(x: Tensor) -> tuple[Tensor, Tensor | None]:
    count = t.specialize(x.shape[-1])
    if count not in (1, 2):
        raise OperandError(f"the last axis must have size 1 (real) or 2 (complex), but the shape is {x.shape}")
    return x[..., 0], x[..., 1] if count == 2 else None


def _above_branch_cut(spectrum: fourier.Parts, axis: int, length: Dim) -> fourier.Parts:
    """A real signal's spectrum, in which a negative DC or Nyquist coefficient has a phase of +pi however it is taken.

    ONNX has no atan2, and PyTorch exports one that tests `imaginary > 0`, so an exact zero gives -pi where the model
    was trained on +pi. Such models work on onnxruntime because its rounding error in these bins is mostly positive.
    The error that is put here always is, and is far below the real part's last digit. onnxruntime's DC bin is exact
    where the length is a power of two, and so is this one.

    That atan2 also divides the parts. A butterfly can cancel a faint bin to exactly zero, which onnxruntime does
    only at those lengths. At others such a bin gets an error too, unless its whole signal is silent.
    """
    real, imaginary = spectrum
    count, size = real.shape[axis], t.from_dims(length)
    is_uneven, faint = (size & (size - 1)) > 0, 2.0 ** -(60 if real.dtype == FLOAT64 else 30)
    inexact = fourier.is_own_mirror(count, length) & ((t.iota(count) > 0) | is_uneven)
    magnitude = abs(real) + abs(imaginary)
    if not isinstance(length, int) or length.bit_count() > 1:
        noise = t.reduce(magnitude, "max", [axis], keepdims=True) * faint
        real = t.where(is_uneven & t.equal(magnitude, 0) & (noise > 0), noise, real)
    return real, t.where(along(inexact, axis, real.rank) & (real < 0), real * -faint, imaginary)


@onnx("DFT", since=17)
def dft(x: Tensor, given: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Tensor:
    axis, (real, imaginary) = x.axis(axis), _parts(t.widen(x))
    if inverse and onesided:
        length = 2 * (x.shape[axis] - 1) if given is None else size_of(given)
        imaginary = t.full(real.shape, 0, real.dtype) if imaginary is None else imaginary
        y = fourier.real_dft(real, imaginary, axis, length)[..., None]
    else:
        length = x.shape[axis] if given is None else size_of(given)
        spectrum = fourier.dft(real, imaginary, axis, length, bool(inverse), bool(onesided))
        y = t.stack(_above_branch_cut(spectrum, axis, length) if imaginary is None and not inverse else spectrum, -1)
    return t.cast(y / length if inverse else y, x.dtype)


@onnx("DFT", since=20)
def dft_along(
    x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, length, axis=-2 if axis is None else t.to_ints(axis)[0], inverse=inverse, onesided=onesided)


@onnx("STFT")
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, given: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    real, imaginary = (x, None) if x.rank == 2 else _parts(x)
    length = window.shape[0] if window is not None else real.shape[-1] if given is None else size_of(given)
    if window is not None and given is not None:
        window = t.assume_shape(window, [size_of(given)])
    spectrum = fourier.stft(real, imaginary, window, length, t.to_ints(step)[0], bool(onesided))
    return t.stack(_above_branch_cut(spectrum, -1, length) if imaginary is None else spectrum, -1)


@onnx("MelWeightMatrix")
def mel_weight_matrix(
    bins: Tensor, dft_length: Tensor, rate: Tensor, lowest: Tensor, highest: Tensor, *, output_datatype: int = 1
) -> Tensor:
    count, length = size_of(bins), size_of(dft_length)
    low, high = (t.log1p(t.cast(scalar(hertz), FLOAT64) / 700) for hertz in (lowest, highest))
    hertz = t.expm1(t.iota(count + 2, FLOAT64) * ((high - low) / (count + 2)) + low) * 700
    edges = t.floor(hertz * (length + 1) / t.cast(scalar(rate), FLOAT64))
    left, centre, right = (t.narrow(edges, 0, start, count) for start in range(3))
    place = t.iota(length // 2 + 1, FLOAT64)[:, None]
    slope = t.where(place < centre, (place - left) / (centre - left), (right - place) / (right - centre))
    weights = t.where(t.equal(place, centre), 1, t.maximum(slope, 0))
    return t.cast(weights, dtype_of(output_datatype))
