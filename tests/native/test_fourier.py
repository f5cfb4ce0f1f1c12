"""Fourier transforms in generated code, against NumPy's in float64."""

import numpy as np
import pytest
from support.native import check, compile_graph, optimize, targets, trace

from fuseline import trace as t
from fuseline.ops.composites import fourier

# Shape and axis: every radix, rows and columns with tails, lone and long signals, and large prime factors.
CASES = [((19, 4), 1), ((2, 30, 21), 1), ((7, 512), 1), ((3, 77, 2), 1), ((1, 1000), 1), ((2, 211), 1)]
CASES += [((9, 2 * 17), 1)]
MORE = [((9, length), 1) for length in (3, 6, 8, 16, 18, 26, 31, 37, 64, 400, 1024, 1042, 2187, 4096, 6000)]
MORE += [((9, 19 * 23), 1), ((9, 2 * 29 * 31), 1)]
MORE += [
    ((256, 129), 0),
    ((1, 256), 1),
    ((2, 1536), 1),
    ((1, 65536), 1),
    ((512, 2), 0),
    ((9, 97), 1),
    ((16, 40), 0),
    ((1, 2**20), 1),
    ((1, 10007), 1),
    ((600, 3, 5), 0),
    ((0, 8), 1),
    ((8, 0), 0),
]


def transforms(axis):
    def function(a, b):
        length = a.shape[axis]
        spectra = fourier.dft(a, b, axis), fourier.dft(a, None, axis, inverse=True)
        spectra += (fourier.dft(a, None, axis, onesided=True),)
        return [*(t.stack(parts, -1) for parts in spectra), fourier.real_dft(a, b, axis, length)]

    return function


def compare(shape, axis, dtype, target=None):
    a, b = np.random.default_rng(0).standard_normal((2, *shape)).astype(dtype)
    real, z, length = a.astype(np.float64), a.astype(np.float64) + 1j * b, shape[axis]
    expected = [np.fft.fft(z, axis=axis), np.fft.ifft(real, axis=axis) * length, np.fft.rfft(real, axis=axis)]
    expected = [*(np.stack([y.real, y.imag], -1) for y in expected), np.fft.irfft(z, length, axis) * length]
    results = compile_graph(trace(transforms(axis), [a, b]), target)[0](a, b)
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=25 * np.finfo(dtype).eps * length**0.5)
    assert not results[2].take(0, axis)[..., 1].any()


@pytest.mark.parametrize(("shape", "axis"), CASES, ids=str)
def test_transforms(shape, axis):
    compare(shape, axis, np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "axis"), MORE, ids=str)
def test_other_lengths(shape, axis):
    compare(shape, axis, np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("level", targets())
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_target(level, dtype):
    for shape, axis in CASES[1:5]:
        compare(shape, axis, dtype, targets()[level])


def test_any_number_of_frames_agrees_with_the_reference():
    def spectrogram(x, window):
        return [t.stack(fourier.stft(x, None, window, 20, 5, onesided=True, transposed=True), -1)]

    random = np.random.default_rng(0)
    calls = [
        (random.standard_normal(shape, np.float32), random.random(20, np.float32)) for shape in [(2, 333), (1, 20)]
    ]
    check(spectrogram, *calls, symbols=[("batch", "samples"), (None,)])


def test_a_plane_takes_one_kernel_for_each_axis():
    def rfft2(x):
        return [t.stack(fourier.dft(*fourier.dft(x * 0.5, None, 2, onesided=True), 1), -1)]

    graph = trace(rfft2, [np.zeros((2, 32, 32), np.float32)])
    optimize(graph)
    assert sum(node.subgraph is not None for node in graph.nodes) == 2


@pytest.mark.parametrize(("shape", "axis"), [((2, 512), 1), ((12, 9), 0)], ids=str)
def test_a_transform_computes_a_costly_operand_as_it_reads(shape, axis):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    check(lambda x: [t.stack(fourier.dft(t.tanh(x), None, axis, onesided=True), -1)], [x])
