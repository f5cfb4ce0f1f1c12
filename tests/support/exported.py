"""The benchmark's workloads as files, made once and kept where the benchmark keeps them."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
FOLDER = Path.home() / ".cache" / "fuseline-bench"
NAMES = ["resnet50", "mobilenet_v2", "minilm", "minilm_query", "gpt2"]
NAMES += ["bilstm", "dlrm", "custom_lstm", "policy_mlp", "box_iou"]


def workload(name):
    """The path, less its suffix, of a workload's `.onnx`, `.pt` and `.npz` files."""
    if not (FOLDER / f"{name}.npz").exists():
        script = "quantized.py" if name.endswith("_int8") else "export.py"
        subprocess.run([sys.executable, BENCHMARKS / script, name, FOLDER], check=True)
    return FOLDER / name
