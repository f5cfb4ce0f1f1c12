"""Time a model, alone or against other engines.

Inputs that are not given are made up from the model's signature. With --precision, the model is also timed in float,
and the gain and the error are printed.

example:
  fuseline bench model.onnx --shape input_ids=8x64 --against onnxruntime
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import fuseline
from fuseline import system, target
from fuseline.cli.support import kernel_times, options, outputs, peers, trial
from fuseline.cli.support.inputs import read_inputs
from fuseline.cli.support.progress import progress
from fuseline.cli.support.samples import make_inputs
from fuseline.cli.support.timing import format_duration, format_ratio, time_calls
from fuseline.errors import FuselineError
from fuseline.ir.types import BFLOAT16, FLOAT16
from fuseline.prims.define import Array
from fuseline.runtime.loading import read_source, runner_for
from fuseline.runtime.model import inputs_of, model_of, outputs_of, ports_of, session_of
from fuseline.runtime.session import Session

_ROUNDS = 4
_SETTLE_SECONDS = 0.2  # Longer than any engine's threads keep spinning after a call.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2


@dataclass
class _Engine:
    name: str
    time_calls: Callable[[float], list[float]]
    first_result_seconds: float
    difference: float | None = None
    durations: list[float] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_call(parser)
    options.add_shape(parser)
    parser.add_argument(
        "--against",
        choices=peers.ENGINES,
        action="append",
        default=[],
        help="also time this engine, in its own process, and compare the outputs",
    )
    parser.add_argument("--seconds", metavar="S", type=_seconds, default=2.0, help="to time each engine (default: 2)")
    parser.add_argument("--profile", action="store_true", help="also print the time, speed and layer of each kernel")


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number of seconds")


def run(args: argparse.Namespace) -> None:
    threads, start = args.threads or system.usable_cores(), time.perf_counter()
    with progress("reading"):
        model = fuseline.load(
            args.model, threads, None, args.strict, precision=args.precision, operators=args.operators
        )
        loading = time.perf_counter() - start
    for engine in args.against:
        peers.require_usable(engine, args.model)

    given = read_inputs(args.inputs, inputs_of(model))
    inputs = make_inputs(ports_of(model), args.shape, given)
    for name, value in inputs.items():
        print("input  ", outputs.describe(name, value))
    call = trial.bind_call(model, inputs)
    with progress("compiling"):
        start = time.perf_counter()
        result = trial.try_call(model, inputs, args.inputs)
    engines = [_Engine("fuseline", functools.partial(time_calls, call), loading + time.perf_counter() - start)]

    is_stored = model.stats.kernels and not model.stats.compilations
    stored_in = "the disk cache" if session_of(model).is_from_cache else "the file's own code"

    results = outputs.name_outputs(result, outputs_of(model))
    for name, array in results.items():
        print("output ", outputs.describe(name, array))
    fallbacks = ", ".join(model.stats.fallback_ops) or "none"
    level = target.host_target().level
    print(f"code    {level}, threads: {threads}, kernels: {model.stats.kernels}, fallbacks: {fallbacks}\n", flush=True)

    failures, ours = [], list(results.values())
    if precision := session_of(model).precision:
        with progress("compiling in float"):
            engine, exact = _in_float(args, inputs, threads)
        engines.append(replace(engine, difference=_difference(ours, exact)))
        rms_error = max(map(outputs.rms_error, ours, exact), default=0)
    with ExitStack() as running:
        for name in dict.fromkeys(args.against):
            peer = running.enter_context(peers.Peer(name, args.model, inputs, threads))
            try:
                theirs, seconds = peer.first_result()
                engines.append(_Engine(name, peer.time_calls, seconds, _difference(ours, theirs)))
            except FuselineError as error:
                failures.append(str(error))
        _race(engines, args.seconds)
    tolerance = _HALF_TOLERANCE if any(x.dtype in (FLOAT16, BFLOAT16) for x in ours) else _TOLERANCE
    differing = [x for x in engines if x.difference is not None and x.difference > tolerance]
    # A model whose noise is scaled to nothing still agrees, and is compared like any other.
    by_chance = differing if session_of(model).streams.is_used else []
    _report(engines, by_chance)
    if by_chance:
        print("\nthe model draws random numbers, and each engine draws its own, so the outputs cannot be compared")
    if is_stored:
        print(f"\nfuseline's first result came from {stored_in}, and no code was compiled for it")
    if precision:
        gain = statistics.median(engines[1].durations) / statistics.median(engines[0].durations)
        error_text = "" if engines[1] in by_chance else f", with an rms error of {rms_error:.2%}"
        print(f"\n{precision} runs at {format_ratio(gain)} the speed of float{error_text}")
    if args.profile:
        kernel_times.report(args, inputs, session_of(model))
    if not precision and not by_chance:
        failures += [f"the outputs differ from {x.name}'s by more than {tolerance:g} of the largest" for x in differing]
    if failures:
        raise FuselineError("; ".join(failures))


def _in_float(args: argparse.Namespace, inputs: Mapping[str, Any], threads: int) -> tuple[_Engine, list[Array]]:
    """The model at its own precision, and its results. `load` would keep the precision of a saved file."""
    start = time.perf_counter()
    model = model_of(
        runner_for(read_source(args.model), Session(threads, strict=args.strict, operators=args.operators))
    )
    results = outputs.name_outputs(trial.try_call(model, inputs, args.inputs), outputs_of(model))
    timer = functools.partial(time_calls, trial.bind_call(model, inputs))
    return _Engine("float", timer, time.perf_counter() - start), list(results.values())


def _difference(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    return max(map(outputs.difference, ours, theirs), default=0) if len(ours) == len(theirs) else math.inf


def _race(engines: Sequence[_Engine], seconds: float) -> None:
    """Engines take turns, so that a busy machine slows all alike. The first round only warms them up."""
    for turn in range(1 + _ROUNDS):
        for engine in engines:
            if len(engines) > 1:
                time.sleep(min(_SETTLE_SECONDS, seconds))
            durations = engine.time_calls(seconds / _ROUNDS)
            engine.durations += durations if turn else []


def _report(engines: Sequence[_Engine], by_chance: Sequence[_Engine]) -> None:
    rows = [["engine", "median", "fastest", "first result", "calls"]]
    rows[0] += ["fuseline's speed", "difference"] if len(engines) > 1 else []
    for engine in engines:
        median = statistics.median(engine.durations)
        times = map(format_duration, (median, min(engine.durations), engine.first_result_seconds))
        rows.append([engine.name, *times, str(len(engine.durations))])
        if engine.difference is not None:
            speed = format_ratio(median / statistics.median(engines[0].durations))
            rows[-1] += [speed, "random" if engine in by_chance else f"{engine.difference:.1e}"]
    widths = [max(len(title), 9) + 2 for title in rows[0][1:]]
    for name, *cells in rows:
        print(name.ljust(11) + "".join(map(str.rjust, cells, widths)))
