"""Fourier transforms and mel filters. A complex tensor has a last axis of two parts, and a real one of one."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.errors import OperandError
from fuseline.ir.types import FLOAT64
from fuseline.ops.composites import fourier
from fuseline.ops.onnx.define import onnx, scalar, size_of
from fuseline.ops.onnx.dtypes import dtype_of
from fuseline.trace import Tensor


def _parts(x: Tensor) -> tuple[Tensor, Tensor | None]:
    count = t.specialize(x.shape[-1])
    if count not in (1, 2):
        raise OperandError(f"the last axis must have size 1 (real) or 2 (complex), but the shape is {x.shape}")
    return x[..., 0], x[..., 1] if count == 2 else None


@onnx("DFT", since=17)
def dft(x: Tensor, given: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Tensor:
    axis, (real, imaginary) = x.axis(axis), _parts(t.widen(x))
    if inverse and onesided:
        length = 2 * (x.shape[axis] - 1) if given is None else size_of(given)
        imaginary = t.full(real.shape, 0, real.dtype) if imaginary is None else imaginary
        y = fourier.real_dft(real, imaginary, axis, length)[..., None]
    else:
        length = x.shape[axis] if given is None else size_of(given)
        y = t.stack(fourier.dft(real, imaginary, axis, length, bool(inverse), bool(onesided)), -1)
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
    return t.stack(fourier.stft(real, imaginary, window, length, t.to_ints(step)[0], bool(onesided)), -1)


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
