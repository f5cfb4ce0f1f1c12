"""The package, installed outside the checkout, runs a model with no C compiler and nothing but its dependencies."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def built_wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)  # By way of the sdist.
    (wheel,) = folder.glob("*.whl")
    return wheel


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_copy_runs_a_model(source, tmp_path, write_model):
    venv.create(tmp_path / "venv", with_pip=True)
    scripts = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    subprocess.run([scripts / "python", "-m", "pip", "install", "--quiet", source(tmp_path)], check=True)
    assert list((tmp_path / "venv").rglob("fuseline/py.typed"))

    write_model()
    arguments = ["run", "model.onnx", "x=[[1,2,3]]", "gain=2", "ids=[4]", "--strict", "-o", "out.npz"]
    subprocess.run([scripts / "fuseline", *arguments], check=True, env=os.environ | {"PATH": "", "PYTHONPATH": ""})
    with np.load("out.npz") as saved:
        assert saved["scaled"].tolist() == [[2, 4, 6]]
