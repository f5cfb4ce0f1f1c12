"""The limits that docs/deployment.md states give a refusal, and never a crash or a long wait."""

import io
import zipfile

import onnx
import pytest
import torch
from onnx import helper
from support.scripted import edited, saved
from support.small_models import Dense

import fuseline
from fuseline.formats import program
from fuseline.formats.onnx import reader

X, Y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xy")
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]


def calls(depth, width):
    """Functions that each call the one before, `width` times."""
    functions, kind, domain = [], "Relu", ""
    for level in range(depth):
        nodes = [helper.make_node(kind, [f"t{n}"], [f"t{n + 1}"], domain=domain) for n in range(width)]
        kind, domain = f"F{level}", "local"
        functions.append(helper.make_function(domain, kind, ["t0"], [f"t{width}"], nodes, OPSETS))
    graph = helper.make_graph([helper.make_node(kind, ["x"], ["y"], domain=domain)], "g", [X], [Y])
    return helper.make_model(graph, functions=functions, opset_imports=OPSETS).SerializeToString()


def test_functions_nested_too_deeply():
    fuseline.load(calls(20, 1))
    with pytest.raises(fuseline.FuselineError, match=r"nest|deep"):
        fuseline.load(calls(2000, 1))


def test_too_many_nodes(monkeypatch):
    monkeypatch.setattr(reader, "MOST_NODES", 2)
    with pytest.raises(fuseline.FuselineError, match="nodes"):
        fuseline.load(Dense().data)


def test_functions_that_multiply_are_refused_before_they_are_inlined(monkeypatch):
    monkeypatch.setattr(reader, "Node", None)
    with pytest.raises(fuseline.FuselineError, match="nodes"):
        fuseline.load(calls(20, 10))


class Template(torch.nn.Module):
    """TorchScript renames a class that was scripted before with other constants, so no other test may use this one."""

    def forward(self, x):
        return x


def methods(depth, width, last="torch.relu(x)"):
    """A TorchScript module whose methods each call the next, `width` times."""
    signature = f"(self: __torch__.{__name__}.Template, x: Tensor) -> Tensor:"
    lines = []
    for level, name in enumerate(["forward", *(f"step{n}" for n in range(depth))]):
        body = [f"x = (self).step{level}(x, )"] * width if level < depth else [f"x = {last}"]
        lines += [f"  def {name}{signature}", *(f"    {line}" for line in body), "    return x"]
    text = "\n".join(lines).encode()

    def change(name, data):
        return data.partition(b"  def forward")[0] + text if name.endswith(".py") else data

    return edited(saved(Template()), change)


def test_methods_that_multiply_are_refused_before_they_are_inlined(monkeypatch):
    assert fuseline.load(methods(3, 2))(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
    monkeypatch.setattr(program, "Node", None)
    for archive in methods(20, 10), methods(20, 10, "x"), methods(1, 2, "(self).forward(x, )"):
        with pytest.raises(fuseline.FuselineError, match="2,000,000 nodes"):
            fuseline.load(archive)


def test_blocks_and_types_nested_too_deeply():
    blocks = "graph(%c : bool):\n" + "= prim::If(%c)\nblock0():\n" * 5000
    types = f"graph(%x : {'(' * 5000}int{')' * 5000}):\n  return (%x)"
    for text in blocks, types:
        with pytest.raises(fuseline.FuselineError, match=r"nest|deep"):
            fuseline.load(text.encode())


def test_an_archive_that_claims_to_unpack_to_far_more_than_its_size():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", bytes(1000))
        archive.getinfo("model/data.pkl").file_size = 1 << 30
    with pytest.raises(fuseline.FuselineError, match="unpacks to"):
        fuseline.load(file.getvalue())
