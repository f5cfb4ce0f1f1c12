"""PyTorch's own layers, scripted, which brings in the Python code of torch.nn.functional."""

from typing import Any

import pytest
import torch
import torch.nn.functional as F
from support.scripted import check, random
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

pytestmark = pytest.mark.slow


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 3, batch_first=True)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.gru(packed)[0], batch_first=True)


def resizes(x):
    return F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.interpolate(x, [3, 5]), F.adaptive_avg_pool2d(x, 2)


def spectrum(x):
    bins = torch.stft(x, 8, 4, window=torch.hann_window(8), return_complex=True)
    return bins, bins.abs()


def asks_for_types(x, other: Any):
    if isinstance(other, Tensor):
        return x + other
    if torch.jit.isinstance(other, list[int]):
        return x * len(other)
    return x[torch.tensor(1) :].to(x.dtype).data


SEQUENCES = [random(2, 5, 4), random(3, 6, 4)]
CASES = {
    "lstm": lambda: (nn.Sequential(nn.LSTM(4, 3, 2, batch_first=True)), SEQUENCES),
    "attention": lambda: (nn.MultiheadAttention(4, 2), [(x, x + 1, x - 1) for x in SEQUENCES]),
    "encoder": lambda: (nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2), SEQUENCES[:1]),
    "norms": lambda: (nn.Sequential(nn.GroupNorm(1, 5), nn.InstanceNorm1d(5, affine=True)), SEQUENCES[:1]),
    "transposed": lambda: (nn.ConvTranspose1d(5, 2, 3, 2), SEQUENCES[:1]),
    "packed": lambda: (Packed(), [(SEQUENCES[1], torch.tensor(lengths)) for lengths in ([2, 6, 3], [4, 1, 4])]),
    "resizes": lambda: (resizes, [random(1, 2, 4, 6), random(1, 2, 6, 8)]),
    "spectrum": lambda: (spectrum, [random(32)]),
    "types": lambda: (asks_for_types, [(random(3), other) for other in (random(3), [1, 2], "text")]),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_torchscript(name):
    module, calls = CASES[name]()
    check(module.eval() if isinstance(module, nn.Module) else module, *calls)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_transformer_encoder_skips_padding(is_traced):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

        def forward(self, x, padding):
            return self.layers(x, src_key_padding_mask=padding)

    trailing, gapped = torch.arange(5) >= torch.tensor([[3], [4]]), torch.eye(2, 5, dtype=torch.bool)
    net, x = Encoder().eval(), random(2, 5, 8)
    with torch.no_grad():
        net = torch.jit.trace(net, (x, trailing), check_trace=False) if is_traced else net
    check(net, (x, trailing), (x, gapped), (random(3, 4, 8), torch.arange(4) >= torch.tensor([[1], [4], [2]])))


def test_a_packed_bidirectional_lstm():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 3, 2, bidirectional=True)

        def forward(self, x, lengths):
            y, state = self.lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))
            return pad_packed_sequence(y), state

    check(Reader().eval(), (random(5, 3, 4), torch.tensor([2, 5, 3])))
