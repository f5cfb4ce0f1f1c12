"""The examples of the contributors' page work."""

import functools
import re
from pathlib import Path

import numpy as np
from onnx import parser
from support import native

import fuseline
from fuseline.cpu.kernels import table as kernels
from fuseline.passes.rules import apply_rules

X = np.linspace(-9, 9, 3 * 21, dtype=np.float32).reshape(3, 21)


@functools.cache  # An operator can be registered only once in a process.
def examples():
    page, names = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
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


def test_the_kernel(monkeypatch):
    monkeypatch.setitem(kernels._GENERATORS, "fsl::neg", examples()["doubling_kernel"])
    version, _ = native.compile_graph(native.trace(lambda x: [-x], [X]))
    native.assert_close(version(X), X * 2)
