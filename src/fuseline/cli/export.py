"""Write a model as ONNX, with the sizes that you name left dynamic.

example:
  fuseline export model.pt -o model.onnx --shape x=batchx3x224x224
  fuseline export vad.pt -o vad.onnx --opset 17 --shape x=batchx512 sr=16000
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

import fuseline
from fuseline.cli.support.inputs import read_inputs
from fuseline.cli.support.progress import progress
from fuseline.cli.support.samples import make_inputs
from fuseline.errors import InputError
from fuseline.export.examples import declared_dynamic
from fuseline.runtime.model import inputs_of

# Not 1, which broadcasts, and so would hide whether two sizes must be equal.
_BATCH, _OTHER_SIZE = 2, 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, in any format that Fuseline reads")
    parser.add_argument("inputs", metavar="INPUT", nargs="*", help="an example: NAME=FILE.npy, NAME=VALUE or FILE.npz")
    parser.add_argument("-o", "--output", metavar="OUT.onnx", type=Path, required=True, help="the file to write")
    parser.add_argument("--opset", metavar="N", type=int, help="from 9 to the newest (default: 18)")
    parser.add_argument(
        "--shape",
        metavar="NAME=batchx3x224x224[:DTYPE]",
        action="append",
        default=[],
        help="an input's shape, in which a name is a dynamic size; write boxes,4 if a name holds an x",
    )


def run(args: argparse.Namespace) -> None:
    with progress("reading") as stage:
        model = fuseline.load(args.model)
        stage("exporting")
        _export(model, args)


def _export(model: fuseline.Model, args: argparse.Namespace) -> None:
    given, specs = read_inputs(args.inputs, inputs_of(model)), []
    dynamic = declared_dynamic(inputs_of(model))
    samples: dict[str, int] = {}
    for spec in args.shape:
        name, sizes, dtype = _parse_shape(spec, inputs_of(model)[0].name if len(inputs_of(model)) == 1 else "")
        dynamic[name] = {axis: size for axis, size in enumerate(sizes) if not size.isdecimal()}
        for axis, size in dynamic[name].items():
            samples.setdefault(size, _OTHER_SIZE if axis and "batch" not in size else _BATCH)
        if name not in given:
            specs.append(f"{name}={'x'.join(str(samples.get(size, size)) for size in sizes)}{dtype}")
    model.export_onnx(args.output, make_inputs(inputs_of(model), specs, given), args.opset, dynamic)


def _parse_shape(spec: str, only_input: str) -> tuple[str, list[str], str]:
    name, _, text = spec.rpartition("=")
    text, colon, dtype = text.partition(":")
    sizes = re.split("," if "," in text else "x(?!_)", text) if text else []
    if not (name or only_input) or not all(re.fullmatch(r"\d+|[A-Za-z_]\w*", size) for size in sizes):
        raise InputError(f"--shape takes a name and sizes, such as x=batchx3x224x224, not '{spec}'")
    return name or only_input, sizes, colon + dtype
