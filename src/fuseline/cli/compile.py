"""Compile a model into a .fsl file that starts at once, or into a C library.

The file holds the code for one call, whose inputs are made up unless they are given. That code serves every size that
the model declares dynamic, or that --max-batch or --max-seq bounds.

An output called NAME.o is an object file with the weights inside, and NAME.h is written beside it. It needs only the C
library. There a name in --shape is a dynamic size too, and an input that is not a tensor is compiled in.

example:
  fuseline compile model.onnx -o model.fsl --max-batch 32 --max-seq 512
  fuseline compile net.pt -o net.o --shape x=batchx3x224x224 --target aarch64-linux
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import fuseline
from fuseline import files
from fuseline.cli.support import options, trial
from fuseline.cli.support.inputs import read_inputs
from fuseline.cli.support.progress import progress
from fuseline.cli.support.samples import make_inputs
from fuseline.errors import FuselineError
from fuseline.formats import Port
from fuseline.formats.program import ModuleSource
from fuseline.runtime.model import inputs_of, ports_of, session_of, source_of, write
from fuseline.target import TARGETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_call(parser)
    options.add_shape(parser)
    options.add_bounds(parser)
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, required=True, help="NAME.fsl, or NAME.o for C")
    parser.add_argument(
        "--target", choices=TARGETS, help="for C: one level, or a platform (default: every level of this machine's)"
    )


def run(args: argparse.Namespace) -> None:
    if args.output.suffix == ".o":
        _write_library(args)
    elif args.target:
        raise FuselineError("--target is for a C library, whose file is called NAME.o. A .fsl file runs on any CPU")
    else:
        _write_saved_model(args)


def _write_library(args: argparse.Namespace) -> None:
    from fuseline.embed import write_library
    from fuseline.embed.header import library_name
    from fuseline.embed.operators import load_for_library

    library_name(args.output)  # Before the model is read, which may take a while.
    bounds = options.bounds_of(args)
    with progress("reading") as stage:
        model = load_for_library(
            args.model, args.operators, threads=args.threads, bounds=bounds or None, precision=args.precision
        )
        stage("compiling")
        ports = ports_of(model)
        given = read_inputs(args.inputs, inputs_of(model))
        specs, dynamic = options.named_shapes(args.shape, ports, given, bounds)
        specs += _traced_shapes(args.model, ports, {*given, *dynamic})
        # One that is no tensor of numbers need not be made up: it is among the reasons for refusing the model.
        ports = [x for x in ports if x.name in given or x.containers in ((), ("optional",))]
        inputs = make_inputs(ports, specs, given) if specs or given else trial.samples_within(ports, bounds)
        with trial.blaming_samples(args.inputs):
            levels, warnings = write_library(model, args.output, inputs, dynamic, args.target)
    for warning in warnings:
        print(f"fuseline: {warning}. Choose the value with --shape", file=sys.stderr)
    written = f"{args.output} and {args.output.with_suffix('.h')}"
    print(f"wrote {written}: {args.output.stat().st_size / 1e6:.1f} MB, with code for {', '.join(levels)}")


def _traced_shapes(path: str, ports: Sequence[Port], known: Collection[str]) -> list[str]:
    """A `--shape` for each input that is not `known`, from the call that a TorchScript file was traced with."""
    from fuseline.formats.torchscript.reader import traced_input_types

    if all(port.shape is not None or port.name in known for port in ports):
        return []
    with open(os.path.expanduser(path), "rb") as file:
        pairs = zip(ports, traced_input_types(file), strict=False)
    return [f"{port.name}={'x'.join(map(str, x.shape or ()))}:{x.dtype}" for port, x in pairs if port.name not in known]


def _write_saved_model(args: argparse.Namespace) -> None:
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
