"""A model as a C program, beside onnxruntime's C library and the Python call: size, first result and speed.

python benchmarks/embedded.py [WORKLOAD...]

Each workload must have one float32 input. It needs a C compiler.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from engines import median_seconds, read_case
from race import MODELS, exported

import fuseline
from fuseline.system import usable_cores
from fuseline.target import host_target

SOURCE = Path(__file__).with_suffix(".c")
ROUNDS, SECONDS = 9, 0.5


def build_ours(model: Path, folder: Path, *options: str) -> list[Path]:
    """The program, and the files that it needs."""
    folder.mkdir()
    command = [sys.executable, "-m", "fuseline", "compile", model, "-o", folder / "model.o", *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["cc", "-O2", "-I.", SOURCE, "model.o", "-lpthread", "-o", "program"], cwd=folder, check=True)
    return [folder / "program"]


def build_theirs(model: Path, folder: Path) -> list[Path]:
    folder.mkdir()
    library = next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so.*"))
    (folder / "libonnxruntime.so.1").symlink_to(library)
    linking = ["libonnxruntime.so.1", f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", "-O2", "-DONNXRUNTIME", SOURCE, *linking, "-o", "program"], cwd=folder, check=True)
    return [folder / "program", library, model]


def measure(program: Path, arguments: list[str], raw: Path, expected: np.ndarray) -> tuple[float, float]:
    """The seconds from starting the process to its first result, and those of a later call."""
    with raw.open("rb") as source:
        start = time.perf_counter()
        with subprocess.Popen([program, *arguments], stdin=source, stdout=subprocess.PIPE) as process:
            element, first = float(process.stdout.readline()), time.perf_counter() - start
            assert abs(element - expected.flat[0]) <= 0.05 * np.abs(expected).max(), f"{program} is wrong"
            return first, float(process.stdout.readline())


def compare(name: str, folder: Path) -> None:
    stem = exported(name, MODELS)
    path, ((x,), expected), level = Path(f"{stem}.onnx"), read_case(stem), host_target().level
    weights = sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in onnx.load(path).graph.initializer)
    programs = {
        f"fuseline, {level}": build_ours(path, folder / "one", "--target", level),
        "fuseline, every level": build_ours(path, folder / "every"),
        "onnxruntime": build_theirs(path, folder / "theirs"),
    }
    x.tofile(raw := folder / "input.raw")
    model = fuseline.load(path)
    model(x)
    names = model.inputs[0].name, model.outputs[0].name
    arguments = list(map(str, (usable_cores(), SECONDS, path, *names, *x.shape)))
    python, rounds = [], []
    for _ in range(ROUNDS):  # They take turns, so that a noisy neighbour hits all alike.
        python.append(median_seconds(partial(model, x), SECONDS))
        rounds.append([measure(files[0], arguments, raw, expected) for files in programs.values()])
    print(f"{name}: {weights / 1e6:.1f} MB of weights, and {np.median(python) * 1e3:.3f} ms for a call from Python")
    for (label, files), (firsts, calls) in zip(programs.items(), np.transpose(rounds, (1, 2, 0)), strict=True):
        size = sum(file.stat().st_size for file in files)
        print(
            f"  {label:22} {size / 1e6:6.1f} MB  first result {np.median(firsts) * 1e3:6.1f} ms  "
            f"call {np.median(calls) * 1e3:8.3f} ms, {np.median(calls / python):.2f} of Python's",
            flush=True,
        )


if __name__ == "__main__":
    for workload in sys.argv[1:] or ("mobilenet_v2", "resnet50", "resnet50_int8"):
        with tempfile.TemporaryDirectory() as temporary:
            compare(workload, Path(temporary))
