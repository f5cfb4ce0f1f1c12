"""Give every value its largest shape, and report the arena's size.

example:
  fuseline shapes model.pt --shape ids=batchxseq:int64 --max-batch 32 --max-seq 256
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fuseline.cli.support import options
from fuseline.cli.support.progress import progress
from fuseline.errors import InputError
from fuseline.formats import Port
from fuseline.inspect.shapes import Report, infer_bounds
from fuseline.ir import registry
from fuseline.ir.dims import LARGEST_SIZE
from fuseline.ir.graph import Graph
from fuseline.ir.largest import STOP_LIST
from fuseline.passes.bounds import Bound
from fuseline.runtime.loading import read_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    shape_help = "an input's shape, as x=batchx3x224x224 or ids=batchxseq:int64; or a named size's bound, as past=1024"
    options.add_shape(parser, "NAME=SIZES", shape_help)
    options.add_bounds(parser)
    parser.add_argument(
        "--stop-at", metavar="OP", action="append", default=[], help="an operator not to infer past, as aten::repeat"
    )
    parser.add_argument("--json", action="store_true", help="print an object keyed by value name")


def run(args: argparse.Namespace) -> None:
    with progress("reading") as stage:
        source = read_source(args.model)
        stage("working out shapes")
        ports, bounds = _declare(args.shape, source.inputs)
        bounds |= options.bounds_of(args)
        stop_at = {*STOP_LIST, *(kind for name in args.stop_at for kind in _operators_called(name, source.graph))}
        report = infer_bounds(replace(source, inputs=ports), bounds, stop_at)
    if args.json:
        entries = [f"  {json.dumps(name)}: {json.dumps(_entry(bound))}" for name, bound in report.values.items()]
        print("{", ",\n".join(entries), "}", sep="\n")
    else:
        _print_table(report)
    print(*_summary(report), sep="\n", file=sys.stderr if args.json else sys.stdout)


def _declare(specs: Sequence[str], inputs: Sequence[Port]) -> tuple[tuple[Port, ...], dict[str, int]]:
    """The inputs with the shapes that `specs` give them, and the bounds that `specs` give named sizes."""
    ports, bounds = {port.name: port for port in inputs}, {}
    for spec in specs:
        name, shape, dtype = options.parse_shape(spec, inputs, takes_names=True)
        if name in ports:
            _require_fit(spec, shape, ports[name].shape)
            ports[name] = replace(ports[name], dtype=dtype or ports[name].dtype, shape=shape)
        elif len(shape) == 1 and isinstance(shape[0], int) and 0 < shape[0] < LARGEST_SIZE:
            bounds[name] = shape[0]
        else:
            raise options.unknown_shape(spec, inputs)
    declared = tuple(ports.values())
    for name in bounds.keys() - options.size_names(declared):
        raise options.unknown_shape(f"{name}={bounds[name]}", declared)
    return declared, bounds


def _require_fit(spec: str, shape: Sequence[int | str], stated: Sequence[int | str | None] | None) -> None:
    if stated is None:
        return
    if len(stated) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(stated, shape, strict=True)):
        takes = ", ".join("?" if size is None else str(size) for size in stated)
        raise InputError(f"--shape {spec} does not fit the shape that the model states, ({takes})")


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
