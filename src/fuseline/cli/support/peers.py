"""Other engines, each in a process of its own, so that its threads and libraries cannot slow or break Fuseline's."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Self

import numpy as np

from fuseline.cli.support.outputs import leaves
from fuseline.cli.support.timing import time_calls
from fuseline.errors import FuselineError
from fuseline.prims.define import Array

RunModel = Callable[[], Any]


def _onnxruntime(path: str, inputs: Mapping[str, Any], threads: int) -> RunModel:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feeds = {name: value for name, value in inputs.items() if value is not None}
    return lambda: session.run(None, feeds)


def _openvino(path: str, inputs: Mapping[str, Any], threads: int) -> RunModel:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    feeds = {name: inputs[name] for port in model.inputs for name in port.names & inputs.keys()}
    model.reshape({name: openvino.PartialShape(list(x.shape)) for name, x in feeds.items()})
    config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", config).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


def _torch(path: str, inputs: Mapping[str, Any], threads: int) -> RunModel:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    with zipfile.ZipFile(path) as archive:
        scripted = any(name.endswith("/constants.pkl") for name in archive.namelist())
    module = torch.jit.load(path, "cpu").eval() if scripted else torch.export.load(path).module()
    tensors = {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
    return partial(module, **tensors) if scripted else partial(module, *tensors.values())


ENGINES = {"onnxruntime": _onnxruntime, "openvino": _openvino, "torch": _torch}


def require_usable(engine: str, path: str) -> None:
    if engine == "torch" and not zipfile.is_zipfile(path):
        raise FuselineError("torch cannot run this model: it runs only TorchScript and torch.export files")
    if importlib.util.find_spec(engine) is None:
        raise FuselineError(f"--against {engine} needs it installed: pip install {engine}")


class Peer:
    """An engine with a model loaded. `inputs` are in the model's order."""

    def __init__(self, engine: str, path: str, inputs: Mapping[str, Any], threads: int) -> None:
        self.engine = engine
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, engine, path, inputs, threads), daemon=True)
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def first_result(self) -> tuple[list[Array], float]:
        """The outputs of the first call, and the seconds that loading and that call took."""
        outputs, seconds = self._receive()
        return outputs, seconds

    def time_calls(self, seconds: float) -> list[float]:
        self._pipe.send(seconds)
        return list(self._receive())

    def _receive(self) -> Any:
        try:
            reply = self._pipe.recv()
        except (EOFError, OSError):
            reply = "its process ended"
        if isinstance(reply, str):
            raise FuselineError(f"{self.engine} cannot run this model: {reply}")
        return reply


def _serve(pipe: Connection, engine: str, path: str, inputs: Mapping[str, Any], threads: int) -> None:
    warnings.simplefilter("ignore")
    # Both engines would otherwise report their use over the network.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        importlib.import_module(engine)
        start = time.perf_counter()
        call = ENGINES[engine](path, inputs, threads)
        pipe.send(([array for _, array in leaves(call())], time.perf_counter() - start))
        while True:
            pipe.send(time_calls(call, pipe.recv()))
    except (EOFError, KeyboardInterrupt):
        return
    except Exception as error:  # Each engine has its own kinds.
        pipe.send(" ".join(str(error).split()) or type(error).__name__)
