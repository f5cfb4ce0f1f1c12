"""Run a model once, and print or save its outputs.

example:
  fuseline run model.onnx pixel_values=image.npy threshold=0.5 -o out.npz
"""

from __future__ import annotations

import argparse
import textwrap
from pathlib import Path

import numpy as np

import fuseline
from fuseline.cli.support import options, outputs
from fuseline.cli.support.inputs import read_inputs
from fuseline.cli.support.progress import progress
from fuseline.runtime.model import inputs_of, outputs_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_call(parser)
    parser.add_argument("-o", "--output", metavar="OUT.npz", type=Path, help="write the outputs here, in order")


def run(args: argparse.Namespace) -> None:
    with progress("compiling and running"):
        model = fuseline.load(
            args.model, args.threads, None, args.strict, precision=args.precision, operators=args.operators
        )
        results = outputs.name_outputs(model(**read_inputs(args.inputs, inputs_of(model))), outputs_of(model))
    if args.output:
        outputs.save(args.output, results)
    for name, array in results.items():
        print(outputs.describe(name, array))
        if not args.output:
            print(textwrap.indent(np.array2string(outputs.portable(array), precision=5, threshold=100), "  "))
