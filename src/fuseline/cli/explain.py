"""Show what a model compiles to: its kernels, fallbacks, guards and memory.

The model is called once, with inputs that are made up unless they are given. The page adds a picture of the fused
graph, the time of each kernel, the arena's use over time, and the IR after each pass.

example:
  fuseline explain model.onnx --shape input_ids=8x64 -o report.html
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fuseline import formats
from fuseline.cli.report import page
from fuseline.cli.report.findings import Findings, describe_port
from fuseline.cli.support import options, outputs, trial
from fuseline.cli.support.progress import progress
from fuseline.cli.support.timing import format_duration
from fuseline.inspect.inspection import Inspection, inspect
from fuseline.lower.evaluator import unknown_operators
from fuseline.prims.define import Array
from fuseline.runtime.function import Version
from fuseline.runtime.loading import runner_for
from fuseline.runtime.model import Model, inputs_of, model_of, outputs_of, session_of
from fuseline.runtime.session import Session
from fuseline.runtime.store.file import SavedFile
from fuseline.runtime.tracer import Tracer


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
        session = Session(args.threads, options.bounds_of(args), args.strict, precision, operators=args.operators)
        if saved:
            saved.require_operators(session)
        model = model_of(runner_for(source, session))  # Not through the disk cache: the call must compile.
        stage("compiling and timing" if args.output else "compiling")
        inputs = trial.trial_inputs(model, args)
        parts, results = ([], {}) if inputs is None else _watch(model, inputs, args)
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


def _watch(model: Model, inputs: dict[str, Any], args: argparse.Namespace) -> tuple[list[Inspection], dict[str, Array]]:
    """The native calls that a call compiles, and its outputs."""

    def look(tracer: Tracer, arrays: Sequence[Array], version: Version) -> Inspection:
        return inspect(tracer, session_of(model), arrays, version.key.signature.in_words(), bool(args.output))

    parts, result = trial.watch_call(model, inputs, args.inputs, look)
    return parts, outputs.name_outputs(result, outputs_of(model))


def _describe(ports: Sequence[formats.Port], values: dict[str, Any]) -> list[str]:
    """What the model declares, and what this call had where that says more."""
    lines = {port.name: describe_port(port) for port in ports if port.name in values or not values}
    declared = {port.name for port in ports if port.shape is not None}
    for name, value in values.items():
        actual = outputs.describe(name, value)
        is_dynamic = name in declared and actual != lines[name]
        lines[name] = f"{lines[name]}, here {list(np.shape(value))}" if is_dynamic else actual
    return list(lines.values())
