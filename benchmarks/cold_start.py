"""Seconds from process start to the first result: with an empty cache, and then for the same model with other weights.

    python benchmarks/cold_start.py [WORKLOAD...]

Compile the package's bytecode first, as installing it does. Exits with 1 if Fuseline is over a limit.
"""

from __future__ import annotations

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import onnx
from onnx import numpy_helper
from race import MODELS, enter, exported

from fuseline.system import usable_cores

WORKLOADS = ["resnet50", "mobilenet_v2", "minilm", "gpt2", "policy_mlp", "resnet50_int8", "piper", "ocr_read"]
STARTS = 3
MEAN_LIMIT, LIMIT = 1.5, 2.5  # Of Fuseline's time over OpenVINO's.


def retrained(stem: Path, folder: str) -> Path:
    model, twin = onnx.load(f"{stem}.onnx"), Path(folder, stem.name)
    constants = (attribute.t for node in model.graph.node for attribute in node.attribute if attribute.HasField("t"))
    for tensor in (*model.graph.initializer, *constants):
        if (array := numpy_helper.to_array(tensor)).size > 64 and array.dtype.name in ("float32", "int8"):
            tensor.CopyFrom(numpy_helper.from_array((array * 0.99).astype(array.dtype), tensor.name))
    onnx.save(model, f"{twin}.onnx")
    shutil.copyfile(f"{stem}.npz", f"{twin}.npz")
    return twin


def first_result(engine: str, stem: Path, cache: str) -> float:
    entrant = enter(engine, stem, usable_cores(), cache)
    assert entrant is not None
    entrant.process.communicate()
    return entrant.first


def measure(stem: Path, twin: Path) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        starts = ("onnxruntime", stem), ("openvino", stem), ("fuseline", stem), ("fuseline", twin)
        return [first_result(*start, cache) for start in starts]


def main() -> int:
    ratios = []
    print(f"{'':14} onnxruntime  openvino  fuseline  over openvino  other weights")
    for name in sys.argv[1:] or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            twin = retrained(stem := exported(name, MODELS), folder)
            rounds = [measure(stem, twin) for _ in range(STARTS)]
        ort, openvino, ours, second = map(statistics.median, zip(*rounds, strict=True))
        ratios.append(ours / openvino)
        print(f"{name:14} {ort:11.2f} {openvino:9.2f} {ours:9.2f} {ratios[-1]:14.2f} {second:14.2f}", flush=True)
    print(f"geometric mean over openvino: {statistics.geometric_mean(ratios):.2f}")
    return int(statistics.geometric_mean(ratios) > MEAN_LIMIT or max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
