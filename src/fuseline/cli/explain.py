"""Show what a model compiles to: its kernels with their layers, its memory, fallbacks and guards.

The model is called once, with inputs that are made up unless they are given. The page adds a picture of the fused
graph, the time of each kernel, the arena's use over time, and the IR after each pass.

example:
  fuseline explain model.onnx --shape input_ids=8x64 -o report.html
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fuseline import formats
from fuseline.cli.report import page
from fuseline.cli.report.findings import Findings, describe_port
from fuseline.cli.support import options, outputs, trial
from fuseline.cli.support.progress import progress
from fuseline.cli.support.timing import format_duration
from fuseline.inspect.inspection import Inspection
from fuseline.inspect.watching import WatchedSession
from fuseline.lower.evaluator import unknown_operators
from fuseline.runtime.model import inputs_of, outputs_of
from fuseline.runtime.store.file import SavedFile

_TIMING_SECONDS = 0.5  # For each native call.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_call(parser)
    options.add_shape(parser)
    options.add_bounds(parser)
    parser.add_argument("-o", "--output", metavar="REPORT.html", type=Path, help="write the page here")


def run(args: argparse.Namespace) -> None:
    with progress("reading") as stage, warnings.catch_warnings(record=True, action="always") as warned:
        saved = SavedFile.open(args.model)
        source = saved.source() if saved else formats.read(args.model)
        precision = args.precision or (saved.precision if saved else None)
        session = WatchedSession(
            args.threads, options.bounds_of(args), args.strict, precision, operators=args.operators
        )
        session.timing_seconds, session.keeps_passes = (_TIMING_SECONDS, True) if args.output else (None, False)
        if saved:
            saved.require_operators(session)
        model = session.model(source, args.model)
        stage("compiling and timing" if args.output else "compiling")
        inputs = trial.trial_inputs(model, args)
        parts, results = list[Inspection](), {}
        if inputs is not None:
            parts, result = session.watch(partial(trial.try_call, model, inputs, args.inputs))
            results = outputs.name_outputs(result, outputs_of(model))
    reasons = [str(warning.message) for warning in warned or ()]
    fallbacks = [next((text for text in reasons if kind in text), kind) for kind in model.stats.fallback_ops]
    if inputs is None:
        fallbacks = [f"{kind} is not supported" for kind in unknown_operators(source.graph.walk(), session.operators)]
    tallies = model.stats.custom_ops
    findings = Findings(
        Path(args.model).name,
        f"{session.target.level} on {session.threads} thread{'s' * (session.threads > 1)}",
        _describe(inputs_of(model), inputs or {}),
        _describe(outputs_of(model), results),
        fallbacks,
        parts,
        f"not compiled, since {trial.NO_SHAPES}" if inputs is None else "",
        [f"{name}: {format_duration(x.seconds / x.calls)} for each call" for name, x in tallies.items() if x.calls],
    )
    print("\n".join(findings.summary()))
    if args.output:
        with outputs.output_file(args.output) as file:
            file.write(page.render(findings))


def _describe(ports: Sequence[formats.Port], values: dict[str, Any]) -> list[str]:
    """What the model declares, and what this call had where that says more."""
    lines = {port.name: describe_port(port) for port in ports if port.name in values or not values}
    declared = {port.name for port in ports if port.shape is not None}
    for name, value in values.items():
        actual = outputs.describe(name, value)
        is_dynamic = name in declared and actual != lines[name]
        lines[name] = f"{lines[name]}, here {list(np.shape(value))}" if is_dynamic else actual
    return list(lines.values())
