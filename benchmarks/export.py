"""Write one workload as NAME.pt, NAME.onnx and NAME.npz (its inputs, and eager PyTorch's result).

python benchmarks/export.py NAME FOLDER
"""

from __future__ import annotations

import sys
from pathlib import Path

import more_workloads  # noqa: F401
import numpy as np
import torch
import workloads


def export(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stem = folder / name
    module, inputs = workloads.build(name)
    script = torch.jit.script(module) if name == "custom_lstm" else torch.jit.trace(module, inputs, check_trace=False)
    script.save(f"{stem}.pt")
    torch.onnx.export(module, inputs, f"{stem}.onnx", dynamo=True, external_data=False, verbose=False)
    np.savez(f"{stem}.npz", *[x.numpy() for x in inputs], y=module(*inputs).numpy())


if __name__ == "__main__":
    with torch.no_grad():
        export(sys.argv[1], Path(sys.argv[2]))
