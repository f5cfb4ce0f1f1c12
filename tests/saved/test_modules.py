"""Saving and caching what comes from PyTorch."""

import io
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support.scripted import assert_same, reference_of, saved

import fuseline
from fuseline import cli


class Pair(NamedTuple):
    total: torch.Tensor
    calls: int


class Stream(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.calls, self.gain = torch.nn.Linear(4, 4), 0, 1.0
        self.register_buffer("memory", torch.zeros(2, 4))
        self.register_buffer("first_row", self.memory[0])

    def forward(self, x, scale: float = 2.0) -> Pair:
        self.memory.add_(self.layer(x).sum(0) * scale * self.gain)
        self.calls += 1
        return Pair(self.first_row + 1, self.calls)


def mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)).eval()


def again(model):
    return pickle.loads(pickle.dumps(model))


def test_seen_shapes_need_no_compilation_in_any_order():
    model, inputs = fuseline.load(saved(mlp())), [torch.rand(3, 4), torch.rand(5, 4), torch.rand(2, 2, 4)]
    for x in inputs:
        model(x)
    twin = again(model)
    for x in inputs[::-1]:
        assert_same(twin(x), mlp()(x))
    assert twin.stats.compilations == 0
    assert_same(again(twin[2])(torch.ones(8)), mlp()[2](torch.ones(8)))


def test_state_and_views_are_saved_as_they_are():
    archive, x = saved(Stream(), _extra_files={"note": "kept"}), torch.rand(3, 4)
    model, reference = fuseline.load(archive), reference_of(archive)
    model.gain = reference.gain = 3.0
    assert_same(model(x), reference(x))
    twin = again(model)
    assert twin.extra_files == {"note": b"kept"}
    assert_same(twin(x), reference(x))
    twin = again(twin)
    twin.gain = reference.gain = 5.0
    assert_same(twin(x, scale=1.0), reference(x, scale=1.0))
    assert model.calls == 1


def test_an_assignment_reaches_a_model_that_started_from_stored_code():
    model, x = fuseline.load(saved(mlp()[0])), torch.rand(3, 4)
    model(x)
    twin = again(model)
    before = twin(x)
    twin.bias = twin.bias + 1
    assert_same(twin(x), before + 1)


def test_the_cache_holds_code_but_no_state():
    archive, x = saved(Stream()), torch.rand(3, 4)
    for is_warm in False, True:
        model, reference = fuseline.load(archive), reference_of(archive)
        for _ in range(4):
            assert_same(model(x), reference(x))
        assert (model.stats.compilations == 0) == is_warm


def test_a_weight_that_was_written_later_does_not_reach_the_cache():
    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(40_000, 16))

        def forward(self, ids):
            return self.rows[ids]

        @torch.jit.export
        def bump(self):
            self.rows.add_(1)

    archive = saved(Table())
    for _ in range(2):
        model = fuseline.load(archive)
        assert model(np.array([1, 2])).max() == 0
        model.bump()


def test_the_compile_command_leaves_state_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.pt").write_bytes(saved(Stream()))
    for options, has_code in ([], False), (["--shape", "x=3x4"], True):
        assert cli.main(["compile", "m.pt", "-o", "m.fsl", *options]) == 0
        assert ("no code" not in capsys.readouterr().out) == has_code
        model, x = fuseline.load("m.fsl"), torch.rand(3, 4)
        assert_same(model(x), reference_of(saved(Stream()))(x))
        assert (model.stats.compilations == 0) == has_code


def test_an_exported_program_is_saved():
    file, x = io.BytesIO(), torch.rand(3, 4)
    torch.export.save(torch.export.export(mlp(), (x,)), file)
    assert_same(again(fuseline.load(file.getvalue()))(x), mlp()(x))


def test_captures_keep_their_guards_and_structure():
    def function(x, options, flip=False):
        y = x * options["gain"] if x.shape[0] < 10 else x - 1
        return {"y": -y if flip else y, "more": [y.sum(), None]}

    gain = {"gain": torch.tensor(2.0)}
    model = fuseline.compile(function, (torch.rand(3, 2), gain))
    model(torch.rand(3, 2), gain), model(torch.rand(5, 2), gain), model(torch.rand(3, 2), gain, flip=True)
    twin = again(again(model))
    for x, more in (torch.rand(3, 2), {}), (torch.rand(5, 2), {}), (torch.rand(3, 2), {"flip": True}):
        assert_same(twin(x, options=gain, **more), function(x, gain, **more))
    assert twin.stats.compilations == 0
    assert_same(twin(torch.ones(7, 2), gain), function(torch.ones(7, 2), gain))
    assert isinstance(twin(np.ones((3, 2), "float32"), {"gain": np.array(2, "float32")})["y"], np.ndarray)
    for arguments in (torch.rand(12, 2), gain), (torch.rand(3, 2).double(), gain), (torch.rand(3, 2), {}):
        with pytest.raises(fuseline.FuselineError, match="fits none"):
            twin(*arguments)


def bessel(x):
    return torch.special.spherical_bessel_j0(x + 1)


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_strict_refuses_a_saved_fallback_when_it_is_loaded(tmp_path):
    model = fuseline.load(saved(bessel))
    model(torch.rand(3))
    model.save(tmp_path / "m.fsl")
    with pytest.raises(fuseline.FuselineError, match="spherical_bessel_j0"):
        fuseline.load(tmp_path / "m.fsl", strict=True)


def test_the_models_own_attributes_hide_none_of_a_modules():
    module = torch.nn.Sequential()
    module.inputs, module.outputs = torch.nn.Linear(4, 3), torch.nn.Linear(3, 2)
    model, x = fuseline.load(saved(module)), torch.rand(2, 4)
    assert_same(model(x), module(x))
    assert_same(again(model).inputs(x), module.inputs(x))
