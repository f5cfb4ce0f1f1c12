"""Compile a model, and save it as a .fsl file that starts at once.

The file holds the code for one call, whose inputs are made up unless they are given. That code serves every size that
the model declares dynamic, or that --max-batch or --max-seq bounds.

example:
  fuseline compile model.onnx -o model.fsl --max-batch 32 --max-seq 512
"""

from __future__ import annotations

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import fuseline
from fuseline import files
from fuseline.cli.support import options, trial
from fuseline.cli.support.progress import progress
from fuseline.errors import FuselineError
from fuseline.formats.program import ModuleSource
from fuseline.runtime.model import inputs_of, session_of, source_of, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_call(parser)
    options.add_shape(parser)
    options.add_bounds(parser)
    parser.add_argument("-o", "--output", metavar="OUT.fsl", type=Path, required=True, help="the file to write")


def run(args: argparse.Namespace) -> None:
    settings = args.threads, options.bounds_of(args) or None, args.strict
    with progress("reading") as stage:
        model = fuseline.load(args.model, *settings, precision=args.precision, operators=args.operators)
        stage("compiling")
        if (inputs := trial.trial_inputs(model, args)) is not None:
            for _ in range(2):  # A module that keeps state may take another path once it has some.
                trial.try_call(model, inputs, args.inputs)
            with suppress(FuselineError):  # Not every model takes a larger batch in just this way.
                model(**_with_batch_of_two(model, inputs))
        stage("writing")
        source = source_of(model)
        if isinstance(source, ModuleSource):  # The calls above must leave no mark on its state.
            source = source_of(fuseline.load(args.model, *settings, operators=args.operators))
        with files.writing(args.output) as stream:
            write(model, stream, source)
    versions = session_of(model).code.everything()
    code = f"code for {session_of(model).target.level}" if versions else f"no code, since {trial.NO_SHAPES}"
    code = "no code, since it calls custom operators" if inputs is not None and not versions else code
    print(f"wrote {args.output}: {args.output.stat().st_size / 1e6:.1f} MB, with {code}")


def _with_batch_of_two(model: fuseline.Model, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs with a dynamic batch of 1 doubled. A size of 1 can broadcast, so its code may fit no other size."""
    larger = dict(inputs)
    for port in inputs_of(model):
        value = inputs.get(port.name)
        is_dynamic = not isinstance(port.shape[0], int) if port.shape else "batch" in session_of(model).bounds
        if is_dynamic and isinstance(value, np.ndarray) and value.shape[:1] == (1,):
            larger[port.name] = np.concatenate([value, value])
    return larger
