"""The examples of the contributors' page work."""

import functools
import importlib
import pkgutil
import re
from pathlib import Path

import numpy as np
import torch
from onnx import parser
from support import native

import fuseline
from fuseline.cpu import kernels
from fuseline.ops.composites.normalization import softmax
from fuseline.passes.rules import apply_rules

PAGE = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
X = np.linspace(-9, 9, 3 * 21, dtype=np.float32).reshape(3, 21)


@functools.cache  # An operator can be registered only once in a process.
def examples():
    names = {}
    for code in BLOCKS:
        exec(code, names)
    return names


def test_the_operator():
    examples()
    text = '<ir_version: 8, opset_import: ["": 17, "acme": 1]> g (float[3, 21] x) => (float[3, 21] y)'
    model = fuseline.load(parser.parse_model(text + "{ y = acme.SoftClip <limit = 4.0> (x) }").SerializeToString())
    native.assert_close(model(X), np.tanh(X / 4) * 4)


def test_the_rule():
    graph = native.trace(lambda x: [abs(-x)], [X])
    apply_rules(graph, [examples()["magnitude_ignores_sign"]])
    assert [node.kind for node in graph.nodes] == ["fsl::abs"]


def test_every_family_of_kernels_names_all_its_kinds():
    modules = (importlib.import_module(x.name) for x in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."))
    pairs = [(kind, spec) for module in modules for spec in getattr(module, "KERNELS", ()) for kind in spec.kinds]
    assert "fsl::fft" in dict(pairs)
    assert [kind for kind, spec in pairs if spec not in kernels.kernels_for(kind)] == []


def test_the_kernel_is_one_file(monkeypatch, tmp_path):
    def compiled(x):
        graph = native.trace(lambda x: [softmax(x, axis=1)], [x], [("rows", None)])
        native.optimize(optimized := graph.copy())
        return native.compile_graph(graph)[0], "fsl::softmax" in str(optimized)

    assert not compiled(X[:, :2])[1]
    (tmp_path / "two_classes.py").write_text(next(code for code in BLOCKS if "KERNELS" in code))
    monkeypatch.setattr(kernels, "__path__", [*kernels.__path__, str(tmp_path)])
    for columns in 2, 3:
        version, is_whole = compiled(X[:, :columns])
        assert is_whole == (columns == 2)
        for rows in 0, 1, 21, 8192, 9001:
            x = np.resize(X, (rows, columns))
            native.assert_close(version(x), torch.from_numpy(x).softmax(1).numpy())
