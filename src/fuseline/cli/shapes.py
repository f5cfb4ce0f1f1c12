"""Give every value its largest shape, and report the arena's size.

example:
  fuseline shapes model.pt --shape ids=batchxseq:int64 --max-batch 32 --max-seq 256
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fuseline.cli.support.inputs import listed
from fuseline.cli.support.progress import progress
from fuseline.errors import InputError
from fuseline.formats import Port
from fuseline.inspect.shapes import Report, infer_bounds
from fuseline.ir import registry
from fuseline.ir.dims import LARGEST_SIZE
from fuseline.ir.graph import Graph
from fuseline.ir.types import NATIVE_DTYPES
from fuseline.passes.bounds import STOP_LIST, Bound
from fuseline.runtime.loading import read_source

_DTYPES = {dtype.name: dtype for dtype in NATIVE_DTYPES}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, in any format that Fuseline reads")
    parser.add_argument(
        "--shape",
        metavar="NAME=SIZES",
        action="append",
        default=[],
        help="an input's shape, as x=batchx3x224x224 or ids=batchxseq:int64; or a named size's bound, as past=1024",
    )
    parser.add_argument("--max-batch", metavar="N", type=_bound, help="the largest batch")
    parser.add_argument("--max-seq", metavar="N", type=_bound, help="the longest sequence")
    parser.add_argument(
        "--stop-at", metavar="OP", action="append", default=[], help="an operator not to infer past, as aten::repeat"
    )
    parser.add_argument("--json", action="store_true", help="print an object keyed by value name")


def _bound(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < LARGEST_SIZE:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0 that a size can be")
    return int(text)


def run(args: argparse.Namespace) -> None:
    with progress("reading") as stage:
        source = read_source(args.model)
        stage("working out shapes")
        ports, bounds = _declare(args.shape, source.inputs)
        bounds |= {name: size for name, size in (("batch", args.max_batch), ("seq", args.max_seq)) if size}
        stop_at = {*STOP_LIST, *(kind for name in args.stop_at for kind in _operators_called(name, source.graph))}
        report = infer_bounds(replace(source, inputs=ports), bounds, stop_at)
    if args.json:
        entries = [f"  {json.dumps(name)}: {json.dumps(_entry(bound))}" for name, bound in report.values.items()]
        print("{", ",\n".join(entries), "}", sep="\n")
    else:
        _print_table(report)
    print(*_summary(report), sep="\n", file=sys.stderr if args.json else sys.stdout)


def _declare(specs: Sequence[str], inputs: Sequence[Port]) -> tuple[tuple[Port, ...], dict[str, int]]:
    ports, sizes = {port.name: port for port in inputs}, {}
    for spec in specs:
        name, equals, text = spec.rpartition("=")
        name = name if equals or len(inputs) != 1 else inputs[0].name
        if name in ports:
            ports[name] = _with_shape(ports[name], text)
        elif name and text.isdecimal() and 0 < int(text) < LARGEST_SIZE:
            sizes[name] = int(text)
        else:
            raise InputError(f"--shape {spec} fits nothing: the model takes {listed(inputs)}")
    names = dict.fromkeys(size for port in ports.values() for size in port.shape or () if isinstance(size, str))
    for name in sizes.keys() - names:
        named = f", with the named sizes {', '.join(names)}" if names else ""
        raise InputError(f"--shape {name}={sizes[name]} fits nothing: the model takes {listed(inputs)}{named}")
    return tuple(ports.values()), sizes


def _with_shape(port: Port, spec: str) -> Port:
    text, _, dtype = spec.partition(":")
    words = re.split("," if "," in text else "x", text) if text else []
    if not all(word.isdecimal() or word.isidentifier() for word in words):
        raise InputError(f"--shape takes sizes or names, such as {port.name}=batchx3x224x224, not '{spec}'")
    if dtype and dtype not in _DTYPES:
        raise InputError(f"--shape {port.name}={spec}: '{dtype}' is not one of {', '.join(sorted(_DTYPES))}")
    shape = tuple(int(word) if word.isdecimal() else word for word in words)
    stated = shape if port.shape is None else port.shape
    if len(stated) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(stated, shape, strict=True)):
        takes = ", ".join("?" if size is None else str(size) for size in stated)
        raise InputError(f"--shape {port.name}={spec} does not fit the shape that the model states, ({takes})")
    return replace(port, dtype=_DTYPES.get(dtype, port.dtype), shape=shape)


def _operators_called(name: str, graph: Graph) -> set[str]:
    """The domain may be left out."""
    kinds = {node.kind for node in graph.walk() if name in (node.kind, node.kind.rpartition("::")[2])}
    if not kinds and not any(registry.find(f"{domain}{name}") for domain in ("", "onnx::", "aten::", "caffe2::")):
        raise InputError(f"--stop-at {name}: there is no such operator. Write one as in aten::repeat or onnx::Tile")
    return kinds


def _entry(bound: Bound) -> dict[str, Any]:
    entry = {"kind": bound.kind, "dtype": None if bound.dtype is None else bound.dtype.name, "shape": bound.shape}
    return entry | {"reason": bound.reason} if bound.reason else entry


def _print_table(report: Report) -> None:
    rows = [("value", "kind", "dtype", "largest shape")]
    for name, bound in report.values.items():
        shape = "?" if bound.shape is None else f"({', '.join(map(str, bound.shape))})"
        rows.append((name, bound.kind, "?" if bound.dtype is None else bound.dtype.name, shape))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print()


def _summary(report: Report) -> list[str]:
    reasons = Counter(bound.reason for bound in report.values.values() if bound.reason)
    lines = [f"{count} unknown: {reason}" for reason, count in reasons.items()]
    if any(reason.startswith("input") for reason in reasons):
        lines.append("Declare inputs with --shape, and bound them with --max-batch, --max-seq or --shape NAME=N.")
    if report.arena_bytes is None:
        return [*lines, f"arena: unknown, since the largest call cannot be compiled: {report.obstacle}"]
    scope = ", for the values that are known" if reasons else ""
    return [*lines, f"arena: {report.arena_bytes:,} bytes ({report.arena_bytes / 2**20:.1f} MiB){scope}"]
