"""What becomes of the file that an export or a command replaces."""

import os
import shutil

import numpy as np
import pytest
from support.onnx_models import declare, floats, make_model, node, run_oracle, session

import fuseline
from fuseline import cli
from fuseline.export import files

X = floats(512)


def adder(weight):
    ports = ([declare(name, "float32", [512])] for name in "xy")
    return make_model([node("Add", ["x", "w"], ["y"])], *ports, w=np.full(512, weight, np.float32)).SerializeToString()


def export(weight, path):
    fuseline.load(adder(weight)).export_onnx(path, X)


def weight_in(path):
    (weight,) = set(run_oracle(session(path), [np.zeros_like(X)])[0])
    return weight


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.fixture
def in_two_files(monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", 1024)


@pytest.mark.parametrize("command", ["export", "compile", "explain", "run"])
def test_a_command_keeps_links_and_permissions(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(adder(1))
    np.save("x.npy", X)
    (real := tmp_path / "real").write_bytes(b"old")
    real.chmod(0o640)
    (tmp_path / "link").symlink_to("real")
    with real.open("rb") as reader:
        assert cli.main([command, "m.onnx", "x=x.npy", "-o", "link"]) == 0
        assert reader.read() == b"old"
    assert (tmp_path / "link").is_symlink() and mode_of(real) == 0o640 and real.stat().st_size > 1000
    assert sorted(os.listdir()) == ["link", "m.onnx", "real", "x.npy"]


def test_a_command_writes_into_a_pipe(tmp_path):
    (tmp_path / "m.onnx").write_bytes(adder(1))
    np.save(tmp_path / "x.npy", X)
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert cli.main(["run", str(tmp_path / "m.onnx"), str(tmp_path / "x.npy"), "-o", str(pipe)]) == 0
        assert reader.read().startswith(b"PK") and pipe.is_fifo()


def test_external_data_is_as_private_as_its_model(tmp_path, in_two_files):
    (path := tmp_path / "m.onnx").touch(0o600)
    for weight in 1, 2:
        export(weight, path)
        assert {file.name: mode_of(file) for file in tmp_path.iterdir()} == {"m.onnx": 0o600, "m.onnx.data": 0o600}
        assert weight_in(path) == weight


def test_a_pair_written_through_a_link_loads_by_either_name(tmp_path, in_two_files):
    (tmp_path / "store").mkdir()
    (link := tmp_path / "latest.onnx").symlink_to("store/v1.onnx")
    for weight in 1, 2:
        export(weight, link)
        assert link.is_symlink() and weight_in(link) == weight_in(link.resolve()) == weight
        assert sorted(os.listdir(tmp_path)) == ["latest.onnx", "store", "v1.onnx.data"]
    (other := tmp_path / "v1.onnx.data").unlink()
    other.write_bytes(b"another model's")
    with pytest.raises(fuseline.FuselineError, match="is another file"):
        export(3, link)
    assert other.read_bytes() == b"another model's" and weight_in(link.resolve()) == 2


def test_a_crash_at_any_point_leaves_a_whole_pair(tmp_path, in_two_files, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    export(1, folder / "m.onnx")
    rename, crashes = os.replace, []

    def copy_then_rename(*names):
        crashes.append(shutil.copytree(folder, tmp_path / f"crash{len(crashes)}"))
        rename(*names)

    monkeypatch.setattr(os, "replace", copy_then_rename)
    export(2, folder / "m.onnx")
    assert [weight_in(left / "m.onnx") for left in (*crashes, folder)] == [1, 1, 2, 2, 2]


@pytest.mark.parametrize(("successes", "weight"), [(0, 1), (1, 1), (2, 2), (3, 2)])
def test_a_full_disk_leaves_a_whole_pair(tmp_path, in_two_files, monkeypatch, successes, weight):
    export(1, path := tmp_path / "m.onnx")
    renames = [os.replace] * successes

    def rename(*names):
        if not renames:
            raise OSError(0, "No space left on device")
        renames.pop()(*names)

    monkeypatch.setattr(os, "replace", rename)
    with pytest.raises(fuseline.FuselineError, match="No space"):
        export(2, path)
    assert weight_in(path) == weight
    assert weight == 2 or sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"]
