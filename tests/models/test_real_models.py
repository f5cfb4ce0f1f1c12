"""Whole published models, against eager PyTorch and onnxruntime."""

import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from support import exported

import fuseline
from fuseline.target import host_levels

pytestmark = pytest.mark.slow

ALONE = """
import sys
import numpy as np
import fuseline

saved = np.load(sys.argv[1] + ".npz")
model = fuseline.load(sys.argv[1] + ".onnx", strict=True)
result = model(*(saved[name] for name in saved.files if name != "y"))
assert not {"torch", "onnxruntime"} & set(sys.modules)
assert result.shape == saved["y"].shape
print(np.abs(result - saved["y"]).max() / np.abs(saved["y"]).max())
"""


@pytest.mark.parametrize("level", host_levels())
@pytest.mark.parametrize("name", [name for name in exported.NAMES if name != "dlrm"])
def test_workload_matches_eager_with_no_framework_and_no_compiler(name, level):
    command, environment = [sys.executable, "-c", ALONE, exported.workload(name)], {"PATH": "", "FUSELINE_CPU": level}
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert float(run.stdout) < 1e-4


@pytest.mark.parametrize("bounds", [None, {"batch": 8, "seq": 130}])
def test_minilm_matches_onnxruntime_at_any_shape_after_one_compilation(bounds):
    from huggingface_hub import hf_hub_download

    path, rng = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), np.random.default_rng(0)
    model, peer = fuseline.load(path, strict=True, bounds=bounds), onnxruntime.InferenceSession(path)
    for batch, length in [(1, 1), (8, 130), *rng.integers(1, (9, 131), (198, 2))]:
        ids = rng.integers(1000, 20000, (batch, length))
        mask = (np.arange(length) < rng.integers(1, length + 1, (batch, 1))).astype(np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
        (expected,) = peer.run(None, feeds)
        np.testing.assert_allclose(model(**feeds), expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    assert model.stats.compilations == 1
