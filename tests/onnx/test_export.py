import io

import numpy as np
import onnx
import pytest
import torch
from support.onnx_models import assert_same, declare, floats, make_model, node, run_oracle, session

import fuseline
from fuseline import cli
from fuseline.errors import InputError, UnsupportedError
from fuseline.export import files

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

BATCH = {"x": {0: "batch"}}


def loaded(module):
    stream = io.BytesIO()
    torch.jit.save(torch.jit.script(module.eval()), stream)
    return fuseline.load(stream.getvalue())


def check_export(module, path, shapes, dynamic=BATCH, opset=None):
    """Exports at the first shape, compares with eager at all of them, and gives the operators used."""
    loaded(module).export_onnx(path, (floats(*shapes[0]),), opset, dynamic)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert model.opset_import[0].version == (opset or 18)
    for shape in shapes:
        expected = module(torch.from_numpy(floats(*shape)))
        expected = expected if isinstance(expected, tuple) else [expected]
        assert_same(run_oracle(session(path), [floats(*shape)]), [y.detach().numpy() for y in expected])
    return {proto.op_type for proto in model.graph.node}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("opset", [9, 11, 13, 18, 20])
def test_layers_keep_their_operators(path, opset):
    nn = torch.nn
    layers = [nn.Conv2d(3, 4, 3, padding=1), nn.MaxPool2d(3, 2, 1), nn.GELU(), nn.LayerNorm(4), nn.Softmax(1)]
    kinds = check_export(nn.Sequential(*layers), path, [(1, 3, 8, 8), (3, 3, 8, 8)], {0: {0: "batch"}}, opset)
    assert kinds >= {"Conv", "MaxPool", "Softmax"}
    assert ("LayerNormalization" in kinds, "Gelu" in kinds) == (opset >= 17, opset >= 20)


class Fills(torch.nn.Module):
    def forward(self, x):
        return torch.zeros_like(x), torch.ones_like(x, dtype=torch.int64), torch.full_like(x, 2.5)


@pytest.mark.parametrize("dynamic", [BATCH, {}])
def test_fills_are_never_stored(path, dynamic):
    assert "ConstantOfShape" in check_export(Fills(), path, [(2, 50), (3 if dynamic else 2, 50)], dynamic, 9)
    assert all(np.prod(tensor.dims) <= 2 for tensor in onnx.load(path).graph.initializer)


class Recurrent(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = getattr(torch.nn, kind)(3, 4, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layers(x)[0]


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_layer_exported_at_batch_one_runs_at_any_size(path, kind):
    kinds = check_export(Recurrent(kind), path, [(1, 5, 3), (4, 2, 3)], {0: {0: "batch", 1: "length"}})
    assert kinds >= {kind, "ConstantOfShape"}
    assert session(path).get_outputs()[0].shape == ["batch", "length", 8]


class Branching(torch.nn.Module):
    def forward(self, x):
        y = x * 2 if x.size(0) > 2 else x - 1
        steps = []
        for _ in range(x.size(0)):
            y = torch.sin(y) if bool(y.sum() > 0) else y + 1
            steps.append(y)
        return torch.stack(steps)


def test_control_flow_stays(path):
    assert check_export(Branching(), path, [(2, 3), (5, 3), (1, 3)]) >= {"If", "Loop"}


class Indexing(torch.nn.Module):
    def forward(self, x):
        y = x.clone()
        y[:, 1:3] = x[:, :2].flip(1).cumsum(0)
        return y[y > 0], y.topk(2)[1], torch.expm1(y).log1p() + torch.atan2(y, x)


def test_indexing_and_writes(path):
    check_export(Indexing(), path, [(2, 4), (5, 4)])


class Accumulating(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(0)

    def forward(self, x, gain: float):
        if self.total.numel() == 0:
            self.total = torch.zeros_like(x)
        self.total = self.total + x * gain
        return self.total.tanh()


def test_state_becomes_inputs_and_outputs(path):
    module = Accumulating()
    loaded(module).export_onnx(path, (floats(1, 3), 0.5), dynamic=BATCH)
    oracle, total = session(path), np.zeros((4, 3), np.float32)
    assert [(port.name, port.shape) for port in oracle.get_inputs()] == [("x", ["batch", 3]), ("total", ["batch", 3])]
    for seed in range(3):
        y, total = run_oracle(oracle, [floats(4, 3, seed=seed), total])
        assert_same(y, [module(torch.from_numpy(floats(4, 3, seed=seed)), 0.5).numpy()])


class Rigid(torch.nn.Module):
    def forward(self, x):
        return x.view(2, 3)


def test_a_fixed_size_is_an_error_and_leaves_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(UnsupportedError, match=r"aten::view.*test_export\.py.*fixes 'batch' at 2"):
        loaded(Rigid()).export_onnx(path, (floats(2, 3),), dynamic=BATCH)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_an_opset_is_never_changed(path):
    model = make_model([node("BitwiseNot", ["x"], ["y"], "flip")], [declare("x", "int32", [2])], ["y"])
    with pytest.raises(UnsupportedError, match=r"'flip' to opset 13.*needs opset 18"):
        fuseline.load(model.SerializeToString()).export_onnx(path, np.int32([1, 2]), 13)


@pytest.mark.parametrize("dynamic", [{"z": {0: "n"}}, {"x": {2: "n"}}, {"x": [0]}])
def test_bad_dynamic(path, dynamic):
    with pytest.raises(InputError, match="dynamic"):
        loaded(Fills()).export_onnx(path, (floats(2, 3),), dynamic=dynamic)


def test_large_weights_go_to_external_data(path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", 4096)
    check_export(torch.nn.Sequential(torch.nn.Linear(64, 64)), path, [(1, 64), (2, 64)], {0: {0: "batch"}})
    assert path.stat().st_size < 4096 < path.with_name("model.onnx.data").stat().st_size


def test_command(path):
    torch.jit.save(torch.jit.script(Fills()), source := path.with_suffix(".pt"))
    assert cli.main(["export", str(source), "-o", str(path), "--opset", "12", "--shape", "x=batchx3"]) == 0
    assert session(path).get_inputs()[0].shape == ["batch", 3]


def test_captured_function(path):
    layer, x = torch.nn.Linear(3, 2), torch.from_numpy(floats(1, 3))
    fuseline.compile(lambda x: layer(x).view(x.size(0), 1, 2), (x,)).export_onnx(path, (x,), dynamic=BATCH)
    expected = layer(torch.from_numpy(floats(4, 3))).detach().numpy()[:, None]
    assert_same(run_oracle(session(path), [floats(4, 3)]), [expected])
    with pytest.raises(UnsupportedError, match="'batch' as dynamic"):
        fuseline.compile(lambda x: x + 1 if x.size(0) < 5 else x, (x,)).export_onnx(path, (x,), dynamic=BATCH)


def check_captured(function, path, shapes):
    x = torch.from_numpy(floats(*shapes[0]))
    fuseline.compile(function, (x,)).export_onnx(path, (x,), dynamic={0: {0: "batch", 1: "length"}})
    for shape in shapes:
        expected = function(torch.from_numpy(floats(*shape))).detach().numpy()
        assert_same(run_oracle(session(path), [floats(*shape)]), [expected])


@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_captured_recurrent_layer_keeps_its_length_dynamic(path, kind):
    check_captured(Recurrent(kind), path, [(1, 5, 3), (4, 2, 3)])
    assert kind in {proto.op_type for proto in onnx.load(path).graph.node}


def test_capture_need_not_hold_where_the_function_fails(path):
    check_captured(lambda x: torch.avg_pool1d(x[:, 1:], 2), path, [(2, 5), (1, 3), (3, 8)])


def test_captured_branch_on_a_size_of_one_must_change_nothing(path):
    check_captured(lambda x: x if x.size(0) == 1 else x.mean(0, keepdim=True), path, [(2, 3), (1, 4)])
    with pytest.raises(UnsupportedError, match=r"'batch' as dynamic.*at size 1"):
        check_captured(lambda x: x * 3 if x.size(0) == 1 else x * 2, path, [(1, 3)])
