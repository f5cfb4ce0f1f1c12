import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.onnx_models import check_against_onnxruntime, declare, floats, make_graph, make_model, node

import fuseline
from fuseline import formats, onnx_backend
from fuseline.errors import FormatError, FuselineError, OperandError, UnsupportedError

WEIGHT = floats(96, 96)  # Large enough to be read straight from the file.
BRANCHES = {"then": "Neg", "else": "Abs"}


def dense(weight=WEIGHT):
    nodes = [node("MatMul", ["x", "w"], ["p"]), node("Relu", ["p"], ["y"])]
    return make_model(nodes, [declare("x", "float32", ["N", len(weight)])], ["y"], w=weight)


def with_external_weight(location):
    model = dense()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(location))
    return model.SerializeToString()


def read(model):
    return formats.read(model.SerializeToString())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x10\0\0\0\0\0\0\0" + b'{"w":{}}        ', "safetensors"),
        (pickle.dumps({"w": 1}), "pickle"),
        (b"plain words", "not an ONNX model"),
    ],
)
def test_other_files_are_named(content, cause):
    with pytest.raises(FormatError, match=cause):
        formats.read(content)


def test_missing_file(tmp_path):
    with pytest.raises(FormatError, match=r"absent\.onnx.*No such file"):
        formats.read(tmp_path / "absent.onnx")


def test_every_truncation_is_refused():
    data = dense().SerializeToString()
    for size in [*range(1, 120), len(data) // 2, *range(len(data) - 60, len(data))]:
        with pytest.raises(FormatError, match="truncated"):
            formats.read(data[:size])


def test_damaged_bytes_give_a_model_or_an_error():
    data, random, refused = dense(floats(2, 2)).SerializeToString(), np.random.default_rng(0), 0
    for _ in range(1500):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] = random.integers(256)
        try:
            formats.read(damaged)
        except FuselineError:
            refused += 1
    assert 0 < refused < 1500


def test_declared_size_is_checked_against_the_bytes():
    model = dense()
    model.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(FormatError, match=r"'w'.*needs \d+ bytes, but has 36864"):
        read(model)


def test_weights_are_held_once(tmp_path):
    weight = np.ones((2048, 2048), np.float32)
    onnx.save(dense(weight), tmp_path / "m.onnx")
    read(dense())
    tracemalloc.start()
    source = formats.read(tmp_path / "m.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * weight.nbytes
    np.testing.assert_array_equal(source.graph.nodes[0].attrs["value"], weight)


def test_external_data_behind_links(tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name, content in ("m.onnx", with_external_weight("poids é.bin")), ("poids é.bin", WEIGHT.tobytes()):
        (tmp_path / f"blob-{name}").write_bytes(content)
        (tmp_path / "snapshot" / name).symlink_to(f"../blob-{name}")
    np.testing.assert_array_equal(formats.read(tmp_path / "snapshot/m.onnx").graph.nodes[0].attrs["value"], WEIGHT)


@pytest.mark.parametrize(
    ("location", "cause"),
    [("absent.bin", "missing"), ("short.bin", "truncated"), ("../w.bin", "outside"), ("{root}/w.bin", "outside")],
)
def test_bad_external_data(tmp_path, location, cause):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes())
    (folder / "short.bin").write_bytes(bytes(100))
    (folder / "m.onnx").write_bytes(with_external_weight(location.format(root=tmp_path)))
    with pytest.raises(FormatError, match=rf"\.bin' is {cause}"):
        formats.read(folder / "m.onnx")


@pytest.mark.parametrize(("operand", "cause"), [("ghost", "uses 'ghost'"), ("y", "cycle")])
def test_broken_graph(operand, cause):
    with pytest.raises(FormatError, match=cause):
        read(make_model([node("Add", ["x", operand], ["p"]), node("Relu", ["p"], ["y"])], ["x"], ["y"]))


def test_a_later_opset_is_named_before_its_new_types():
    model = make_model([node("Add", ["x", "b"], ["y"])], ["x"], ["y"], opset=99, b=np.float32([1]))
    model.graph.initializer[0].data_type = 99
    with pytest.raises(fuseline.FuselineError, match="opset 99"):
        read(model)


def test_files_as_they_are_really_written():
    nodes = [node("Relu", ["a/b:0"], ["y"]), node("Transpose", ["x"], ["a/b:0"])]
    model = make_model(nodes, [declare("x", "float32", ["?", "?", -1])], [declare("y", "float32", [7])])
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    x = floats(2, 3, 4)
    assert read(model).inputs[0].shape == (None, None, None)
    np.testing.assert_array_equal(fuseline.load(model.SerializeToString())(x), np.maximum(x.T, 0))


def test_an_input_with_an_initializer_may_be_overridden():
    inputs = [declare(name, "float32", [3]) for name in "xb"]
    model = make_model([node("Add", ["x", "b"], ["y"])], inputs, ["y"], b=np.float32([1, 2, 3]))
    loaded, x = fuseline.load(model.SerializeToString()), np.float32([10, 20, 30])
    assert (loaded(x).tolist(), loaded(x, b=x).tolist()) == ([11, 22, 33], [20, 40, 60])


def with_function(body):
    model = make_model([node("Leak", ["x"], ["y"], domain="local", slope=0.25)], [declare("x", "float32", [5])], ["y"])
    model.opset_import.append(helper.make_opsetid("local", 1))
    model.functions.append(helper.make_function("local", "Leak", ["a"], ["b"], [body], model.opset_import, ["slope"]))
    return model


def test_local_function():
    body = node("LeakyRelu", ["a"], ["b"])
    body.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    check_against_onnxruntime(with_function(body), [np.float32([-4, -1, 0, 1, 2])])


def test_recursive_function():
    with pytest.raises(FormatError, match="recursive"):
        read(with_function(node("Leak", ["a"], ["b"], domain="local")))


def test_unsupported_operators_are_listed_together():
    branch = make_graph([node("Second", ["p"], ["q"])], [], ["q"])
    nodes = [node("First", ["x"], ["p"]), node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)]
    with pytest.raises(UnsupportedError, match="onnx::First, onnx::Second"):
        fuseline.load(make_model(nodes, ["x", "c"], ["y"]).SerializeToString(), strict=True)


def test_errors_name_the_node():
    with pytest.raises(OperandError, match="onnx::MatMul 'head'"):
        onnx_backend.run_node(node("MatMul", ["a", "b"], ["y"], "head"), [floats(2, 3), floats(2, 3)])
    with pytest.raises(UnsupportedError, match="'surprise'"):
        onnx_backend.run_node(node("Relu", ["a"], ["y"], surprise=1), [floats(2)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "uint8", "int16", "int32", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 2)])
def test_a_tensor_that_lists_its_elements_is_read_as_onnx_reads_it(dtype, shape):
    dtype = np.dtype(dtype)
    limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype if dtype.kind == "f" else "float32")
    values = np.resize(np.array([limits.max, limits.min, 0, 1], dtype), shape)
    tensor = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(dtype), shape, values.ravel().tolist())
    model = make_model([node("Constant", [], ["y"], value=tensor)], [], ["y"])
    (constant,) = read(model).graph.nodes
    np.testing.assert_array_equal(constant.attrs["value"], numpy_helper.to_array(tensor), strict=True)


def test_a_list_of_the_wrong_length_is_refused():
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3], float_data=[1, 2])
    with pytest.raises(FormatError, match=r"tensor 'w' of shape \(3,\) is damaged"):
        read(make_model([node("Constant", [], ["y"], value=tensor)], [], ["y"]))


@pytest.mark.parametrize("implementation", ["upb", "python"])
def test_a_model_runs_before_and_after_onnx_is_imported(tmp_path, implementation):
    sides = {f"{side}_branch": make_graph([node(op, ["x"], [side])], [], [side]) for side, op in BRANCHES.items()}
    inputs = [declare("flag", "bool", []), declare("x", "float32", [1])]
    onnx.save(make_model([node("If", ["flag"], ["y"], **sides)], inputs, ["y"]), tmp_path / "m.onnx")
    script = """
import sys, numpy as np, fuseline
def check():
    model = fuseline.load(open("m.onnx", "rb").read())
    assert [np.ravel(model(np.array(flag), np.float32([3]))).item() for flag in (True, False)] == [-3, 3]
check()
assert "onnx" not in sys.modules
import onnx
assert isinstance(onnx.load("m.onnx").graph, onnx.onnx_ml_pb2.GraphProto)
check()
"""
    environment = os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": implementation}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
