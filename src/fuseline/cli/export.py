"""Write a model as ONNX, with the sizes that you name left dynamic.

example:
  fuseline export model.pt -o model.onnx --shape x=batchx3x224x224
  fuseline export vad.pt -o vad.onnx --opset 17 --shape x=batchx512 sr=16000
"""

from __future__ import annotations

import argparse
from pathlib import Path

import fuseline
from fuseline.cli.support import options
from fuseline.cli.support.inputs import read_inputs
from fuseline.cli.support.progress import progress
from fuseline.cli.support.samples import make_inputs
from fuseline.export.examples import declared_dynamic
from fuseline.runtime.model import inputs_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("inputs", metavar="INPUT", nargs="*", help="an example: NAME=FILE.npy, NAME=VALUE or FILE.npz")
    parser.add_argument("-o", "--output", metavar="OUT.onnx", type=Path, required=True, help="the file to write")
    parser.add_argument("--opset", metavar="N", type=int, help="from 9 to the newest (default: 18)")
    shape_help = "an input's shape, in which a name is a dynamic size; write boxes,4 if a name holds an x"
    options.add_shape(parser, "NAME=batchx3x224x224[:DTYPE]", shape_help)


def run(args: argparse.Namespace) -> None:
    with progress("reading") as stage:
        model = fuseline.load(args.model)
        stage("exporting")
        _export(model, args)


def _export(model: fuseline.Model, args: argparse.Namespace) -> None:
    ports = inputs_of(model)
    given = read_inputs(args.inputs, ports)
    specs, named = options.named_shapes(args.shape, ports, given, {})
    dynamic = declared_dynamic(ports) | named
    model.export_onnx(args.output, make_inputs(ports, specs, given), args.opset, dynamic)
