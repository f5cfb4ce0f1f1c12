"""optimum and sentence-transformers, unedited, on Fuseline and on onnxruntime, in an environment of their own."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

ENVIRONMENT = Path(__file__).parents[3] / ".venv-optimum"
PYTHON, CLIENT = ENVIRONMENT / "bin/python", Path(__file__).with_name("client.py")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason="`make .venv-optimum/ready` makes its environment"),
]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # Exported models are large, and pytest keeps its last three runs.


def answers(engine, task, folder, *flags, **variables):
    environment = os.environ | {"FUSELINE_STRICT": "1"} | variables
    subprocess.run([PYTHON, *flags, CLIENT, engine, task, folder], env=environment, check=True)
    with np.load(folder / f"{engine}.npz") as arrays:
        return list(arrays.values())


def assert_same(ours, theirs):
    for got, expected in zip(ours, theirs, strict=True):
        tolerance = 0 if expected.dtype.kind == "i" else 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("task", ["sentences", "features", "generation", "speech"])
def test_the_answers_are_onnxruntimes(task, folder):
    theirs = answers("onnxruntime", task, folder)
    assert_same(answers("fuseline.onnxruntime", task, folder), theirs)


def test_optimum_optimises_and_quantises(folder):
    exact, quantized = answers("onnxruntime", "tuned", folder)
    ours = answers("fuseline.onnxruntime", "tuned", folder)
    assert_same(ours[:1], [exact])
    # Scales are found as the model runs, so a last bit can move a byte. Each engine is compared with the float model.
    assert np.linalg.norm(ours[1] - exact) < 1.2 * np.linalg.norm(quantized - exact)


def test_onnxruntime_need_not_be_installed(folder):
    theirs = answers("onnxruntime", "sentences", folder)
    (packages := folder / "packages").mkdir()
    for package in ENVIRONMENT.glob("lib/python*/site-packages/*"):
        if not package.name.startswith("onnxruntime"):
            (packages / package.name).symlink_to(package)
    path = os.pathsep.join(map(str, (ENVIRONMENT.with_name("src"), packages)))
    assert_same(answers("fuseline.onnxruntime", "sentences", folder, "-S", PYTHONPATH=path), theirs)
