"""Each test that takes `ort` runs on onnxruntime too, which shows that what it expects is onnxruntime's behaviour."""

import importlib
import os
import queue
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import fuseline.onnxruntime

WEIGHT = np.float32([10, 20])
X = np.float32([[1, 2], [3, 4], [5, 6]])
FEED = {"x": X, "k": np.array(1)}


@pytest.fixture(params=["fuseline.onnxruntime", "onnxruntime"])
def ort(request):
    return importlib.import_module(request.param)


@pytest.fixture
def errors(ort):
    return importlib.import_module(f"{ort.__name__}.capi.onnxruntime_pybind11_state")


def make_model(overridable=False):
    """y = x + w, and z = w[k]."""
    info = helper.make_tensor_value_info
    inputs = [info("x", TensorProto.FLOAT, ["n", 2]), info("k", TensorProto.INT64, [])]
    graph = helper.make_graph(
        [helper.make_node("Add", ["x", "w"], ["y"]), helper.make_node("Gather", ["w", "k"], ["z"])],
        "adder",
        inputs + [info("w", TensorProto.FLOAT, [2])] * overridable,
        [info("y", TensorProto.FLOAT, ["n", 2]), info("z", TensorProto.FLOAT, [])],
        [numpy_helper.from_array(WEIGHT, "w")],
    )
    model = helper.make_model(
        graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)], producer_name="test", model_version=3
    )
    helper.set_model_props(model, {"names": "cat,dog"})
    return model.SerializeToString()


MODEL = make_model()


def test_a_subclass_describes_its_model(ort, tmp_path):
    class Client(ort.InferenceSession):
        def __init__(self, path):
            super().__init__(path, sess_options=None, providers=[("CPUExecutionProvider", {})])

    (path := tmp_path / "m.onnx").write_bytes(MODEL)
    for session in Client(path), Client(str(path)):
        assert session._model_path == str(path)
        described = [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()[:1]]
        assert described == [("x", "tensor(float)", ["n", 2]), ("k", "tensor(int64)", []), ("y", *described[0][1:])]
        assert session.get_providers() == ["CPUExecutionProvider"]
        assert session.get_provider_options() == {"CPUExecutionProvider": {}}
        assert session.run(["z"], FEED) == [20]
        meta = session.get_modelmeta()
        assert (meta.producer_name, meta.graph_name, meta.version) == ("test", "adder", 3)
        assert meta.custom_metadata_map == {"names": "cat,dog"}


def test_run(ort):
    session = ort.InferenceSession(MODEL)
    first = session.run(None, FEED)
    for x in X.astype(int).tolist(), np.asfortranarray(X), ort.OrtValue.ortvalue_from_numpy(X):
        y, z = session.run([], {"k": np.array(0), "x": x}, ort.RunOptions())
        np.testing.assert_array_equal(y, X + WEIGHT, strict=True)
        assert z == 10
    assert [x.shape for x in session.run(["z", "y", "z"], FEED | {"x": X[:1] * 0})] == [(), (1, 2), ()]
    assert session.run(["z"], FEED | {"k": np.array([1])})[0] == 20
    assert type(first) is list
    np.testing.assert_array_equal(first[0], X + WEIGHT)


def test_faults_raise_the_same_classes(ort, errors, tmp_path):
    session, stopped = ort.InferenceSession(MODEL), ort.RunOptions()
    stopped.terminate = True
    for error, cause, arguments in [
        (ValueError, "'k'", (None, {"x": X})),
        (ValueError, "'k'", (None, {"x": X, "q": X})),
        (TypeError, "", ("y", FEED)),
        (errors.InvalidArgument, "surplus", (None, FEED | {"surplus": X})),
        (errors.InvalidArgument, "ghost", (["ghost"], FEED)),
        (errors.InvalidArgument, "double|float64", (None, FEED | {"x": X.astype(float)})),
        (errors.InvalidArgument, "x", (None, FEED | {"x": X[0]})),
        (errors.InvalidArgument, "7", (None, FEED | {"k": np.array(7)})),
        (errors.Fail, "terminate", (None, FEED, stopped)),
    ]:
        with pytest.raises(error, match=cause or None):
            session.run(*arguments)
    for error, model in (errors.NoSuchFile, tmp_path / "none"), (errors.InvalidProtobuf, b"abc"), (TypeError, 3):
        with pytest.raises(error):
            ort.InferenceSession(model)


def test_a_missing_provider_warns_and_runs_on_the_cpu(ort):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(MODEL, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert ort.get_device() == "CPU"


def test_options_have_the_same_fields_and_defaults():
    import onnxruntime

    for name in "SessionOptions", "RunOptions":
        ours, theirs = getattr(fuseline.onnxruntime, name)(), getattr(onnxruntime, name)()
        for field in (field for field in dir(ours) if field[0] != "_" and not callable(getattr(ours, field))):
            assert getattr(getattr(theirs, field), "value", getattr(theirs, field)) == getattr(ours, field), field
        with pytest.raises(AttributeError):
            ours.misspelt = 1


def test_settings_that_change_the_model(ort, errors, tmp_path):
    options, weight = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-WEIGHT)
    options.add_free_dimension_override_by_name("n", 3)
    options.add_initializer("w", weight)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    session = ort.InferenceSession(MODEL, options)
    assert session.get_inputs()[0].shape == [3, 2]
    np.testing.assert_array_equal(session.run(["y"], FEED)[0], X - WEIGHT)
    with pytest.raises(errors.InvalidArgument):
        session.run(None, FEED | {"x": X[:2]})

    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    ort.InferenceSession(MODEL, options)
    assert ort.InferenceSession(options.optimized_model_filepath).run(["z"], FEED) == [20]


def test_a_feed_overrides_a_weight(ort):
    session = ort.InferenceSession(make_model(overridable=True))
    assert [x.name for x in session.get_overridable_initializers()] == ["w"]
    assert session.run(["z"], FEED | {"w": -WEIGHT}) == [-20]
    assert session.run(["z"], FEED) == [20]


def test_io_binding(ort):
    session, x, y = ort.InferenceSession(MODEL), X.copy(), np.zeros_like(X)
    binding, k = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(np.array(0))
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("k", k)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    x += 1
    k.update_inplace(np.array(1))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y, X + 1 + WEIGHT)
    assert binding.copy_outputs_to_cpu()[0] == 20
    value = binding.get_outputs()[1]
    assert (value.shape(), value.data_type(), value.data_ptr()) == ([3, 2], "tensor(float)", y.ctypes.data)

    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    with pytest.raises(RuntimeError, match="ghost"):
        binding.bind_cpu_input("ghost", X)
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(X, "cuda")


def test_other_ways_to_run(ort):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(MODEL, options)
    values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in FEED.items()}
    assert session.run_with_ort_values(["z"], values)[0].numpy() == 20
    session.run_async(["z"], FEED, lambda *answer: answers.put(answer), "tag")
    assert answers.get(timeout=60) == ([20], "tag", "")


def test_a_torchscript_model_s_tuple_gives_the_outputs(tmp_path):
    import torch

    torch.jit.trace(lambda x: (x + 1, x * 2), torch.ones(2)).save(str(tmp_path / "m.pt"))
    session = fuseline.onnxruntime.InferenceSession(tmp_path / "m.pt")
    [doubled] = session.run([session.get_outputs()[1].name], {session.get_inputs()[0].name: X})
    np.testing.assert_array_equal(doubled, X * 2)


PROGRAM = """
import multiprocessing, subprocess, sys

def engine():
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    import onnxruntime
    return onnxruntime.__name__, InvalidArgument.__module__.split(".")[0]

if __name__ == "__main__":
    import fuseline.onnxruntime
    fuseline.onnxruntime.install()
    fuseline.onnxruntime.install()
    print(*engine())
    for method in set(multiprocessing.get_all_start_methods()) - {"fork"}:
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(*pool.apply(engine))
    print(subprocess.check_output([sys.executable, "-c", "import main; print(*main.engine())"], text=True), end="")
"""


def test_install_reaches_workers_and_subprocesses(tmp_path):
    (tmp_path / "main.py").write_text(PROGRAM)
    environment = os.environ | {"PYTHONWARNINGS": "error::UserWarning"}
    lines = subprocess.check_output([sys.executable, "main.py"], cwd=tmp_path, env=environment, text=True).splitlines()
    assert len(lines) >= 3
    assert set(lines) == {"fuseline.onnxruntime fuseline"}
