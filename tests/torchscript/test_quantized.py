"""Quantised TorchScript files, against PyTorch. Every model is strict, so nothing here falls back."""

import io
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional
from torch.nn import functional
from torch.nn.utils import rnn

import fuseline
from fuseline.runtime.store.cache import finish_writing

pytestmark = [pytest.mark.filterwarnings("ignore")]
FORMS = {
    "scripted": lambda module, x: torch.jit.script(module),
    "traced": lambda module, x: torch.jit.trace(module, x),
    "frozen": lambda module, x: torch.jit.freeze(torch.jit.script(module.eval())),
}
ops = torch.ops.quantized


def archive(script):
    torch.jit.save(script, file := io.BytesIO())
    return file.getvalue()


def load(script):
    return fuseline.load(archive(script), strict=True)


def static(x, *layers, fuse=(), qconfig=None):
    module = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub()).eval()
    module = quantization.fuse_modules(module, list(fuse)) if fuse else module
    module.qconfig = qconfig or quantization.get_default_qconfig("x86")
    module.qconfig = module.qconfig._replace(activation=quantization.default_observer)  # A histogram takes seconds.
    (observed := quantization.prepare(module))(x)
    return quantization.convert(observed)


def assert_same_steps(got, expected, step, share=0.01):
    """Only a value within rounding error of a tie may differ, and then by one step."""
    assert got.shape == expected.shape and got.dtype == expected.dtype
    steps = ((got - expected) / step).abs()
    largest, differing = steps.max().item(), (steps > 0.01).float().mean().item()
    assert largest < 1.01 and differing <= share


def last_scale(module):
    return [float(layer.scale) for layer in module.modules() if hasattr(layer, "scale")][-1]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.sum, self.join = nn.Conv2d(8, 8, 3, padding=1, groups=8), FloatFunctional(), FloatFunctional()

    def forward(self, x):
        return self.join.cat([self.sum.add_relu(self.conv(x), x), x], 1)


def network(x):
    stem = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.ReLU6(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(16, 50)
    return static(x, *stem, Block(), *head, fuse=["1", "2"])


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer(6, 5, 2, batch_first=True, bidirectional=True), nn.Linear(10, 4)

    def forward(self, x):
        return self.head(self.layer(x)[0])


@pytest.mark.parametrize("form", FORMS)
def test_a_static_network_runs_and_is_stored(form, tmp_path):
    module = network(x := torch.randn(2, 3, 10, 10))
    model = load(FORMS[form](module, x))
    assert_same_steps(got := model(x), module(x), last_scale(module))
    model.save(tmp_path / "model.fsl")
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), got)
    assert_same_steps(fuseline.load(tmp_path / "model.fsl")(x[:1]), module(x[:1]), last_scale(module))


@pytest.mark.parametrize(
    ("form", "layer", "dtype"),
    [("scripted", nn.LSTM, torch.qint8), ("traced", nn.GRU, torch.qint8), ("frozen", nn.LSTM, torch.float16)],
)
def test_a_dynamic_network_runs_and_is_stored(form, layer, dtype):
    module, x = quantization.quantize_dynamic(Tagger(layer).eval(), dtype=dtype), torch.randn(3, 4, 6)
    model = load(FORMS[form](module, x))
    torch.testing.assert_close(model(x), module(x))
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), module(x))


def test_a_second_load_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_MB", "64")
    module, path = static(x := torch.randn(1, 2, 5), nn.Conv1d(2, 3, 2)), tmp_path / "model.pt"
    torch.jit.save(torch.jit.script(module), path)
    for compilations in 1, 0:  # A __setstate__ that only packs weights needs none.
        model = fuseline.load(path)
        assert_same_steps(model(x), module(x), last_scale(module))
        assert model.stats.compilations == compilations
        finish_writing()


def test_a_malformed_packed_weight_names_its_node():
    layer = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)))[0]
    scales, zeros = torch.tensor([0.1, float("inf"), 0.1]), torch.zeros(3, dtype=torch.int64)
    layer.set_weight_bias(torch.quantize_per_channel(torch.randn(3, 4), scales, zeros, 0, torch.qint8), None)
    with pytest.raises(fuseline.FuselineError, match=r"positive and finite.*quantized::linear_dynamic at"):
        load(torch.jit.script(layer))(torch.randn(2, 4))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(9, 4), nn.LSTM(4, 5, bidirectional=True)
        self.lstm, self.gru = nn.LSTMCell(5, 3), nn.GRUCell(3, 2)

    def forward(self, words, lengths):
        y, (last, _) = self.layer(rnn.pack_padded_sequence(self.words(words), lengths))
        return y.data, self.gru(self.lstm(last[0])[0])


def test_embeddings_packed_sequences_and_cells():
    configs = dict.fromkeys((nn.LSTM, nn.LSTMCell, nn.GRUCell), quantization.default_dynamic_qconfig)
    configs[nn.Embedding] = quantization.float_qparams_weight_only_qconfig
    module, inputs = (
        quantization.quantize_dynamic(Packed(), configs),
        (torch.randint(9, (5, 3)), torch.tensor([5, 3, 1])),
    )
    torch.testing.assert_close(load(torch.jit.trace(module, inputs))(*inputs), module(*inputs))


@pytest.mark.parametrize("reduce_range", [False, True])
def test_dynamic_scales_are_chosen_as_in_pytorch(reduce_range):
    layer = quantization.quantize_dynamic(nn.Sequential(nn.Linear(16, 8)))[0]
    # Small weights, since without VNNI PyTorch's sums saturate.
    layer.set_weight_bias(torch.quantize_per_tensor(torch.randn(8, 16), 0.1, 0, torch.qint8), None)
    layer.version = 4 if reduce_range else 3
    model, x = load(torch.jit.script(layer)), torch.randn(4, 16)
    for given in x, x.abs(), -x.abs(), x * 0, x * 1e-4, x * 1e6, x.sign(), x.round(), x[:0]:
        expected = layer(given)
        torch.testing.assert_close(model(given), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("form", ["scripted", "traced"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, 2, 2, 2), (2, 4, 20)),
        (lambda: nn.Conv2d(4, 6, (3, 2), (1, 2), (1, 2), groups=2, bias=False, padding_mode="reflect"), (1, 4, 7, 9)),
        (lambda: nn.Conv3d(4, 6, (1, 2, 3), (2, 1, 1), (0, 1, 1)), (1, 4, 4, 5, 6)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), (1, 4, 5, 6)),
    ],
)
def test_convolutions(make, shape, form):
    module = static(x := torch.randn(shape), make(), qconfig=quantization.default_qconfig)
    assert_same_steps(load(FORMS[form](module, x))(x), module(x), last_scale(module))


ONES = torch.linspace(0.5, 1.5, 4)
OPERATORS = {
    "quantize": lambda q: q,
    "relu_ through a view": lambda q: (q[0].relu_(), q)[1],
    "hardtanh": lambda q: functional.hardtanh(q, -0.52, 1.3),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardsigmoid": functional.hardsigmoid,
    "gelu": functional.gelu,
    "leaky_relu": lambda q: ops.leaky_relu(functional.leaky_relu(q, 0.37), 0.21, False, 0.031, 20),
    "hardswish": lambda q: ops.hardswish(q, 0.031, 20),
    "elu": lambda q: ops.elu(q, 0.031, 60, 0.7),
    "softmax": lambda q: ops.softmax(q, 1, 1 / 256, 0),
    "mul": lambda q: ops.mul(q, q.transpose(2, 3), 0.071, 100),
    "matmul": lambda q: ops.matmul(q, q, 0.171, 100),
    "add a number": lambda q: ops.add_scalar(ops.add_scalar(q, 0.4), 9.0),
    "multiply by a number": lambda q: ops.mul_scalar(ops.mul_scalar(q, 0.4), -3.0),
    "cat": lambda q: torch.cat(q.chunk(2, 1)[::-1], 2),
    "avg_pool": lambda q: functional.avg_pool2d(q, 2),
    # PyTorch rounds ties another way in whole vectors of channels, and 16 are whole on every CPU.
    "channels-last avg_pool": lambda q: functional.avg_pool2d(q.reshape(1, 6, 3, 16).permute(0, 3, 1, 2), 2),
    "padded avg_pool": lambda q: functional.avg_pool2d(q, 3, 2, 1),
    "adaptive_avg_pool": lambda q: functional.adaptive_avg_pool2d(q, 3),
    "mean": lambda q: q.mean([2, 3]),
    "nearest": lambda q: functional.interpolate(q, scale_factor=2.0),
    "nearest-exact": lambda q: functional.interpolate(q, (5, 13), mode="nearest-exact"),
    "movedim": lambda q: q.movedim(1, -1).swapaxes(0, 1),
    "index": lambda q: q[:, torch.tensor([2, 0])],
    "shaped as another": lambda q: q[:1].expand_as(q).reshape_as(q.dequantize().flatten(1)).view_as(q),
    "max": lambda q: q.max(1)[0],
    "min of all": lambda q: q.min(),
    "topk": lambda q: q.topk(2)[0],
    "indices of max": lambda q: q.flatten()[q.flatten().max(0, True)[1]],
    "bilinear": lambda q: functional.interpolate(q, (11, 13), mode="bilinear"),
    "pad": lambda q: functional.pad(q, (1, 2), value=0.4),
    "layer_norm": lambda q: ops.layer_norm(q[..., :4], [4], ONES, ONES, 1e-5, 0.031, 100),
    "instance_norm": lambda q: ops.instance_norm(q, ONES, ONES, 1e-5, 0.031, 100),
    "batch_norm": lambda q: ops.batch_norm2d_relu(q, ONES, ONES, ONES, ONES, 1e-5, 0.031, 100),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name):
    def quantized(x):
        return OPERATORS[name](torch.quantize_per_tensor(x, 0.05, 71, torch.quint8))

    x = (torch.randn(2, 4, 6, 6) * 40).round() / 40  # Half of these are near a tie.
    got, expected = load(torch.jit.trace(lambda x: quantized(x).dequantize(), x))(x), quantized(x)
    assert_same_steps(got, expected.dequantize(), expected.q_scale(), 0 if name == "quantize" else 0.01)


def crosses_partitions(x):
    q = torch.quantize_per_tensor(x, 0.05, 71, torch.quint8)
    parts = [q, q.clone(), q[:1], q]
    print(len(q), q.size(1), q.is_quantized)
    q.relu_()
    if bool(x.sum() > 0):
        q = torch.sigmoid(q)
    return torch.cat(parts).dequantize(), q.dequantize()


def test_quantised_tensors_pass_through_the_host_and_branches(capsys):
    model, x = load(torch.jit.script(crosses_partitions)), torch.randn(3, 5)
    for given in x, -x:
        torch.testing.assert_close(model(given), crosses_partitions(given))
    assert capsys.readouterr().out == "3 5 True\n" * 4


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda q: (q.dequantize(), q), "returns a quantised tensor"),
        (lambda q: q.sort()[1], "aten::sort.*quantised"),
        (lambda q: q == q, "aten::eq.*quantised"),
        (lambda q: ops.add(q, q, -1.0, 0).dequantize(), "scale must be positive.*quantized::add"),
    ],
)
def test_refusals(function, message):
    x = torch.randn(4)
    script = torch.jit.trace(lambda x: function(torch.quantize_per_tensor(x, 0.05, 71, torch.quint8)), x)
    with pytest.raises(fuseline.FuselineError, match=message):
        fuseline.load(archive(script), strict=False)(x)


def test_layers_run_in_bytes_without_pytorch(tmp_path, monkeypatch):
    module, tagger = network(x := torch.randn(2, 3, 10, 10)), quantization.quantize_dynamic(Tagger(nn.LSTM))
    torch.jit.save(torch.jit.script(module), tmp_path / "static.pt")
    torch.jit.save(torch.jit.script(tagger), tmp_path / "dynamic.pt")
    np.save(tmp_path / "x.npy", x.numpy())
    program = (
        "import sys; sys.modules['torch'] = None; import fuseline, numpy as np;"
        "np.save('y.npy', fuseline.load('static.pt')(np.load('x.npy')));"
        "fuseline.load('dynamic.pt')(np.ones((2, 3, 6), 'float32'))"
    )
    monkeypatch.setenv("FUSELINE_LOG", "ir")
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert_same_steps(torch.from_numpy(np.load(tmp_path / "y.npy")), module(x), last_scale(module))
    fused = "".join(graph for graph in run.stderr.split("after ") if graph.startswith("fuse:"))
    assert set(re.findall(r"fsl::(\w*(?:conv|matmul))\b", fused)) == {"byte_conv", "byte_matmul"}
