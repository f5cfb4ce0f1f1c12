"""The `torch.fft` family, and the short-time Fourier transform."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import OperandError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOAT32, FLOAT64, DType
from fuseline.ops.aten import dtypes, layouts
from fuseline.ops.aten.arguments import Ignored, Ints, Sizes
from fuseline.ops.aten.convolution import pad_
from fuseline.ops.aten.define import aten
from fuseline.ops.aten.movement import roll
from fuseline.ops.composites import fourier, pooling
from fuseline.trace import Tensor, strides, views
from fuseline.trace.views import TorchTensor

_UNSCALED, _BY_ROOT, _BY_LENGTH = range(3)  # As the `_fft_*` operators number them.


def _split(x: TorchTensor) -> tuple[Tensor, Tensor | None]:
    return views.parts(x) if x.is_complex else (t.cast(x, dtypes.floating(x.dtype)), None)


def _normalize(x: Tensor, lengths: Sequence[Dim], normalization: int) -> Tensor:
    if normalization == _UNSCALED:
        return x
    count = t.as_tensor(dims.product(lengths), FLOAT64)
    return x * t.cast(1 / (t.sqrt(count) if normalization == _BY_ROOT else count), x.dtype)


def _transform(x: TorchTensor, kind: str, axes: Ints, lengths: Sizes, inverse: bool, normalization: int) -> Tensor:
    """`kind` is "c2c", or "r2c" or "c2r", in which the spectrum is one-sided along the last of `axes`."""
    if len({x.axis(axis) for axis in axes}) != len(lengths) or (kind == "r2c" and x.is_complex):
        raise OperandError(f"cannot transform axes {axes} of {x} to lengths {lengths}")
    real, imaginary = _split(x)
    # Scaling first costs no pass over memory, since the transform computes its operand as it reads it.
    real = _normalize(real, lengths, normalization)
    imaginary = None if imaginary is None else _normalize(imaginary, lengths, normalization)
    steps = list(zip(axes, lengths, strict=True))
    for place, (axis, length) in enumerate(steps[-2::-1] if kind == "c2r" else steps[::-1]):
        real, imaginary = fourier.dft(real, imaginary, axis, length, inverse, onesided=kind == "r2c" and not place)
    imaginary = t.full(real.shape, 0, real.dtype) if imaginary is None else imaginary
    y = fourier.real_dft(real, imaginary, *steps[-1], inverse) if kind == "c2r" else views.from_parts(real, imaginary)
    return views.copy(y, strides.dense(y.shape, _memory_order(x, kind, list(map(x.axis, axes)), lengths, inverse)))


def _memory_order(x: TorchTensor, kind: str, axes: Ints, lengths: Sizes, inverse: bool) -> list[int]:
    """As PyTorch leaves it with MKL, where each pass moves the axes that it transforms inside the others."""
    read = [*lengths[:-1], lengths[-1] // 2 + 1] if kind == "c2r" else lengths
    is_padded = any(dims.traced_value(n) > dims.traced_value(x.shape[axis]) for axis, n in zip(axes, read, strict=True))
    order = strides.memory_order(layouts.image(x.shape, [x]) if is_padded else x.strides)
    others, last = axes[:-1], axes[-1:]
    passes = [axes] if kind == "c2c" else [last, others] if kind == "r2c" and inverse else [others, last]
    for moved in passes:
        order = sorted(order, key=moved.__contains__)
    return order


def _declare(name: str, kind: str, inverse: bool) -> None:
    @aten(f"fft_{name}n", layout=layouts.unspecified)
    def many(x: TorchTensor, s: Sizes | None = None, dim: Ints | None = None, norm: str | None = None) -> Tensor:
        if norm not in (None, "backward", "forward", "ortho"):
            raise OperandError(f"norm must be 'backward', 'forward' or 'ortho', not '{norm}'")
        axes = list(range(x.rank - len(s or x.shape), x.rank)) if dim is None else dim
        if (s is not None and len(s) != len(axes)) or (kind != "c2c" and not axes):
            raise OperandError(f"cannot transform axes {axes} to lengths {s}")
        natural = [x.shape[x.axis(axis)] for axis in axes]
        if kind == "c2r":
            natural[-1] = 2 * (natural[-1] - 1)
        lengths = [size if asked == -1 else asked for size, asked in zip(natural, s or natural, strict=True)]
        normalization = _BY_ROOT if norm == "ortho" else _BY_LENGTH if (norm == "forward") != inverse else _UNSCALED
        return _transform(x, kind, axes, lengths, inverse, normalization)

    @aten(f"fft_{name}2", layout=layouts.unspecified)
    def two(x: TorchTensor, s: Sizes | None = None, dim: Ints | None = None, norm: str | None = None) -> Tensor:
        return many(x, s, [-2, -1] if dim is None else dim, norm)

    @aten(f"fft_{name}", layout=layouts.unspecified)
    def one(x: TorchTensor, n: Dim | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        return many(x, None if n is None else [n], [dim], norm)


_declare("fft", "c2c", inverse=False)
_declare("ifft", "c2c", inverse=True)
_declare("rfft", "r2c", inverse=False)
_declare("irfft", "c2r", inverse=True)
_declare("hfft", "c2r", inverse=False)
_declare("ihfft", "r2c", inverse=True)


@aten("_fft_c2c", layout=layouts.unspecified)
def fft_c2c(x: TorchTensor, dim: Ints, normalization: int, forward: bool) -> Tensor:
    return _transform(x, "c2c", dim, [x.shape[axis] for axis in dim], not forward, normalization)


@aten("_fft_r2c", layout=layouts.unspecified)
def fft_r2c(x: TorchTensor, dim: Ints, normalization: int, onesided: bool) -> Tensor:
    return _transform(x, "r2c" if onesided else "c2c", dim, [x.shape[axis] for axis in dim], False, normalization)


@aten("_fft_c2r", layout=layouts.unspecified)
def fft_c2r(x: TorchTensor, dim: Ints, normalization: int, last_dim_size: Dim) -> Tensor:
    return _transform(x, "c2r", dim, [*(x.shape[axis] for axis in dim[:-1]), last_dim_size], True, normalization)


@aten("fft_fftshift", layout=layouts.half_rolled, linear=True)
def fftshift(x: Tensor, dim: Ints | None = None) -> Tensor:
    axes = dim or list(range(x.rank))
    return roll(x, [x.shape[x.axis(axis)] // 2 for axis in axes], axes) if axes else x


@aten("fft_ifftshift", layout=layouts.half_rolled, linear=True)
def ifftshift(x: Tensor, dim: Ints | None = None) -> Tensor:
    axes = dim or list(range(x.rank))
    return roll(x, [-(x.shape[x.axis(axis)] // 2) for axis in axes], axes) if axes else x


@aten("fft_fftfreq")
def fftfreq(n: Dim, d: float = 1.0, dtype: DType | None = None, *_: Ignored, **__: Ignored) -> Tensor:
    cycles = t.where(t.iota(n) < (n + 1) // 2, t.iota(n), t.iota(n) - n)
    return t.cast(t.cast(cycles, FLOAT64) / n / d, dtype or FLOAT32)


@aten("fft_rfftfreq")
def rfftfreq(n: Dim, d: float = 1.0, dtype: DType | None = None, *_: Ignored, **__: Ignored) -> Tensor:
    return t.cast(t.iota(n // 2 + 1, FLOAT64) / n / d, dtype or FLOAT32)


def _taper(window: Tensor | None, win_length: int | None, n_fft: int, dtype: DType) -> Tensor:
    """The window, centred in a frame."""
    length = n_fft if win_length is None else win_length
    if not 0 < length <= n_fft:
        raise OperandError(f"a window of {length} does not fit in a frame of {n_fft}")
    window = t.full([length], 1, dtype) if window is None else t.assume_shape(t.cast(window, dtype), [length])
    return t.pad(window, [(n_fft - length) // 2], [(n_fft - length + 1) // 2])


@aten("stft", layout=layouts.unspecified)
def stft(
    x: TorchTensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: None = None,
) -> Tensor:
    real, imaginary = _split(x)
    taper, onesided = _taper(window, win_length, n_fft, real.dtype), not x.is_complex if onesided is None else onesided
    hop = n_fft // 4 if hop_length is None else hop_length
    spectra = fourier.stft(real, imaginary, _normalize(taper, [n_fft], int(normalized)), n_fft, hop, onesided, True)
    y = views.from_parts(*spectra)
    is_batch_inner = x.rank == 2 and dims.traced_value(x.strides[0]) < hop * dims.traced_value(x.strides[1])
    order = [2, 0, 1] if is_batch_inner else [*range(y.rank - 2), y.rank - 1, y.rank - 2]
    y = views.copy(y, strides.dense(y.shape, order))  # A frame's frequencies are together.
    return y if (x.is_complex if return_complex is None else return_complex) else views.reinterpret(y, False)


@aten("stft", layout=layouts.unspecified)
def centred_stft(
    x: TorchTensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: None = None,
) -> Tensor:
    if center:
        amounts: Sizes = [*[0, 0] * x.is_complex, n_fft // 2, n_fft // 2]
        x = views.wrap(pad_(x.content, amounts, pad_mode), None, x.is_complex)
    return stft(x, n_fft, hop_length, win_length, window, normalized, onesided, return_complex)


@aten("istft", layout=layouts.unspecified)
def istft(
    x: TorchTensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Dim | None = None,
    return_complex: bool = False,
) -> Tensor:
    if return_complex or not x.is_complex:
        raise UnsupportedError("istft is supported from a complex spectrum to a real signal")
    real, imaginary = views.parts(x)
    hop, taper = n_fft // 4 if hop_length is None else hop_length, _taper(window, win_length, n_fft, real.dtype)
    frames = _normalize(fourier.real_dft(real, imaginary, -2, n_fft), [n_fft], _BY_ROOT if normalized else _BY_LENGTH)
    total = n_fft + hop * (x.shape[-1] - 1)

    def overlap(columns: Tensor) -> Tensor:
        batched = t.reshape(columns, [dims.product(columns.shape[:-2]), n_fft, x.shape[-1]])
        summed = pooling.fold(batched, [total], pooling.Window([n_fft], [hop], [1], [0], [0]))
        return t.reshape(summed, [*columns.shape[:-2], total])

    start = n_fft // 2 * center
    kept = slice(start, total - start if length is None else start + length)
    envelope = overlap(t.broadcast_to((taper * taper)[:, None], [n_fft, x.shape[-1]]))[kept]
    t.require_all(envelope >= 1e-11, "the windows do not overlap enough to give back the signal")
    y = overlap(frames * taper[:, None])[..., kept] / envelope
    return y if length is None else fourier.resize(y, -1, length)
