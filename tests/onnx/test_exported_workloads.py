"""Each benchmark workload, from its TorchScript file to ONNX, against PyTorch at two shapes."""

import numpy as np
import pytest
import torch
from support.exported import NAMES, workload
from support.onnx_models import assert_same, run_oracle, session

import fuseline

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]

BATCH, TEXT = {0: "batch"}, {0: "batch", 1: "length"}
DYNAMIC = {
    "resnet50": [BATCH],
    "mobilenet_v2": [BATCH],
    "minilm": [TEXT, TEXT],
    "minilm_query": [TEXT, TEXT],
    "gpt2": [{1: "length"}],  # Its trace runs only at batch 1.
    "bilstm": [TEXT],
    "dlrm": [BATCH, {1: "lookups"}, {1: "batch"}],
    "custom_lstm": [{0: "length", 1: "batch"}],
    "policy_mlp": [BATCH],
    "box_iou": [{0: "rows"}, {0: "columns"}],
}
SECOND_SIZES = {"batch": 3, "length": 11, "lookups": 1400, "rows": 7, "columns": 5}


def resized(x, axes):
    for axis, name in axes.items():
        x = x.take(range(SECOND_SIZES[name]), axis, mode="wrap")
    return x


@pytest.mark.parametrize("name", NAMES)
def test_workload_matches_eager_at_two_shapes(name, tmp_path):
    stem, path = workload(name), tmp_path / "model.onnx"
    saved = np.load(f"{stem}.npz")
    first = [saved[f"arr_{place}"] for place in range(len(DYNAMIC[name]))]
    fuseline.load(f"{stem}.pt").export_onnx(path, first, dynamic=dict(enumerate(DYNAMIC[name])))
    oracle = session(path)
    assert_same(run_oracle(oracle, first), [saved["y"]], 1e-3)
    second = list(map(resized, first, DYNAMIC[name]))
    with torch.no_grad():
        expected = torch.jit.load(f"{stem}.pt")(*map(torch.from_numpy, second))
    assert_same(run_oracle(oracle, second), [expected.numpy()], 1e-3)
    path.unlink()  # Together they would fill a gigabyte of pytest's kept folders.
