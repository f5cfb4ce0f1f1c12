"""From process start to first result, with Fuseline's disk cache warm, and the peak memory by then.

python benchmarks/start.py [WORKLOAD...]
"""

from __future__ import annotations

import statistics
import sys
import tempfile

from race import FROM_TORCHSCRIPT, MODELS, WORKLOADS, enter, exported

from fuseline.system import usable_cores

STARTS = 3


def start(engine: str, name: str, cache: str) -> tuple[float, float] | None:
    entrant = enter(engine, exported(name, MODELS), usable_cores(), cache)
    if entrant is None:
        return None
    entrant.time(0)
    entrant.process.communicate()
    return entrant.first, entrant.mb


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        ours = "fuseline_pt" if name in FROM_TORCHSCRIPT else "fuseline"
        with tempfile.TemporaryDirectory() as cache:
            start(ours, name, cache)
            rounds = [
                {engine: start(engine, name, cache) for engine in ("onnxruntime", "openvino", ours)}
                for _ in range(STARTS)
            ]
        for engine in rounds[0]:
            if figures := [found for turn in rounds if (found := turn[engine])]:
                seconds, megabytes = map(statistics.median, zip(*figures, strict=True))
                print(f"{name:13} {engine:12} first {seconds:5.2f} s  {megabytes:4.0f} MB", flush=True)
