"""The options that change a model. Each test runs on onnxruntime too."""

import importlib

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.onnx_models import declare, make_model, node, session

import fuseline.onnxruntime

W, X = np.float32([1, 2]), np.float32([[10, 20]])


@pytest.fixture(params=["fuseline.onnxruntime", "onnxruntime"])
def ort(request):
    return importlib.import_module(request.param)


@pytest.fixture
def errors(ort):
    return importlib.import_module(f"{ort.__name__}.capi.onnxruntime_pybind11_state")


@pytest.fixture
def path(tmp_path):
    """y = (x + w) * k, where w is external and k is a constant node."""
    nodes = [
        node("Constant", [], ["k"], value=numpy_helper.from_array(np.float32([1, 1]))),
        node("Add", ["x", "w"], ["sum"]),
        node("Mul", ["sum", "k"], ["y"]),
    ]
    model = make_model(nodes, [declare("x", "float32", ["n", 2])], [declare("y", "float32", [None, 2])], w=W)
    for size, denotation in zip(model.graph.input[0].type.tensor_type.shape.dim, ("BATCH", "FEATURE"), strict=True):
        size.denotation = denotation
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    return tmp_path / "m.onnx"


def test_an_external_initializer_needs_no_file(ort, path):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-W)
    options.add_external_initializers(["w"], [value])
    path.with_name("w.bin").unlink()
    np.testing.assert_array_equal(ort.InferenceSession(path, options).run(None, {"x": X})[0], X - W)
    with pytest.raises(RuntimeError, match="already been added"):
        options.add_external_initializers(["w"], [value])


@pytest.mark.parametrize(("name", "array"), [("misspelt", W), ("w", W[:1]), ("w", W.astype(np.float64))])
def test_an_external_initializer_must_match_one_of_the_models(ort, errors, path, name, array):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(array)
    options.add_external_initializers([name], [value])
    with pytest.raises(errors.Fail):
        ort.InferenceSession(path, options)


def test_a_shared_initializer_replaces_a_constant_and_need_not_be_in_the_model(ort, path):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(-W)
    for name in "k", "another_models":
        options.add_initializer(name, value)
    np.testing.assert_array_equal(ort.InferenceSession(path, options).run(None, {"x": X})[0], (X + W) * -W)
    with pytest.raises(RuntimeError, match="already been added"):
        options.add_initializer("k", value)


def test_an_override_that_matches_nothing_is_ignored(ort, path):
    options = ort.SessionOptions()
    for name in "", "other":
        options.add_free_dimension_override_by_name(name, 5)
        options.add_free_dimension_override_by_denotation(name, 5)
    loaded = ort.InferenceSession(path, options)
    assert loaded.get_inputs()[0].shape == ["n", 2]
    np.testing.assert_array_equal(loaded.run(None, {"x": X})[0], X + W)


@pytest.mark.parametrize("denotation", ["batch", "feature"])
def test_overrides_may_not_conflict(ort, errors, path, denotation):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 1)
    options.add_free_dimension_override_by_denotation(denotation, 3)
    with pytest.raises(errors.InvalidArgument, match="free dimension override"):
        ort.InferenceSession(path, options)


@pytest.mark.parametrize("kind", [bytes, bytearray, lambda data: np.frombuffer(data, np.uint8)])
def test_external_data_from_memory(ort, errors, path, kind):
    model, data = path.read_bytes(), kind(path.with_name("w.bin").read_bytes())

    def load(name, length):
        options = ort.SessionOptions()
        options.add_external_initializers_from_files_in_memory([name], [data], [length])
        return ort.InferenceSession(model, options)

    np.testing.assert_array_equal(load("./w.bin", len(data)).run(None, {"x": X})[0], X + W)
    for name, length in ("other.bin", len(data)), ("w.bin", 4):
        with pytest.raises((errors.Fail, errors.InvalidProtobuf), match=r"w\.bin|out of bounds"):
            load(name, length)


def test_external_data_from_a_folder(ort, path):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    np.testing.assert_array_equal(ort.InferenceSession(path.read_bytes(), options).run(None, {"x": X})[0], X + W)


def test_the_saved_model_has_the_edits_and_needs_no_other_file(path):
    options, copy = fuseline.onnxruntime.SessionOptions(), path.with_name("copy.onnx")
    options.add_initializer("k", -W)
    options.optimized_model_filepath = str(copy)
    fuseline.onnxruntime.InferenceSession(path, options)
    np.testing.assert_array_equal(session(copy.read_bytes()).run(None, {"x": X})[0], (X + W) * -W)
    options.optimized_model_filepath = str(copy.with_suffix(".ort"))
    with pytest.raises(fuseline.FuselineError, match=r"\.ort format"):
        fuseline.onnxruntime.InferenceSession(path, options)
