"""Seconds from process start to the first result: with an empty cache, and then for the same model with other weights.

    python benchmarks/cold_start.py [WORKLOAD...]

Compile the package's bytecode first, as installing it does. Exits with 1 if Fuseline is over a limit.
"""

from __future__ import annotations

import math
import shutil
import statistics
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from race import MODELS, enter, exported

from fuseline.system import usable_cores

WORKLOADS = ["resnet50", "mobilenet_v2", "minilm", "gpt2", "policy_mlp", "resnet50_int8", "piper", "ocr_read"]
STARTS = 3
LEAST_WEIGHT = 8  # Elements. A smaller tensor may hold sizes or scales.
MEAN_LIMIT, LIMIT = 1.5, 2.5  # Of Fuseline's time over OpenVINO's.
MEAN_SHARE_LIMIT = 0.5  # Of the second model's time over the first's.


def retrained(stem: Path, folder: str) -> Path:
    """Each weight moves by up to 2%, and equal ones stay equal. A quantised model keeps its scales."""
    model, twin = onnx.load(f"{stem}.onnx"), Path(folder, stem.name)
    constants = (attribute.t for node in model.graph.node for attribute in node.attribute if attribute.HasField("t"))
    tensors = [tensor for tensor in (*model.graph.initializer, *constants) if math.prod(tensor.dims) >= LEAST_WEIGHT]
    is_quantized = any(tensor.data_type == onnx.TensorProto.INT8 for tensor in tensors)
    for tensor in tensors:
        if (array := numpy_helper.to_array(tensor)).dtype.name == ("int8" if is_quantized else "float32"):
            factors = np.random.default_rng(zlib.crc32(array.tobytes())).uniform(0.98, 1, array.shape)
            tensor.CopyFrom(numpy_helper.from_array((array * factors).astype(array.dtype), tensor.name))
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
    ratios, shares = [], []
    print(f"{'':14} onnxruntime  openvino  fuseline  over openvino  other weights  share")
    for name in sys.argv[1:] or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            twin = retrained(stem := exported(name, MODELS), folder)
            rounds = [measure(stem, twin) for _ in range(STARTS)]
        ort, openvino, ours, second = map(statistics.median, zip(*rounds, strict=True))
        ratios.append(ours / openvino)
        shares.append(second / ours)
        firsts = f"{ort:11.2f} {openvino:9.2f} {ours:9.2f} {ratios[-1]:14.2f}"
        print(f"{name:14} {firsts} {second:14.2f} {shares[-1]:6.2f}", flush=True)
    ratio, share = map(statistics.geometric_mean, (ratios, shares))
    print(f"geometric means: {ratio:.2f} over openvino, and a share of {share:.2f} with other weights")
    return int(ratio > MEAN_LIMIT or max(ratios) > LIMIT or share > MEAN_SHARE_LIMIT)


if __name__ == "__main__":
    sys.exit(main())
