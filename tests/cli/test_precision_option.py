import re

import numpy as np
import onnx
import pytest
from support.onnx_models import declare, floats, make_model, node

X, WEIGHT = floats(4, 128), floats(128, 128)


@pytest.fixture(autouse=True)
def _product(command):
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    onnx.save(make_model(nodes, [declare("x", X.dtype, X.shape)], ["y"], w=WEIGHT), "model.onnx")
    np.save("x.npy", X)


@pytest.mark.parametrize("model", ["model.onnx --precision int8", "model.fsl"])
def test_bench_prints_the_gain_and_the_error_of_what_run_gives(model, command):
    command("compile model.onnx --precision int8 -o model.fsl")
    name, _, option = model.partition(" ")
    command(f"run {name} x.npy {option} -o y.npy")
    error = np.linalg.norm(np.load("y.npy") - X @ WEIGHT) / np.linalg.norm(X @ WEIGHT)
    assert 1e-3 < error < 0.02
    printed = command(f"bench {name} x.npy {option} --seconds 0 --profile").out
    assert re.search(rf"int8 runs at [\d.]+x the speed of float, with an rms error of {error:.2%}", printed)


def test_explain_describes_the_quantised_model(command):
    command("compile model.onnx --precision int8 -o model.fsl")
    for model, kernels in ("model.onnx", 1), ("model.onnx --precision int8", 3), ("model.fsl", 3):
        assert re.search(rf"kernels\W+{kernels}\b|\b{kernels} kernel", command(f"explain {model}").out)
