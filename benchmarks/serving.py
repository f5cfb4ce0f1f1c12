"""MiniLM behind 1, 2 and 8 client threads, at mixed lengths: requests a second, and the 99th percentile of latency.

    python benchmarks/serving.py [--threads N] [--seconds S]

Each client sends its next request as soon as it has an answer. The engines take turns on the same requests. The exit
status is 1 if Fuseline is behind onnxruntime on either figure.
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from race import SETTLE_SECONDS
from turns import token_feeds

import fuseline.onnxruntime
from fuseline.system import usable_cores

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

CLIENTS, ROUNDS = (1, 2, 8), 6
# Most requests are queries of a few dozen tokens, and some are passages.
LENGTHS = np.random.default_rng(0).lognormal(np.log(32), 0.8, 256).clip(4, 256).astype(int)
REQUESTS = [token_feeds(1, length) for length in LENGTHS]


def open_session(engine: ModuleType, threads: int) -> Any:
    options = engine.SessionOptions()
    options.intra_op_num_threads = threads
    return engine.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)


def serve(session: Any, clients: int, first: int, count: int) -> tuple[list[float], float]:
    """The latency of each of `count` requests, and the time that all of them took."""
    numbers = itertools.count(first)

    def client(_: int) -> list[float]:
        latencies = []
        while (number := next(numbers)) < first + count:
            start = time.perf_counter()
            session.run(None, REQUESTS[number % len(REQUESTS)])
            latencies.append(time.perf_counter() - start)
        return latencies

    time.sleep(SETTLE_SECONDS)
    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        return list(itertools.chain(*pool.map(client, range(clients)))), time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--seconds", type=float, default=50, help="to spend on requests, roughly")
    args = parser.parse_args()
    theirs, ours = sessions = [open_session(engine, args.threads) for engine in (onnxruntime, fuseline.onnxruntime)]
    for feed in REQUESTS[:8]:
        np.testing.assert_allclose(ours.run(None, feed)[0], theirs.run(None, feed)[0], atol=1e-3)
    one_of_each = sum(serve(session, 1, 0, 64)[1] for session in sessions) / 64
    count = max(round(args.seconds / one_of_each / len(CLIENTS) / ROUNDS), max(CLIENTS))

    print(f"threads: {args.threads}, requests for each figure: {count * ROUNDS}")
    print(f"{'':7} {'requests a second':^32} {'99th percentile, ms':^32}")
    print("clients" + f" {'onnxruntime':>12} {'fuseline':>10} {'gain':>8}" * 2)
    is_behind = False
    for clients in CLIENTS:
        latencies, seconds = [list[float](), list[float]()], [0.0, 0.0]
        for turn in range(ROUNDS):
            for engine in (turn % 2, 1 - turn % 2):
                each, total = serve(sessions[engine], clients, turn * count, count)
                latencies[engine] += each
                seconds[engine] += total
        rates, tails = [count * ROUNDS / x for x in seconds], [1000 * np.percentile(x, 99) for x in latencies]
        gains = rates[1] / rates[0], tails[0] / tails[1]
        cells = (f" {a:12.1f} {b:10.1f} {gain:7.2f}x" for (a, b), gain in zip((rates, tails), gains, strict=True))
        print(f"{clients:7}{''.join(cells)}", flush=True)
        is_behind |= min(gains) < 1
    return int(is_behind)


if __name__ == "__main__":
    sys.exit(main())
