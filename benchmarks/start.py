"""From process start to first result, with Fuseline's disk cache warm or from a `.fsl`, and the peak memory by then.

python benchmarks/start.py [WORKLOAD...]
"""

from __future__ import annotations

import statistics
import sys
import tempfile

from engines import read_case
from race import FROM_TORCHSCRIPT, MODELS, WORKLOADS, enter, exported

import fuseline
from fuseline.system import usable_cores

STARTS = 3


def start(engine: str, name: str, cache: str) -> tuple[float, float] | None:
    entrant = enter(engine, exported(name, MODELS), usable_cores(), cache)
    if entrant is None:
        return None
    entrant.time(0)
    entrant.process.communicate()
    return entrant.first, entrant.mb


def save(name: str) -> None:
    stem = exported(name, MODELS)
    model = fuseline.load(f"{stem}.pt" if name in FROM_TORCHSCRIPT else f"{stem}.onnx")
    model(*read_case(stem)[0])
    model.save(f"{stem}.fsl")


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        ours = "fuseline_pt" if name in FROM_TORCHSCRIPT else "fuseline"
        save(name)
        with tempfile.TemporaryDirectory() as cache:
            start(ours, name, cache)
            rounds = [
                {engine: start(engine, name, cache) for engine in ("onnxruntime", "openvino", ours, "fuseline_saved")}
                for _ in range(STARTS)
            ]
        (MODELS / f"{name}.fsl").unlink()
        for engine in rounds[0]:
            if figures := [found for turn in rounds if (found := turn[engine])]:
                seconds, megabytes = map(statistics.median, zip(*figures, strict=True))
                print(f"{name:13} {engine:15} first {seconds:5.2f} s  {megabytes:4.0f} MB", flush=True)
