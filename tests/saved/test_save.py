import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support.small_models import Dense, from_text, random, run_python

import fuseline
from fuseline import cli, target
from fuseline.runtime.model import inputs_of, session_of
from fuseline.runtime.store import native

DENSE = Dense()


@pytest.fixture(autouse=True)
def _without_cache(cache_folder, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_MB", "0")


@pytest.fixture
def path(tmp_path):
    model = fuseline.load(DENSE.data, threads=2)
    DENSE.check(model)
    model.save(tmp_path / "model.fsl")
    return tmp_path / "model.fsl"


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_seen_calls_need_no_compilation(path, threads):
    for given in path, str(path), path.read_bytes():
        model = fuseline.load(given, threads=threads)
        assert [DENSE.check(model, rows) for rows in (5, 900, 5)] == [0, 0, 0]
        assert model.stats.kernels == 1 and [port.name for port in inputs_of(model)] == ["x", "bias"]


def test_a_start_imports_neither_readers_nor_the_compiler(tmp_path):
    model = fuseline.load(Dense(256).data, threads=2)
    Dense(256).check(model, 256)
    assert session_of(model).code.everything()[0].pool
    model.save(path := tmp_path / "model.fsl")
    code = """
        import sys, numpy, fuseline
        x = numpy.ones((256, 256), "float32")
        fuseline.load(sys.argv[1])(x, bias=x)
        print(*sys.modules)
    """
    heavy = ("onnx", "torch", "rich", "fuseline.ops", "fuseline.passes", "fuseline.trace", "fuseline.prims")
    heavy += ("fuseline.codegen.builder",)  # So not even the thread pool is compiled.
    assert [name for name in run_python(code, path).split() if name.startswith(heavy)] == []


def test_odd_calls_get_what_the_original_gives(path):
    model, (x, bias) = fuseline.load(path), DENSE.inputs()
    for given in x.tolist(), np.asfortranarray(x):
        np.testing.assert_allclose(fuseline.load(path)(given, bias), DENSE.expected(x, bias), atol=1e-5)
    with pytest.raises(fuseline.FuselineError, match="float64"):
        model(x.astype(float), bias)
    with pytest.raises(fuseline.FuselineError, match="missing input 'bias'"):
        fuseline.load(path)(x)
    assert DENSE.check(model) == 0


def test_threads_may_call_while_the_graph_is_read(path):
    model = fuseline.load(path)
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(DENSE.check, model) if n != 20 else pool.submit(dir, model) for n in range(200)]
    assert [call.result() for call in calls[21:]] == [0] * 179


def test_other_code_is_never_run(path, monkeypatch):
    assert DENSE.check(fuseline.load(path, bounds={"n": 9})) == 1
    with monkeypatch.context() as patch:
        patch.setattr(native, "running_build", lambda: "another release")
        assert DENSE.check(fuseline.load(path)) == 1
    monkeypatch.setenv("FUSELINE_CPU", "baseline")
    assert DENSE.check(fuseline.load(path)) == (len(target.host_levels()) > 1)


def test_a_build_is_told_by_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "__file__", str(tmp_path / "runtime" / "saved" / "native.py"))
    digests = []
    for text in "a = 1", "a = 2", "a = 1":
        (tmp_path / "__init__.py").write_text(text)
        digests.append(native.digest_of_package())
    assert digests[0] == digests[2] != digests[1]


def test_a_file_may_be_saved_over_while_it_is_in_use(tmp_path):
    text = "graph(%x : Tensor):\n  %y : Tensor = onnx::Relu(%x)\n  return (%y)"
    inputs, path = [random(3), random(2, 2).astype(float), random(1, 2, 3)], tmp_path / "m.fsl"
    fuseline.load(text.encode()).save(path)
    for count in range(1, 4):
        model = fuseline.load(path)
        for x in inputs[:count]:
            np.testing.assert_array_equal(model(x), np.maximum(x, 0))
        assert model.stats.compilations == 1
        model.save(path)
        np.testing.assert_array_equal(model(inputs[0]), np.maximum(inputs[0], 0))
    assert list(tmp_path.iterdir()) == [path]


def test_external_data_defaults_branches_and_checks_are_kept(tmp_path):
    proto = from_text(
        """g (float[3] x, int64[1] i, bool c, float[3] gain) => (float[1] y) {
            z = If(c) <then_branch = a () => (float[3] t) { t = Mul(x, gain) },
                       else_branch = b () => (float[3] e) { e = Neg(x) }>
            y = Gather(z, i)
        }""",
        gain=np.float32([2, 3, 4]),
    )
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    model, inputs = fuseline.load(tmp_path / "m.onnx"), (np.float32([1, 1, 1]), np.array([1]), np.array(True))
    model(*inputs), model(*inputs, gain=np.float32([7, 8, 9]))
    (tmp_path / "w.bin").unlink()
    model = pickle.loads(pickle.dumps(model))
    with pytest.raises(fuseline.FuselineError, match="index"):
        model(inputs[0], np.array([3]), inputs[2])
    assert (model(*inputs), model(*inputs, gain=np.float32([7, 8, 9]))) == (3, 8)
    assert model.stats.compilations == 0


def test_a_model_pickles_with_its_options():
    model = fuseline.load(DENSE.data, threads=1, bounds={"n": 8})
    assert DENSE.check(copy.deepcopy(model)) == 1
    DENSE.check(model)
    twin = pickle.loads(pickle.dumps(model))
    assert DENSE.check(twin) == 0 and session_of(twin).threads == 1
    with pytest.raises(fuseline.FuselineError, match="n=8"):
        DENSE.check(twin, rows=9)


def test_a_table_that_code_reads_in_place_is_stored_once(tmp_path):
    table = random(40_000, 16)
    proto = from_text("g (int64[n] i) => (float[n, 16] y) { y = Gather(w, i) }", w=table)
    model = fuseline.load(proto.SerializeToString())
    model(np.array([3, 4]))
    model.save(tmp_path / "m.fsl")
    assert (tmp_path / "m.fsl").stat().st_size < 1.1 * table.nbytes
    np.testing.assert_array_equal(fuseline.load(tmp_path / "m.fsl")(np.array([7, -1])), table[[7, -1]])


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    for path, cause in (tmp_path / "absent" / "m.fsl", "absent"), (tmp_path, "regular file"), (None, "NoneType"):
        with pytest.raises(fuseline.FuselineError, match=cause):
            fuseline.load(DENSE.data).save(path)


def test_the_compile_command_covers_its_bounds(tmp_path, capsys):
    source, saved = DENSE.write(tmp_path / "m.onnx"), tmp_path / "m.fsl"
    assert cli.main(["compile", str(source), "-o", str(saved), "--max-batch", "8"]) == 0
    assert capsys.readouterr().err == ""
    model = fuseline.load(saved)
    assert [DENSE.check(model, rows) for rows in (8, 1, 3)] == [0, 0, 0]
    with pytest.raises(fuseline.FuselineError, match="batch=8"):
        DENSE.check(model, rows=9)
    assert cli.main(["opt", str(saved)]) == 0 and "onnx::MatMul" in capsys.readouterr().out


def test_code_for_one_thread_is_used_unless_more_are_asked_for(tmp_path):
    model = fuseline.load(DENSE.data, threads=1)
    DENSE.check(model)
    model.save(path := tmp_path / "model.fsl")
    assert [DENSE.check(fuseline.load(path, threads)) for threads in (None, 1, 2)] == [0, 0, 1]


def test_variables_that_only_share_the_prefix_change_nothing(path, monkeypatch):
    monkeypatch.setenv("FUSELINE_SERVICE_PORT", "8000")  # Kubernetes sets it for a service of that name.
    assert DENSE.check(fuseline.load(path)) == 0


def test_a_file_that_is_saved_over_keeps_its_permissions(path):
    path.chmod(0o600)
    before = path.stat().st_mode
    fuseline.load(path).save(path)
    assert path.stat().st_mode == before


def test_importing_the_package_loads_nothing_heavy():
    code = """
        import sys, fuseline
        assert fuseline.ir.parse and set(fuseline.__all__) <= set(dir(fuseline))
        print("llvmlite" in sys.modules)
    """
    assert run_python(code) == "False"
