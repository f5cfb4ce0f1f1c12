"""Two busy processes that each want every core: their calls a second together, over those of one running alone.

python benchmarks/sharing.py [WORKLOAD...]
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time

from race import MODELS, SETTLE_SECONDS, Entrant, enter, exported

from fuseline.system import usable_cores

ROUNDS = 5


def calls_a_second(*entrants: Entrant) -> float:
    time.sleep(SETTLE_SECONDS)
    for entrant in entrants:
        entrant.ask(1)
    return sum(1 / entrant.reply()["mean"] for entrant in entrants)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("resnet50", "mobilenet_v2", "minilm_query", "bilstm"):
        for engine in "onnxruntime", "fuseline":
            with tempfile.TemporaryDirectory() as cache:
                first, second = (enter(engine, exported(name, MODELS), usable_cores(), cache) for _ in range(2))
                assert first and second
                ratios = [calls_a_second(first, second) / calls_a_second(first) for _ in range(ROUNDS)]
                for entrant in first, second:
                    entrant.process.communicate()
            print(f"{name:13} {engine:12} {statistics.median(ratios):.2f} of the rate of taking turns", flush=True)
