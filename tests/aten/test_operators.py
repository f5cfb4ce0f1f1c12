"""Operators against eager PyTorch, on cases that its OpInfo database does not have."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.aten import CheckedCalls, call, check
from torch import nn
from torch.nn.utils import rnn

from fuseline import trace as t
from fuseline.errors import RunError
from fuseline.prims.interpreter import interpret

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
EDGES = torch.tensor([0.0, -0.0, 1e-20, -1e-7, 0.5, -1, 1, 3, -30, 89, 1e25, torch.inf, -torch.inf, torch.nan])


def check_whole(function, *args, **options):
    """Only as TorchScript and torch.export see it, since PyTorch decomposes it into a library's private kernels."""
    with torch.inference_mode(), CheckedCalls(**options) as calls:
        function(*args)
    assert calls.checked and not calls.decomposed
    return calls.checked


def run(function, *arrays):
    examples = [t.Example(f"x{n}", array, (None,) * array.ndim) for n, array in enumerate(arrays)]
    return interpret(t.trace_function(lambda inputs: [function(*inputs)], examples), arrays)[0]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64], ids=str)
def test_promotion(dtype):
    x = torch.tensor([1, 2, 3]).to(dtype)
    others = [torch.full(shape, 2).to(other) for other in DTYPES for shape in ((), (3,))]
    for other in [*others, True, 2, 2.5]:
        check_whole(lambda a, b: (a * b, a / b, a == b), x, other)


@pytest.mark.parametrize(
    "name", ["sinh", "cosh", "asinh", "acosh", "atanh", "asin", "acos", "atan", "erfc", "erfinv", "sign", "mish", "elu"]
)
def test_functions_are_accurate_at_their_edges(name):
    expected = getattr(torch.ops.aten, name)(EDGES.double()).float()
    np.testing.assert_allclose(run(lambda x: call(name, x), EDGES.numpy()), expected, rtol=1e-5, atol=1e-37)


def test_rounding_division():
    floats = torch.tensor([-7.5, -1, -0.0, 0.3, 1, 6, torch.inf])
    check(lambda a, b: (a // b, a % b, a.fmod(b)), floats[:, None], torch.tensor([-2, 0.1, 0, 3, torch.inf]))
    integers = torch.tensor([-9, 9, -8, 2**53 + 1])
    check(lambda a, b: (a // b, a % b, a.div(b, rounding_mode="trunc")), integers[:, None], torch.tensor([2, -2, 7]))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("floor_divide", lambda x: (x, x * 0), "division by zero"),
        ("embedding", lambda x: (x[:, None], -x), "out of range"),
        ("one_hot", lambda x: (x, 2), "number of classes"),
    ],
)
def test_bad_data_is_an_error_at_run_time(name, arguments, message):
    with pytest.raises(RunError, match=message):
        run(lambda x: call(name, *arguments(x)), np.arange(3))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 2, "bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_recurrent_layers(kind, options):
    layer, x = kind(3, 4, **options).eval(), torch.randn(4, 4, 3)
    check_whole(layer, x, positional=True)

    def packed(x):
        sequences = rnn.pack_padded_sequence(x, torch.tensor([2, 3, 1, 3]), layer.batch_first, enforce_sorted=False)
        return rnn.pad_packed_sequence(layer(sequences)[0], padding_value=-1, total_length=5)

    check_whole(packed, x)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cells(kind):
    cell = kind(3, 4)
    check_whole(lambda x: cell(x, cell(x)), torch.randn(2, 3))


@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_transformer_layers(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, False, False]])
    assert "aten::_transformer_encoder_layer_fwd" in check_whole(lambda: layer(x, src_key_padding_mask=padding))
    assert "aten::_native_multi_head_attention" in check_whole(lambda: layer.self_attn(x, x, x, padding))


def test_attention_with_shared_heads_and_masked_rows():
    query, key, mask = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.rand(3, 5) < 0.5
    mask[1] = False
    check(lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m, enable_gqa=True), query, key, mask)
    check(lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True), query, key)


@pytest.mark.parametrize("length", [1, 17, 521, 1000, 1042])
def test_fourier_transforms_of_any_length(length):
    def function(x):
        torch.fft.ifft(torch.fft.fft(x, norm="ortho"), norm="ortho")
        torch.fft.irfft(torch.fft.rfft(x, norm="ortho"), length, norm="ortho")

    check_whole(function, torch.randn(2, length, dtype=torch.float64))


def test_a_spectrogram_and_its_inverse():
    def function(x):
        window = torch.hann_window(12)
        spectrum = torch.stft(x, 16, 4, 12, window, return_complex=True)
        return spectrum.abs() ** 2, torch.istft(spectrum, 16, 4, 12, window, length=50)

    check_whole(function, torch.randn(2, 50))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("factor", [0.6, 1.05, 2, 2.3])
def test_interpolation_by_a_factor(mode, factor):
    x = torch.randn(1, 2, 5, 7).contiguous(memory_format=torch.channels_last)
    check(lambda x: F.interpolate(x, scale_factor=factor, mode=mode), x, strides=True)


def test_channels_last_passes_through_a_network():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d(2, 1))
    check(network.eval(), torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last), strides=True)


def test_suppression_keeps_the_best_of_overlapping_boxes():
    boxes = np.array([[0, 0, 4, 4], [1, 0, 5, 4], [3, 3, 7, 7]], np.float32)
    kept = run(lambda *inputs: call("torchvision::nms", *inputs, 0.5), boxes, np.array([0.8, 0.9, 0.1], np.float32))
    assert kept.tolist() == [1, 2]


def test_aligned_regions_of_a_ramp_give_their_bins_centres():
    images = np.arange(2 * 8 * 10, dtype=np.float32).reshape(2, 1, 8, 10)
    regions = np.array([[1, 2, 4, 14, 12]], np.float32)
    pooled = run(lambda *inputs: call("torchvision::roi_align", *inputs, 0.5, 2, 3, -1, True), images, regions)
    np.testing.assert_allclose(pooled[0, 0], 80 + 10 * np.array([[2.5], [4.5]]) + [1.5, 3.5, 5.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda: call("rand", [20000]), 0.5, 12**-0.5),
        (lambda: call("randn", [20000]), 0, 1),
        (lambda: call("randint", 2, 5, [20000]), 3, (2 / 3) ** 0.5),
        (lambda: call("dropout", call("ones", [20000]), 0.2, True), 1, 0.5),
        (lambda: call("multinomial", t.constant([1.0, 0, 3]), 20000, True), 1.5, 0.75**0.5),
    ],
)
def test_random_operators_have_their_distributions(draw, mean, deviation):
    first, second = run(draw), run(draw)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.06)  # Eight standard errors.
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06


def test_small_linear_systems():
    swapped = torch.tensor([[0.0, 2, 0], [1, 0, 0], [0, 0, 3]])
    matrices = torch.stack([swapped, torch.randn(3, 3)])
    check_whole(lambda a, b: (a.inverse(), a.det(), torch.linalg.solve(a, b)), matrices, torch.randn(2, 3))
    check_whole(torch.det, torch.ones(3, 3))
    with pytest.raises(RunError, match="singular"):
        run(lambda x: call("linalg_inv", x), np.ones((2, 2), np.float32))
