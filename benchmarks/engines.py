"""One engine on one workload, in a process of its own. `race.py` starts it and reads its replies.

Every engine computes floats in float32, at the best settings that its documentation recommends. Nothing here imports
Fuseline unless it is the engine, which would add to a peer's start-up time and memory.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Arrays = list[np.ndarray]
Call = Callable[[], Any]
ENGINES: dict[str, Callable[[Path, Arrays, int], Call]] = {}


def engine(start: Callable[[Path, Arrays, int], Call]) -> Callable[[Path, Arrays, int], Call]:
    ENGINES[start.__name__] = start
    return start


def tensors(inputs: Arrays, threads: int) -> list[Any]:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return [torch.from_numpy(x) for x in inputs]


def module(stem: Path) -> Any:
    import more_workloads  # noqa: F401
    import workloads

    return workloads.build(stem.name)[0]


@engine
def eager(stem: Path, inputs: Arrays, threads: int) -> Call:
    args, model = tensors(inputs, threads), module(stem)
    return lambda: model(*args)


@engine
def torchscript(stem: Path, inputs: Arrays, threads: int) -> Call:
    import torch

    args = tensors(inputs, threads)
    model = torch.jit.optimize_for_inference(torch.jit.load(f"{stem}.pt").eval())
    return lambda: model(*args)


@engine
def inductor(stem: Path, inputs: Arrays, threads: int) -> Call:
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    import torch

    args, model = tensors(inputs, threads), torch.compile(module(stem), options={"cpp_wrapper": True})
    return lambda: model(*args)


@engine
def onnxruntime(stem: Path, inputs: Arrays, threads: int) -> Call:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(f"{stem}.onnx", options, providers=["CPUExecutionProvider"])
    feeds = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feeds)


@engine
def openvino(stem: Path, inputs: Arrays, threads: int) -> Call:
    sys.modules["openvino_telemetry"] = None  # Or importing OpenVINO reports its use.
    import openvino as ov

    core = ov.Core()
    model = core.read_model(f"{stem}.onnx")
    model.reshape({port: ov.PartialShape(list(x.shape)) for port, x in zip(model.inputs, inputs, strict=True)})
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


@engine
def fuseline(stem: Path, inputs: Arrays, threads: int) -> Call:
    import fuseline

    model = fuseline.load(f"{stem}.onnx", threads=threads)
    return lambda: model(*inputs)


@engine
def fuseline_pt(stem: Path, inputs: Arrays, threads: int) -> Call:
    import fuseline

    model = fuseline.load(f"{stem}.pt", threads=threads)
    return lambda: model(*inputs)


@engine
def fuseline_saved(stem: Path, inputs: Arrays, threads: int) -> Call:
    """From the file that `start.py` saves."""
    import fuseline

    model = fuseline.load(f"{stem}.fsl", threads=threads)
    return lambda: model(*inputs)


@engine
def fuseline_torch(stem: Path, inputs: Arrays, threads: int) -> Call:
    import torch

    args, model = tensors(inputs, threads), torch.compile(module(stem), backend="fuseline", options={"freeze": True})
    return lambda: model(*args)


def errors(result: Any, expected: np.ndarray) -> dict[str, float]:
    """The largest difference and the root mean square one, each over the same measure of what is expected."""
    first = np.asarray(result[0] if isinstance(result, (list, tuple)) else result)
    if first.shape != expected.shape or not np.isfinite(first).all():
        return {"error": float("inf"), "rms": float("inf")}
    return {
        "error": float(np.abs(first - expected).max() / np.abs(expected).max()),
        "rms": float(np.linalg.norm(first - expected) / np.linalg.norm(expected)),
    }


def durations(call: Call, budget: float) -> list[float]:
    times: list[float] = []
    stop = time.perf_counter() + budget
    while len(times) < 5 or time.perf_counter() < stop:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def median_seconds(call: Call, budget: float) -> float:
    return statistics.median(durations(call, budget))


def peak_megabytes() -> float:
    if sys.platform != "linux":
        return float("nan")
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def read_case(stem: Path) -> tuple[Arrays, np.ndarray]:
    """A workload's inputs, and the result of its float model."""
    with np.load(f"{stem}.npz") as saved:
        return [saved[f"arr_{i}"] for i in range(len(saved.files) - 1)], saved["y"]


def main(name: str, stem: Path, threads: int) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever an engine prints stays out of the replies.
    inputs, expected = read_case(stem)
    call = ENGINES[name](stem, inputs, threads)
    print(json.dumps(errors(call(), expected)), file=replies)
    for budget in sys.stdin:
        times = durations(call, float(budget))
        figures = {"seconds": statistics.median(times), "mean": statistics.fmean(times), "mb": peak_megabytes()}
        print(json.dumps(figures), file=replies)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
