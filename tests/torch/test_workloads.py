"""The benchmark's ten workloads, by each way in from PyTorch."""

import subprocess
import sys

import pytest
import torch
from support.exported import BENCHMARKS, NAMES, workload
from support.scripted import assert_same

import fuseline
from fuseline.integrations.torch_backend import stats

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", NAMES)]

WITHOUT_TORCH = """
import sys
import numpy as np
import fuseline

inputs = dict(np.load(f"{sys.argv[1]}.npz"))
expected = inputs.pop("y")
actual = fuseline.load(f"{sys.argv[1]}.pt", strict=True)(*inputs.values())
np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)
assert "torch" not in sys.modules
"""


@pytest.fixture
def built(name, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import workloads

    with torch.no_grad():
        module, inputs = workloads.build(name)
        yield module, inputs, module(*inputs)


def test_the_archive_runs_without_torch(name):
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, workload(name)], check=True)


def test_fuseline_compile(built):
    module, inputs, expected = built
    assert_same(fuseline.compile(module, inputs, strict=True)(*inputs), expected, 1e-4)


def test_torch_compile(name, built):
    (module, inputs, expected), before = built, stats.compilations
    assert_same(torch.compile(module, backend="fuseline", options={"strict": True})(*inputs), expected, 1e-4)
    assert stats.compilations > before or name == "bilstm"  # Dynamo always skips nn.LSTM.
