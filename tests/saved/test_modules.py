"""Saving and caching what comes from PyTorch."""

import io
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support.scripted import assert_same, reference_of, saved

import fuseline
from fuseline import cli, formats
from fuseline.formats.fsl.container import Writer
from fuseline.runtime.store.cache import finish_writing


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


@pytest.fixture
def on_disk(tmp_path):
    """Saves a module to a file, since the cache keeps nothing of bytes."""

    def write(module):
        (path := tmp_path / "module.pt").write_bytes(saved(module))
        return path

    return write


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


def test_the_cache_holds_code_but_no_state(on_disk):
    archive, x = on_disk(Stream()), torch.rand(3, 4)
    for is_warm in False, True:
        model, reference = fuseline.load(archive), reference_of(archive.read_bytes())
        for _ in range(4):
            assert_same(model(x), reference(x))
        assert (model.stats.compilations == 0) == is_warm


def test_a_warm_start_reads_neither_the_file_nor_the_graph(tmp_path, monkeypatch):
    path, inputs = tmp_path / "m.pt", [torch.ones(3, 4), torch.ones(2, 2, 4)]
    path.write_bytes(saved(mlp()))
    cold = fuseline.load(path)
    expected = list(map(cold, inputs))
    monkeypatch.setattr(formats, "parse", None)
    warm = fuseline.load(path)
    path.unlink()
    assert_same(list(map(warm, inputs)), expected)
    assert "stored code" in repr(warm) and warm.stats.compilations == 0
    twin = again(warm)
    assert_same(list(map(twin, inputs)), expected)
    assert "stored code" in repr(twin)
    assert_same(warm.eval()(torch.ones(4)), mlp()(torch.ones(4)))


class Tunable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.note, self.sizes = 2.0, "first", {"first": 1}
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        return x * self.gain + self.shift

    @torch.jit.export
    def bump(self):
        self.shift.add_(1)

    @torch.jit.export
    def grow(self):
        self.sizes["second"] = 2

    @torch.jit.export
    def negate(self, x):
        return -x


CHANGES = {
    "a folded number": lambda model: setattr(model, "gain", 5.0),
    "an attribute that no code reads": lambda model: setattr(model, "note", "second"),
    "a weight": lambda model: model.bump(),
    "a container": lambda model: model.grow(),
    "training mode": lambda model: model.eval(),
    "nothing, but another method runs": lambda model: model.negate(torch.ones(4)),
}


@pytest.mark.parametrize("moment", ["before the call", "after the call", "in a warm start", "during the write"])
@pytest.mark.parametrize("change", CHANGES)
def test_no_change_to_a_module_reaches_the_next_start(change, moment, monkeypatch, on_disk):
    archive, x, add = on_disk(Tunable()), torch.ones(4), Writer.add
    model = fuseline.load(archive)

    def change_and_add(*arguments):
        monkeypatch.setattr(Writer, "add", add)
        CHANGES[change](model)
        return add(*arguments)

    if moment == "during the write":
        monkeypatch.setattr(Writer, "add", change_and_add)
    if moment != "before the call":
        model(x)
    if moment == "in a warm start":
        model = fuseline.load(archive)
    if moment != "during the write":
        CHANGES[change](model)
        model(x)
    later = fuseline.load(archive)
    assert_same(later(x), x * 3)
    assert (later.gain, later.note, later.sizes, later.training) == (2.0, "first", {"first": 1}, True)
    assert later.shift.tolist() == [1] * 4


def test_a_start_that_learns_nothing_writes_nothing(cache_folder, on_disk):
    archive, files = on_disk(Tunable()), set()
    for _ in range(3):
        model = fuseline.load(archive)
        model.gain = 3.0
        model(torch.ones(4))
        finish_writing()
        files |= {path.stat().st_ino for path in cache_folder.glob("*.fsl")}
    (entry,) = cache_folder.glob("*.fsl")
    assert len(files) == 1
    with pytest.raises(fuseline.FuselineError, match="holds no graph"):
        fuseline.load(entry)


def test_a_module_too_large_for_the_cache_still_leaves_its_code(monkeypatch, on_disk):
    monkeypatch.setenv("FUSELINE_CACHE_MB", "1")
    archive = on_disk(torch.nn.Linear(400, 400))
    for compilations in 1, 0:
        model = fuseline.load(archive)
        model(torch.ones(2, 400))
        assert model.stats.compilations == compilations


def test_a_weight_that_was_written_later_does_not_reach_the_cache(on_disk):
    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(40_000, 16))

        def forward(self, ids):
            return self.rows[ids]

        @torch.jit.export
        def bump(self):
            self.rows.add_(1)

    archive = on_disk(Table())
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
