"""`fuseline shapes`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import fuseline
from fuseline.cli import main

RANKER = Path(__file__).with_name("bounds_of_a_ranker.ir")
LIMITS = ("--max-batch", "20", "--max-seq", "1000")


@pytest.fixture
def shapes(tmp_path, capsys):
    """Each value's kind and shape, for a model that is a path or IR text."""

    def run(model, *options):
        if isinstance(model, str):
            (tmp_path / "m.ir").write_text(model)
        assert main(["shapes", str(tmp_path / "m.ir" if isinstance(model, str) else model), "--json", *options]) == 0
        printed = capsys.readouterr()
        run.notes, run.entries = printed.err, json.loads(printed.out)
        return {name: (entry["kind"], entry["shape"]) for name, entry in run.entries.items()}

    return run


def save_onnx(path, nodes, inputs, **weights):
    infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()]
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "g", infos, [helper.make_empty_tensor_value_info("y")], tensors)
    path.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString())
    return path


def test_the_ranker_gives_what_its_file_states(shapes):
    stated = re.findall(r'^#\s+"(\w+)":\s+(\{.*\})', RANKER.read_text(), re.MULTILINE)
    found = shapes(RANKER, *LIMITS)
    assert len(stated) == 8
    assert {name: found[name] for name, _ in stated} == {n: tuple(json.loads(entry).values()) for n, entry in stated}
    assert "caffe2::Tile" in shapes.entries["after"]["reason"]


def test_the_table_names_the_stop_and_the_arena(capsys):
    assert main(["shapes", str(RANKER), *LIMITS]) == 0
    table = capsys.readouterr().out
    assert re.search(r"pooled +batch +float32 +\(20, 50\)", table)
    assert re.search(r"caffe2::Tile is on the stop list\narena: [\d,]+ bytes", table)


@pytest.mark.parametrize(
    ("call", "weight", "x", "y"),
    [
        ("caffe2::FC[axis=3, axis_w=-2]", "6, 4, 5", [1, 1, 20, 20], [1, 1, 20, 6]),
        ("caffe2::FCTransposed[axis_w=2]", "4, 7, 6", [20, 28], [20, 6]),
        ("aten::linear", "6, 9", [20, 9], [20, 6]),
        ("onnx::Gemm[transB=1]", "6, 9", [20, 9], [20, 6]),
        ("onnx::Gemm[transB=0]", "9, 6", [20, 9], [20, 6]),
        ("onnx::Gemm[transA=1]", "9, 6", [9, 20], [20, 6]),
    ],
)
def test_a_layer_s_input_is_deduced(shapes, call, weight, x, y):
    text = f"graph(%x : Tensor, %w : Half({weight}), %b : Half(6)):\n  %y : Tensor = {call}(%x, %w, %b)\n  return (%y)"
    found = shapes(text, *LIMITS)
    assert (found["x"], found["y"]) == (("batch", x), ("batch", y))
    assert shapes.entries["x"]["dtype"] == "float16"


def test_deduction_does_not_restart_after_a_stop(shapes):
    text = """graph(%x : Tensor, %z : Tensor, %w : Float(6, 6), %b : Float(6)):
      %h : Tensor = aten::linear(%x, %w, %b)
      %r : Tensor = aten::relu(%h)
      %y : Tensor = aten::linear(%r, %w, %b)
      %u : Tensor = aten::linear(%z, %w, %r)
      return (%y, %u)"""
    found = shapes(text, *LIMITS, "--stop-at", "aten::relu")
    assert found["h"] == ("batch", [20, 6])
    assert {found[name] for name in "ryuz"} == {("unknown", None)}


def test_a_torchscript_file_is_deduced_or_declared(shapes, tmp_path):
    import torch

    class Ranker(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag, self.words = torch.nn.EmbeddingBag(50, 8, mode="sum"), torch.nn.Embedding(50, 8)
            self.layer = torch.nn.Linear(13, 8)

        def forward(self, dense, indices, offsets, ids):
            return torch.cat([self.layer(dense), self.bag(indices, offsets), self.words(ids).mean(1)], 1)

    example = torch.ones(2, 13), torch.arange(5), torch.tensor([0, 2]), torch.ones(2, 3, dtype=torch.int64)
    torch.jit.trace(Ranker(), example).save(str(tmp_path / "m.pt"))
    found = shapes(tmp_path / "m.pt", *LIMITS, "--shape", "ids=batchxseq")
    assert [found[name][1] for name in ("dense", "indices", "offsets", "ids")] == [[20, 13], [1000], [20], [20, 1000]]
    assert list(found.values())[-1] == ("batch", [20, 24])
    assert shapes(tmp_path / "m.pt", *LIMITS)["ids"] == ("unknown", None)
    assert "input 'ids' states no shape" in shapes.notes


def test_a_list_that_an_unknown_value_joins_is_unknown(shapes):
    text = """graph(%x : Float(*, 4)):
      %zero : int = prim::Constant[value=0]()
      %parts : Tensor[] = prim::ListConstruct(%x)
      %more : Tensor = caffe2::Tile[tiles=3](%x)
      %same : Tensor[] = aten::append(%parts, %more)
      %y : Tensor = aten::cat(%parts, %zero)
      return (%y)"""
    assert shapes(text, *LIMITS)["y"] == ("unknown", None)


def test_sizes_are_bounded_by_name_or_by_axis(shapes, tmp_path):
    nodes = [helper.make_node("ReduceSum", ["x", "first"], ["rows"]), helper.make_node("NonZero", ["x"], ["y"])]
    path = save_onnx(tmp_path / "m.onnx", nodes, {"x": ["n", "length", "width"]}, first=np.array([0]))
    assert shapes(path, *LIMITS)["x"] == ("unknown", None)
    assert "axis 2 (width)" in shapes.notes
    found = shapes(path, *LIMITS, "--shape", "width=3", "--shape", "length=7")
    assert [found[name] for name in ("x", "rows")] == [("batch", [20, 7, 3]), ("seq", [1, 7, 3])]
    assert found["y"] == ("batch", [3, 20 * 7 * 3])


def test_the_arena_is_that_of_a_model_loaded_with_the_bounds(shapes, tmp_path):
    nodes = [helper.make_node("MatMul", [a, "w"], [b]) for a, b in zip("xpqr", "pqry", strict=True)]
    path = save_onnx(tmp_path / "m.onnx", nodes, {"x": ["n", 32]}, w=np.ones((32, 32), np.float32))
    shapes(path, *LIMITS)
    model = fuseline.load(path, bounds={"batch": 20})
    model(np.ones((20, 32), np.float32))
    assert model.stats.arena_bytes > 0
    assert f"arena: {model.stats.arena_bytes:,} bytes" in shapes.notes


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--shape", "ghost=3x4"], "fits nothing"),
        (["--shape", "W0=4x4"], "does not fit"),
        (["--shape", "X0=batchx5"], "cannot multiply"),
        (["--shape", "X0=2x-1"], "sizes or names"),
        (["--stop-at", "aten::no_such"], "no such operator"),
    ],
)
def test_bad_options_are_refused(capsys, options, cause):
    assert main(["shapes", str(RANKER), *LIMITS, *options]) == 1
    assert cause in capsys.readouterr().err
