"""Small ONNX models whose results NumPy can give, and a way to run code in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper


def from_text(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]>{text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Dense:
    """y = relu(x @ w) + bias"""

    def __init__(self, width=16, seed=0):
        self.weight = random(width, width, seed=seed) / np.float32(width**0.5)
        signature = f"(float[n, {width}] x, float[n, {width}] bias) => (float[n, {width}] y)"
        self.proto = from_text(f"g {signature} {{ p = MatMul(x, w) r = Relu(p) y = Add(r, bias) }}", w=self.weight)

    @property
    def data(self):
        return self.proto.SerializeToString()

    def write(self, path):
        path.write_bytes(self.data)
        return path

    def inputs(self, rows=5):
        return random(rows, len(self.weight), seed=1), random(rows, len(self.weight), seed=2)

    def expected(self, x, bias):
        return np.maximum(x @ self.weight, 0) + bias

    def check(self, model, rows=5):
        """Gives the number of compilations so far."""
        inputs = self.inputs(rows)
        np.testing.assert_allclose(model(*inputs), self.expected(*inputs), atol=1e-4)
        return model.stats.compilations


def start_python(code, *arguments, **environment):
    paths = os.pathsep.join(filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH"))))
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": paths, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """What it printed. It must end, and end well."""
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0 and "Traceback" not in errors, errors
    return output.strip()


def run_python(code, *arguments, **environment):
    return output_of(start_python(code, *arguments, **environment))
