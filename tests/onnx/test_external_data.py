"""Where external data may be, by every route that reads a model and in every place that holds a tensor."""

import time

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.onnx_models import declare, make_graph, make_model, node

import fuseline
import fuseline.onnxruntime
from fuseline import cli, onnx_backend

WEIGHT, X = np.float32([1, 2, 3]), np.float32([10, 20, 30])
PLACES = ["initializer", "attribute", "subgraph", "function", "sparse"]


def external(location):
    tensor = TensorProto(name="w", dims=[3], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=location)
    return tensor


def adder(place="initializer", location="w.bin"):
    """y = x + w."""
    tensor = external(location)
    model = make_model([], [declare("x", "float32", ["n"])], [declare("y", "float32", [3])], yes=True)
    graph, constant = model.graph, node("Constant", [], ["w"], value=tensor)
    if place == "initializer":
        graph.initializer.append(tensor)
    elif place == "attribute":
        graph.node.append(constant)
    elif place == "subgraph":
        branch = make_graph([node("Identity", ["inner"], ["copy"])], [], ["copy"])
        branch.initializer.append(tensor)
        branch.initializer[0].name = "inner"
        graph.node.append(node("If", ["yes"], ["w"], then_branch=branch, else_branch=branch))
    elif place == "function":
        model.functions.append(helper.make_function("local", "Weight", [], ["w"], [constant], model.opset_import))
        model.opset_import.append(helper.make_opsetid("local", 1))
        graph.node.append(node("Weight", [], ["w"], domain="local"))
    else:
        graph.sparse_initializer.append(helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(3)), [3]))
    graph.node.append(node("Add", ["x", "w"], ["y"]))
    return model.SerializeToString()


def with_override(model, ort=fuseline.onnxruntime):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    return ort.InferenceSession(model, options).run(None, {"x": X})[0]


ROUTES = {
    "load": lambda model: fuseline.load(model)(X),
    "session": lambda model: fuseline.onnxruntime.InferenceSession(model).run(None, {"x": X})[0],
    "override": with_override,
    "backend": lambda model: onnx_backend.run_model(model, [X])[0],
}


@pytest.fixture
def folder(tmp_path):
    """The model's folder. Its weight is in a sibling whose name starts alike."""
    for name in "model", "model-blobs":
        (tmp_path / name).mkdir()
    (tmp_path / "model-blobs/w.bin").write_bytes(WEIGHT.tobytes())
    return tmp_path / "model"


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_link_may_lead_only_to_where_the_model_itself_is(folder, route, place):
    path = folder / "m.onnx"
    path.write_bytes(adder(place))
    (folder / "w.bin").symlink_to("../model-blobs/w.bin")
    with pytest.raises(fuseline.FuselineError, match=r"w\.bin' is outside"):
        route(path)
    path.symlink_to(path.rename(folder.with_name("model-blobs") / "graph"))
    np.testing.assert_array_equal(route(path), X + WEIGHT)


@pytest.mark.parametrize(
    ("location", "is_allowed"),
    [
        ("inner/w.bin", True),
        ("near.bin", True),
        ("../model/inner/w.bin", True),
        ("far/w.bin", False),
        ("far/../model-blobs/w.bin", False),
        ("cycle/../far/w.bin", False),
        ("inner", False),
        ("", False),
    ],
)
def test_the_rule_is_onnxruntimes(folder, location, is_allowed):
    (folder / "inner").mkdir()
    (folder / "inner/w.bin").write_bytes(WEIGHT.tobytes())
    for name, target in ("near.bin", "inner/w.bin"), ("far", "../model-blobs"), ("cycle", "cycle"):
        (folder / name).symlink_to(target)
    (folder / "m.onnx").write_bytes(adder(location=location))
    (path := folder.with_name("alias") / "m.onnx").parent.symlink_to("model")
    if is_allowed:
        np.testing.assert_array_equal(fuseline.load(path)(X), with_override(path, onnxruntime))
        return
    with pytest.raises(fuseline.FuselineError, match="external data"):
        fuseline.load(path)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        with_override(path, onnxruntime)


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_bytes_never_read_the_working_folder(folder, route, monkeypatch):
    monkeypatch.chdir(folder.with_name("model-blobs"))
    with pytest.raises(fuseline.FuselineError, match="by its path"):
        route(adder())


def test_a_backends_input_never_reads_a_file(folder, monkeypatch):
    monkeypatch.chdir(folder.with_name("model-blobs"))
    with pytest.raises(fuseline.FuselineError, match=r"w\.bin"):
        onnx_backend.run_node(node("Neg", ["x"], ["y"]), [external("w.bin")])
    np.testing.assert_array_equal(onnx_backend.run_node(node("Neg", ["x"], ["y"]), [numpy_helper.from_array(X)])[0], -X)


def test_the_cache_serves_no_model_that_the_reader_refuses(folder, capsys):
    (path := folder / "m.onnx").write_bytes(adder())
    (folder / "w.bin").write_bytes(WEIGHT.tobytes())
    time.sleep(0.05)  # A file that has only just been written is not cached.
    for compilations in 1, 0:
        (model := fuseline.load(path))(X)
        assert model.stats.compilations == compilations
    (folder / "w.bin").unlink()
    (folder / "w.bin").symlink_to("../model-blobs/w.bin")
    with pytest.raises(fuseline.FuselineError, match="outside"):
        fuseline.load(path)
    assert cli.main(["run", str(path), "x=[1,2,3]"]) == 1
    assert "outside" in capsys.readouterr().err


@pytest.mark.parametrize("ort", [fuseline.onnxruntime, onnxruntime])
def test_a_session_may_name_the_datas_folder(folder, ort):
    (path := folder / "m.onnx").write_bytes(adder())
    (folder / "w.bin").write_bytes(bytes(12))
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", f"{folder}-blobs")
    for model in path, adder():
        np.testing.assert_array_equal(ort.InferenceSession(model, options).run(None, {"x": X})[0], X + WEIGHT)


def test_an_optimized_model_holds_its_data(folder):
    (path := folder.with_name("model-blobs") / "m.onnx").write_bytes(adder("subgraph"))
    (copy := folder / "copy.onnx").touch(0o600)
    options = fuseline.onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(copy)
    fuseline.onnxruntime.InferenceSession(path, options)
    assert copy.stat().st_mode & 0o777 == 0o600
    np.testing.assert_array_equal(fuseline.load(onnx.load(copy).SerializeToString())(X), X + WEIGHT)
