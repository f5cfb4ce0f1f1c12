import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support.onnx_models import assert_same, run_oracle, session
from support.small_models import Dense, from_text, output_of, random, run_python, start_python

import fuseline
from fuseline import formats, system
from fuseline.formats.fsl import container
from fuseline.onnxruntime import InferenceSession
from fuseline.runtime.compiler import COMPILING
from fuseline.runtime.model import source_of
from fuseline.runtime.store import content
from fuseline.runtime.store.cache import finish_writing
from fuseline.runtime.store.folder import Store
from fuseline.weights.panels import Panels

pytestmark = pytest.mark.usefixtures("no_recipes")

DENSE = Dense()


def entries(folder):
    finish_writing()
    return sorted(folder.glob("*.fsl"))


@pytest.fixture
def path(tmp_path):
    return DENSE.write(tmp_path / "m.onnx")


@pytest.fixture(params=["hashed", "stamped"])
def settle(request, monkeypatch):
    """Runs a test for small files, and for large ones, which are known by their stamps once they have stood still."""
    if request.param == "hashed":
        return lambda: None
    monkeypatch.setattr(content, "SMALL", 0)
    return lambda: time.sleep(0.05)


def test_an_entry_is_found_by_content(path, settle, monkeypatch):
    settle()
    assert DENSE.check(fuseline.load(path)) == 1
    monkeypatch.setattr(formats, "parse", None)
    for same in path, DENSE.write(path.with_name("copy.bin")), DENSE.data:
        assert DENSE.check(fuseline.load(same)) == 0


def test_a_cached_model_does_not_wait_for_the_entry_of_another_of_its_size(path, cache_folder, tmp_path):
    x, twin = random(3, 4), tmp_path / "twin.onnx"
    for file, factor in (path, 2), (twin, 3):
        onnx.save(from_text(f"g (float[3,4] x) => (float[3,4] y) <float c = {{{factor}}}> {{ y = Mul(x, c) }}"), file)
    fuseline.load(path)(x)
    finish_writing()
    with ThreadPoolExecutor(1) as other, COMPILING:  # The twin's writer needs this lock, as if a third model had it.
        fuseline.load(twin)(x)
        np.testing.assert_array_equal(other.submit(lambda: fuseline.load(path)(x)).result(timeout=30), 2 * x)


def test_a_file_that_keeps_its_size_and_time_is_still_seen_to_change(path, settle):
    for seed in 0, 1, 2:
        dense = Dense(seed=seed)
        os.utime(dense.write(path), (1, 1))
        settle()
        assert [dense.check(fuseline.load(path)) for _ in range(2)] == [1, 0]


def test_a_file_that_changes_after_loading_affects_nothing(path, settle):
    other = Dense(seed=1)
    settle()
    cold = fuseline.load(path)
    other.write(path)
    DENSE.check(cold)
    assert other.check(fuseline.load(path)) == 1
    warm = fuseline.load(path)
    DENSE.write(path)
    warm.save(path.with_suffix(".fsl"))
    other.check(fuseline.load(path.with_suffix(".fsl"), bounds={"n": 9}))


def products(dtype_of_weights="float32"):
    """Weights that are packed as they lie, transposed and as filters, with columns that leave a panel part empty."""
    text = """g (float[n, 200] x, float[1, 40, 3, 3] image) => (float[n, 170] y, float[1, 50, 2, 2] z) {
        h = MatMul(x, plain) y = Gemm<transB = 1>(h, turned) z = Conv(image, filters)
    }"""
    shapes = {"plain": (200, 300), "turned": (170, 300), "filters": (50, 40, 2, 2)}
    weights = {name: random(*shape).astype(dtype_of_weights).astype("float32") for name, shape in shapes.items()}
    onnx.helper.set_model_props(proto := from_text(text, **weights), {"author": "test"})
    return proto, weights, (random(3, 200), random(1, 40, 3, 3))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_entry_holds_each_weight_once_and_stands_alone(dtype, path, cache_folder):
    proto, weights, inputs = products(dtype)
    onnx.save(proto, path)
    fuseline.load(path)(*inputs)
    assert entries(cache_folder)[0].stat().st_size < 1.4 * path.stat().st_size
    warm = fuseline.load(path)
    DENSE.write(path)
    assert_same(warm(*inputs), run_oracle(session(proto), inputs))
    held = [node.attrs["value"] for node in source_of(warm).graph.nodes if "value" in node.attrs]
    assert {x.tobytes() for x in held} == {x.tobytes() for x in weights.values()}
    with pytest.raises(fuseline.FuselineError, match="is an entry of the disk cache"):
        source_of(fuseline.load(entries(cache_folder)[0]))


def test_a_weight_that_packing_does_not_give_back_is_stored_whole(path, monkeypatch):
    monkeypatch.setattr(Panels, "unpack", lambda self, packed, array: array.fill(0))
    (dense := Dense(64)).check(fuseline.load(dense.write(path)))
    warm = fuseline.load(path)
    warm.save(path.with_suffix(".fsl"))
    assert dense.check(fuseline.load(path.with_suffix(".fsl"), bounds={"n": 9})) == 1


def test_a_warm_graph_unpacks_nothing_for_its_metadata_or_a_transposed_input(path):
    proto, _, (x, image) = products()
    onnx.save(proto, path)
    expected = fuseline.load(path)(x, image)
    warm = InferenceSession(path)
    assert_same(warm.run(None, {"x": np.asfortranarray(x), "image": image}), expected, tolerance=0)
    assert warm.get_modelmeta().custom_metadata_map == {"author": "test"} and "stored code" in repr(warm._sess)


def test_a_file_that_outgrows_the_cache_pushes_nothing_out(cache_folder):
    store = Store(cache_folder, 1000)
    store.put(kept := f"{'0' * 32}.id", b"small", is_public=False)
    with pytest.raises(OSError, match="FUSELINE_CACHE_MB"), store.writing(f"{'1' * 32}.id", 10, False) as file:
        file.write(bytes(2000))
    assert list(store.listing()) == [kept]


def test_external_data_is_part_of_the_key(path):
    for seed in 0, 1:
        dense = Dense(seed=seed)
        path.with_name("w.bin").unlink(missing_ok=True)
        onnx.save(dense.proto, path, save_as_external_data=True, location="w.bin", size_threshold=0)
        time.sleep(0.05)
        assert [dense.check(fuseline.load(path)) for _ in range(2)] == [1, 0]
    path.with_name("w.bin").unlink()
    with pytest.raises(fuseline.FuselineError, match=r"w\.bin"):
        fuseline.load(path)


def test_a_damaged_entry_is_rebuilt(path, cache_folder):
    DENSE.check(fuseline.load(path))
    (entry,) = entries(cache_folder)
    whole = entry.read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 9, 13, 100, len(whole) - 2))
    for damaged in b"", whole[: len(whole) // 2], *flipped:
        entry.unlink()
        entry.write_bytes(damaged)
        entry.chmod(0o400)
        assert [DENSE.check(fuseline.load(path)) for _ in range(2)] == [1, 0]


def test_a_damaged_graph_is_read_from_the_original(path, cache_folder):
    DENSE.check(fuseline.load(path))
    (entry,) = entries(cache_folder)
    entry.chmod(0o600)
    entry.write_bytes(entry.read_bytes().replace(b"onnx::Relu", b"onnx::Tanh"))
    model, (x, bias) = fuseline.load(path), DENSE.inputs()
    assert abs(model(x.tolist(), bias) - DENSE.expected(x, bias)).max() < 1e-5
    assert entries(cache_folder) == []


def test_a_full_disk_or_a_bad_folder_costs_only_time(path, cache_folder, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(container.Writer, "finish", fail)
    assert [DENSE.check(fuseline.load(path)) for _ in range(2)] == [1, 1]
    assert entries(cache_folder) == [] and [file.suffix for file in cache_folder.iterdir()] == [".kernels"]
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(path / "below a file"))
    assert [DENSE.check(fuseline.load(path)) for _ in range(2)] == [1, 1]


# Permissions do not stop root, and mounting needs root, so the disk's refusals come from an audit hook.
ON_A_READ_ONLY_DISK = """
    import errno, os, sys
    import fuseline
    from fuseline.runtime.store.cache import finish_writing
    from support.small_models import Dense

    refused, folder = [], os.environ["FUSELINE_CACHE_DIR"]
    def refuse_writes(event, arguments):
        opens_to_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = event in ("os.mkdir", "os.remove", "os.rename", "os.utime", "os.chmod")
        if not (opens_to_write or changes):
            return
        if (changes and isinstance(arguments[0], int)) or str(arguments[0]).startswith(folder):
            refused.append(event)
            raise OSError(errno.EROFS, "Read-only file system")
    sys.addaudithook(refuse_writes)

    model = fuseline.load(sys.argv[1])
    print(Dense(seed=int(sys.argv[2])).check(model))
    finish_writing()
    assert refused
"""


@pytest.mark.parametrize("held", ["nothing", "this model", "another model", "a damaged entry"])
def test_a_read_only_disk_serves_what_it_holds_and_otherwise_costs_only_time(held, path, cache_folder):
    seed = int(held == "another model")
    if held != "nothing":
        DENSE.check(fuseline.load(path))
        (entry,) = entries(cache_folder)
    if held == "a damaged entry":
        entry.chmod(0o600)
        entry.write_bytes(entry.read_bytes()[:-100])
    before = {file: file.read_bytes() for file in cache_folder.glob("*")}
    assert run_python(ON_A_READ_ONLY_DISK, Dense(seed=seed).write(path), seed) == str(int(held != "this model"))
    assert {file: file.read_bytes() for file in cache_folder.glob("*")} == before


def test_the_entries_used_longest_ago_make_room(cache_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSELINE_CACHE_MB", "1")
    cache_folder.mkdir()
    (cache_folder / "mine.fsl").write_text("not the cache's own")
    models = [Dense(310, seed) for seed in range(3)]
    paths = [model.write(tmp_path / f"{n}.onnx") for n, model in enumerate(models)]
    for n, compilations in zip((0, 1, 0, 2, 0, 1), (1, 1, 0, 1, 0, 1), strict=True):
        assert models[n].check(fuseline.load(paths[n])) == compilations
        finish_writing()
    assert sum(entry.stat().st_size for entry in entries(cache_folder)) <= 1 << 20
    assert (cache_folder / "mine.fsl").exists()


def test_it_can_be_turned_off(path, cache_folder, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_MB", "0")
    DENSE.check(fuseline.load(path))
    assert entries(cache_folder) == []
    monkeypatch.setenv("FUSELINE_CACHE_MB", "2G")
    with pytest.raises(fuseline.FuselineError, match="FUSELINE_CACHE_MB"):
        fuseline.load(path)


def test_its_default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("FUSELINE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert system.cache_folder() == tmp_path / "fuseline"


def test_processes_that_race_and_exit_at_once_leave_one_whole_entry(path, cache_folder):
    code = (
        "import sys, numpy, fuseline; x = numpy.ones((5, 16), 'float32'); print(fuseline.load(sys.argv[1])(x, x).sum())"
    )
    racers = [start_python(code, path) for _ in range(3)]
    assert len(set(map(output_of, racers))) == 1
    assert sorted(file.suffix for file in cache_folder.iterdir()) == [".fsl", ".kernels", ".recipe"]
    assert DENSE.check(fuseline.load(path)) == 0


def test_weights_written_through_an_open_mapping_are_seen_to_change(path):
    dense = Dense(600)
    onnx.save(onnx.load_from_string(dense.data), path, save_as_external_data=True, location="w.bin")
    mapped = np.memmap(path.with_name("w.bin"), "float32", "r+", shape=dense.weight.shape)
    stamps = []
    for _ in range(2):
        mapped[:] = mapped + 0
        mapped.flush()
        stamps.append(path.with_name("w.bin").stat().st_ctime_ns)
        time.sleep(0.05)
    if stamps[0] == stamps[1]:
        pytest.skip("this file system does not record writes through a mapping")
    for _ in range(2):
        mapped[:] = dense.weight = -dense.weight
        time.sleep(0.05)
        dense.check(fuseline.load(path))
        finish_writing()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_in_the_middle_of_a_write_leaves_it_whole(path):
    code = """
        import os, signal, sys, threading, fuseline
        from fuseline.formats.fsl.container import Writer
        from support.small_models import Dense
        inside, resume, finish = threading.Event(), threading.Event(), Writer.finish
        Writer.finish = lambda *arguments: (inside.set(), resume.wait(), finish(*arguments))
        Dense().check(fuseline.load(sys.argv[1]))
        assert inside.wait(60)
        if not (child := os.fork()):
            signal.alarm(60)
            sys.exit(0)
        status = os.waitpid(child, 0)[1]
        resume.set()
        print(status)
    """
    assert output_of(start_python(code, path)) == "0"
    assert DENSE.check(fuseline.load(path)) == 0
