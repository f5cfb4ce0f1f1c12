"""Race engines side by side: latency, time to first result, peak memory and error.

    python benchmarks/race.py minilm resnet50 --engines onnxruntime openvino fuseline

Each engine has its own process and an empty compile cache. They take turns in short rounds, so a
noisy neighbour hits all alike. "first" runs from process start, imports included. A workload is exported
once, which downloads its weights. The exit status is 1 if one of Fuseline's engines fails or is wrong.

A right result is within 1e-4 of the float model's. A quantised file cannot be, so it may have 1.25 times the rms error
that onnxruntime has on it. onnxruntime therefore enters every such race.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from engines import ENGINES

from fuseline.system import usable_cores

HERE = Path(__file__).parent
MODELS = Path.home() / ".cache" / "fuseline-bench"
PEERS = ["eager", "torchscript", "inductor", "onnxruntime", "openvino"]
WORKLOADS = [
    *("resnet50", "mobilenet_v2", "minilm", "minilm_query", "gpt2"),
    *("bilstm", "dlrm", "custom_lstm", "policy_mlp", "box_iou"),
]
MORE_WORKLOADS = [
    *("resnet50_x4", "mobilenet_v2_x8", "minilm_x8", "bilstm_x16", "policy_mlp_x256"),
    *("resnet18", "efficientnet_b0", "regnet", "convnext", "densenet", "unet", "segformer"),
    *("vit_small", "distilbert", "llama", "whisper_encoder", "wav2vec2", "gru"),
]
QUANTIZED = [
    *("resnet50_int8", "resnet50_qlinear", "mobilenet_v2_int8"),
    *("minilm_int8", "minilm_int8_batch", "minilm_int4"),
]
TREES = ["forest", "boosted", "boosted_row"]
PUBLISHED = ["piper", "ocr_read"]
WRITERS = {"quantized.py": QUANTIZED, "trees.py": TREES, "published.py": PUBLISHED}
FROM_TORCHSCRIPT = {"dlrm", "custom_lstm"}  # Their ONNX exports lose their structure.
TOLERANCE = 1e-4
RMS_ALLOWANCE = 1.25
SETTLE_SECONDS = 0.25  # Longer than any engine's threads keep spinning after a call.


@dataclass
class Entrant:
    engine: str
    process: subprocess.Popen[str]
    first: float
    errors: dict[str, float]
    rounds: list[float] = field(default_factory=list)
    mb: float = 0.0

    def ask(self, budget: float) -> None:
        print(budget, file=self.process.stdin, flush=True)

    def reply(self) -> dict[str, float]:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline())

    def time(self, budget: float) -> float:
        self.ask(budget)
        reply = self.reply()
        self.mb = reply["mb"]
        time.sleep(SETTLE_SECONDS)
        return reply["seconds"]

    def figures(self) -> dict[str, float]:
        return {"ms": statistics.median(self.rounds) * 1e3, "first": self.first, "mb": self.mb, **self.errors}


def enter(engine: str, stem: Path, threads: int, cache: str) -> Entrant | None:
    """Start an engine and wait for its first result; None where it cannot run the workload."""
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "FUSELINE_CACHE_DIR": cache, "PYTHONWARNINGS": "ignore"}
    command = [sys.executable, str(HERE / "engines.py"), engine, str(stem), str(threads)]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, env=env
        )
        assert process.stdout
        if line := process.stdout.readline():
            return Entrant(engine, process, time.perf_counter() - start, json.loads(line))
        process.wait()
        log.seek(0)
        print(f"{stem.name}: {engine} failed: {log.read().strip()[-300:]}", file=sys.stderr)
    return None


def race(stem: Path, engines: list[str], threads: int, rounds: int) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as cache:
        entrants = [e for name in engines if (e := enter(name, stem, threads, f"{cache}/{name}"))]
        for entrant in entrants:
            entrant.time(0.3)
        for _ in range(rounds):
            for entrant in entrants:
                entrant.rounds.append(entrant.time(0.4))
        for entrant in entrants:
            entrant.process.communicate()
    return {entrant.engine: entrant.figures() for entrant in entrants}


def right_engines(name: str, results: dict[str, dict[str, float]]) -> set[str]:
    if name not in QUANTIZED:
        return {engine for engine, r in results.items() if r["error"] <= TOLERANCE}
    allowed = RMS_ALLOWANCE * results.get("onnxruntime", {}).get("rms", 0)
    return {engine for engine, r in results.items() if r["rms"] <= allowed < math.inf}


def engines_for(name: str, chosen: list[str] | None) -> list[str]:
    if name in QUANTIZED:  # These are ONNX files only.
        return list(dict.fromkeys(["onnxruntime", *(chosen or ["openvino", "fuseline"])]))
    if name in PUBLISHED:
        return chosen or ["onnxruntime", "openvino", "fuseline"]
    if name in TREES:
        return chosen or ["onnxruntime", "fuseline"]
    return chosen or [*PEERS, "fuseline_pt" if name in FROM_TORCHSCRIPT else "fuseline"]


def report(name: str, results: dict[str, dict[str, float]]) -> None:
    right = right_engines(name, results)
    peers = [results[engine]["ms"] for engine in right if engine in PEERS]
    for engine, r in results.items():
        verdict = "WRONG" if engine not in right else f"{min(peers) / r['ms']:.2f}x the best peer" if peers else ""
        print(
            f"{name:17} {engine:15} {r['ms']:9.4f} ms  first {r['first']:5.1f} s  {r['mb']:5.0f} MB  "
            f"error {r['error']:.0e}  rms {r['rms']:.1e}  {verdict}",
            flush=True,
        )


def exported(name: str, folder: Path) -> Path:
    """The path, less its suffix, of a workload's files."""
    if not (folder / f"{name}.npz").exists():
        script = HERE / next((writer for writer, names in WRITERS.items() if name in names), "export.py")
        export = subprocess.run([sys.executable, script, name, folder], capture_output=True, text=True)
        if export.returncode:  # Otherwise the exporters' many warnings would bury the results.
            sys.exit(f"{export.stderr}\n{name} could not be exported")
    return folder / name


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=WORKLOADS,
        help="names from workloads.py (default: all), more_workloads.py, published.py, quantized.py or trees.py",
    )
    parser.add_argument("--more", action="store_true", help="race all of more_workloads.py")
    parser.add_argument("--quantized", action="store_true", help="race all of quantized.py's workloads")
    parser.add_argument("--trees", action="store_true", help="race all of trees.py's workloads")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="default: every peer, and Fuseline")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", type=Path, default=MODELS)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    results, sound = {}, True
    for name in MORE_WORKLOADS * args.more + QUANTIZED * args.quantized + TREES * args.trees or args.workloads:
        engines = engines_for(name, args.engines)
        figures = results[name] = race(exported(name, args.models), engines, args.threads, args.rounds)
        report(name, figures)
        sound &= {*engines} - {*PEERS} <= right_engines(name, figures)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
