"""Race text generation on SmolLM2-135M: tokens a second for a prompt, and for the steps after it.

    python benchmarks/tokens.py int4 fp32 --prompts 32 512 4096

The model is what onnxruntime-genai's builder makes. Every engine is fed the same tokens, in a process of its own, and
they take turns. `fuseline` is a stream, and `fuseline_session` passes the cache in and out through onnxruntime's API.
The error is the rms difference from onnxruntime's logits on the fp32 file. The exit status is 1 if Fuseline's is over
1e-4 and over 1.25 times onnxruntime's.

llama.cpp runs the same weights as Q4_0 or bfloat16. It enters after `pip install llama-cpp-python gguf`, which builds
it for this CPU.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from race import MODELS, RMS_ALLOWANCE, TOLERANCE
from token_engines import ENGINES, Start, build_gguf, build_onnx

from fuseline.system import usable_cores

STEPS = 64
PEERS = ["onnxruntime", "genai", "llama_cpp"]
Figures = dict[str, float]


def generate(start: Start, prompt: int) -> tuple[np.ndarray, Figures]:
    tokens = np.random.default_rng(0).integers(100, 20000, (1, prompt + STEPS))
    step, rows, times = start(), [], []
    for end in range(prompt, prompt + STEPS + 1):
        began = time.perf_counter()
        rows.append(np.array(step(tokens[:, end - 1 if rows else 0 : end], end)))
        times.append(time.perf_counter() - began)
    return np.stack(rows), {"prompt": prompt / times[0], "steps": 1 / statistics.median(times[1:])}


def expected_logits(prompt: int, args: argparse.Namespace) -> np.ndarray:
    if not (path := args.models / f"smollm2-logits-{prompt}.npy").exists():
        start = ENGINES["onnxruntime"](build_onnx(args.models, "fp32"), args.threads, prompt + STEPS)
        np.save(path, generate(start, prompt)[0])
    return np.load(path)


def measure(engine: str, precision: str, prompt: int, args: argparse.Namespace) -> Figures:
    start = ENGINES[engine](build_onnx(args.models, precision), args.threads, prompt + STEPS)
    generate(start, min(prompt, 512))
    (logits, rates), expected = generate(start, prompt), expected_logits(prompt, args)
    return rates | {"error": float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))}


def race(precision: str, prompt: int, args: argparse.Namespace) -> dict[str, Figures]:
    expected_logits(prompt, args)
    folder = build_onnx(args.models, precision)
    if "llama_cpp" in args.engines:
        build_gguf(folder, precision)
    command = [
        sys.executable,
        __file__,
        precision,
        f"--prompts={prompt}",
        f"--threads={args.threads}",
        f"--models={args.models}",
    ]
    rounds: dict[str, list[Figures]] = {engine: [] for engine in dict.fromkeys(["onnxruntime", *args.engines])}
    for _ in range(args.rounds):
        for engine, figures in rounds.items():
            done = subprocess.run([*command, "--only", engine], capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{done.stderr}\n{engine} failed")
            figures.append(json.loads(done.stdout.splitlines()[-1]))
    return {name: {key: statistics.median(r[key] for r in rs) for key in rs[0]} for name, rs in rounds.items()}


def report(label: str, results: dict[str, Figures]) -> bool:
    """Tells whether Fuseline's engines are right."""
    best = {key: max(results[peer][key] for peer in PEERS if peer in results) for key in ("prompt", "steps")}
    for engine, figures in results.items():
        rates = "  ".join(f"{key} {figures[key]:6.1f}/s ({figures[key] / best[key]:.2f}x)" for key in best)
        print(f"{label:10} {engine:17} {rates}  error {figures['error']:.1e}", flush=True)
    allowed = max(TOLERANCE, RMS_ALLOWANCE * results["onnxruntime"]["error"])
    return all(figures["error"] <= allowed for engine, figures in results.items() if engine not in PEERS)


def main() -> bool:
    available = [name for name in ENGINES if name != "llama_cpp" or importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("precisions", nargs="+", choices=["int4", "fp32"])
    parser.add_argument("--prompts", nargs="+", type=int, default=[512], help="their lengths in tokens")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=available)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", type=Path, default=MODELS)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print(json.dumps(measure(args.only, args.precisions[0], args.prompts[0], args)))
        return True
    cases = [(precision, prompt) for precision in args.precisions for prompt in args.prompts]
    verdicts = [report(f"{precision} {prompt}", race(precision, prompt, args)) for precision, prompt in cases]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
