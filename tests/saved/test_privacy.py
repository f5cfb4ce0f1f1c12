"""What the cache lets other users read or plant, and what a loaded model takes from files that change."""

import os
import shutil
import stat
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.small_models import Dense

import fuseline
from fuseline.runtime.store.cache import finish_writing

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions"),
    pytest.mark.usefixtures("no_recipes"),
]

LARGE, OTHER = Dense(600), Dense(600, seed=1)  # Over 1 MiB, so known by their stamps.


def compilations(dense, model):
    time.sleep(0.05)  # A file's stamp is trusted once it has stood still.
    count = dense.check(fuseline.load(model))
    finish_writing()
    return count


def modes(folder):
    assert all(stat.S_IMODE(path.stat().st_mode) == 0o400 for path in folder.glob("*.kernels"))
    return {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir() if path.suffix != ".kernels"}


@pytest.fixture
def public_folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        previous = os.umask(0o022)
        yield Path(folder)
        os.umask(previous)


def test_bytes_leave_nothing_on_disk(cache_folder):
    assert [compilations(LARGE, LARGE.data) for _ in range(2)] == [1, 1]
    assert not list(cache_folder.glob("*"))


@pytest.mark.parametrize("private", ["nothing", "m.onnx", "w.bin", "."])
def test_an_entry_is_no_more_readable_than_its_model(private, public_folder, cache_folder):
    path = public_folder / "m.onnx"
    onnx.save(onnx.load_from_string(LARGE.data), path, save_as_external_data=True, location="w.bin")
    for name in "m.onnx", "w.bin":
        (public_folder / name).chmod(0o644)
    if private != "nothing":
        (public_folder / private).chmod(0o700)
    compilations(LARGE, path)
    (entry,) = cache_folder.glob("*.fsl")
    assert stat.S_IMODE(entry.stat().st_mode) == (0o444 if private == "nothing" else 0o400)


def test_an_entry_follows_a_model_that_becomes_private(public_folder, cache_folder):
    path = Dense().write(public_folder / "m.onnx")
    compilations(Dense(), path)
    assert modes(cache_folder) == {0o444}
    path.chmod(0o600)
    assert compilations(Dense(), path) == 0 and modes(cache_folder) == {0o400}


def as_link(file):
    file.rename(moved := file.parent.with_name(f"{file.name}.elsewhere"))
    file.symlink_to(moved)


def as_pipe(file):
    file.unlink()
    os.mkfifo(file)


def give_away(file):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(file, 12345, -1)


@pytest.mark.parametrize("expose", [as_link, as_pipe, give_away, lambda file: file.chmod(0o666)])
def test_an_entry_that_another_user_could_have_written_is_replaced(expose, tmp_path, cache_folder):
    path = Dense().write(tmp_path / "m.onnx")
    compilations(Dense(), path)
    expose(*cache_folder.glob("*.fsl"))
    assert [compilations(Dense(), path) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("suffix", ["fsl", "id"])
def test_files_that_have_swapped_names_are_not_used(suffix, tmp_path, cache_folder):
    paths = {dense: dense.write(tmp_path / f"{n}.onnx") for n, dense in enumerate((LARGE, OTHER))}
    for dense, path in paths.items():
        compilations(dense, path)
    first, second = cache_folder.glob(f"*.{suffix}")
    first.rename(spare := tmp_path / "spare"), second.rename(first), spare.rename(second)
    assert [compilations(*pair) for pair in paths.items()] == [int(suffix == "fsl")] * 2


def test_a_note_is_not_written_through_a_link(tmp_path, cache_folder):
    path, victim = LARGE.write(tmp_path / "m.onnx"), tmp_path / "victim"
    victim.write_text("precious")
    compilations(LARGE, path)
    (note,) = cache_folder.glob("*.id")
    note.unlink()
    note.symlink_to(victim)
    assert compilations(LARGE, path) == 0 and victim.read_text() == "precious"


def test_another_version_of_onnx_has_another_entry(tmp_path, monkeypatch):
    path = Dense().write(tmp_path / "m.onnx")
    compilations(Dense(), path)
    monkeypatch.setattr(onnx, "__version__", "99.0")
    assert compilations(Dense(), path) == 1


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_a_write_through_a_mapping_in_shared_memory_is_seen():
    dense = Dense(600)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = Path(folder, "m.onnx")
        onnx.save(onnx.load_from_string(dense.data), path, save_as_external_data=True, location="w.bin")
        mapped = np.memmap(path.with_name("w.bin"), "float32", "r+", shape=dense.weight.shape)
        for _ in range(2):
            mapped[:] = dense.weight = -dense.weight
            assert [compilations(dense, path) for _ in range(2)] == [1, 0]


def save(dense, path):
    dense.check(model := fuseline.load(dense.data))
    model.save(path)
    time.sleep(0.05)
    return path


@pytest.mark.parametrize("megabytes", ["0", "100"])
@pytest.mark.parametrize("width", [16, 600])
def test_writing_over_a_saved_file_leaves_its_model_alone(width, megabytes, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_MB", megabytes)
    dense, other = Dense(width), Dense(width, seed=1)
    live = fuseline.load(path := save(dense, tmp_path / "live.fsl"))
    shutil.copyfile(save(other, tmp_path / "next.fsl"), path)
    assert dense.check(live) == other.check(fuseline.load(path)) == 0
    path.write_bytes(b"")
    dense.check(live)
    live.save(path)  # Only now does it read its graph.
    dense.check(fuseline.load(path, bounds={"n": 9}))


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs /proc")
def test_loads_of_a_saved_file_map_one_read_only_copy(tmp_path, cache_folder):
    path = save(LARGE, tmp_path / "m.fsl")
    models = [fuseline.load(path) for _ in range(2)]
    (copy,) = cache_folder.iterdir()
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert sum(line.endswith(str(copy)) for line in maps) == len(models) and modes(cache_folder) == {0o400}
    assert not any(str(path) in line for line in maps)


def test_a_damaged_copy_is_made_again(tmp_path, cache_folder):
    path = save(LARGE, tmp_path / "m.fsl")
    fuseline.load(path)
    (copy,) = cache_folder.iterdir()
    whole = copy.read_bytes()
    copy.unlink()
    copy.write_bytes(whole[:4096] + bytes(len(whole) - 8192) + whole[-4096:])
    copy.chmod(0o400)
    assert [compilations(LARGE, path) for _ in range(2)] == [1, 0]
