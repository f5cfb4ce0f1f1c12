"""`fuseline bench --profile`: a table of the kernels, slowest first."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

from fuseline.cli.report.findings import printable
from fuseline.cli.support import trial
from fuseline.cli.support.progress import progress
from fuseline.cli.support.timing import format_duration
from fuseline.runtime.loading import read_source
from fuseline.runtime.session import Session

_WIDEST = 72  # A longer cell pushes the rest of its own row along.


def report(args: argparse.Namespace, inputs: Mapping[str, Any], timed: Session) -> None:
    """With the options of the model that was `timed`, some of which a saved file may have set."""
    from fuseline.cpu.probes import CpuProbes
    from fuseline.inspect.layers import abbreviate
    from fuseline.inspect.watching import WatchedSession

    with progress("profiling"):
        session = WatchedSession(timed.threads, timed.bounds, timed.strict, timed.precision, operators=args.operators)
        session.timing_seconds = args.seconds / 2
        model = session.model(read_source(args.model), args.model)
        parts, _ = session.watch(partial(trial.try_call, model, inputs, args.inputs))
        peak = CpuProbes(session.target).peak_flops(session.threads)
    alike = defaultdict(list)
    for kernel in (kernel for part in parts for kernel in part.kernels):
        alike[kernel.sources, kernel.shape, kernel.flops, kernel.work.in_bytes].append(kernel)
    times = {key: sum(kernel.seconds or 0 for kernel in kernels) for key, kernels in alike.items()}
    total = sum(times.values())
    rows = [["time", "share", "count", "GFLOP/s", "of peak", "result", "layers", "source operators"]]
    for key in sorted(alike, key=lambda key: -times[key]):
        (sources, shape, flops, in_bytes), seconds, count = key, times[key], len(alike[key])
        speed = flops * count / seconds if seconds else 0
        rows.append(
            [
                format_duration(seconds),
                f"{seconds / (total or 1):.1%}",
                str(count),
                f"{speed / 1e9:.1f}" if speed else "",
                f"{speed / peak:.0%}" if speed and not in_bytes else "",
                "x".join(map(str, shape)) or "scalar",
                printable(abbreviate(kernel.layer for kernel in alike[key])),
                printable(", ".join(sources)),
            ]
        )
    print(f"\npeak    {peak / 1e9:.0f} GFLOP/s")
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    for row in rows:
        figures, words = map(str.rjust, row[:5], widths), map(str.ljust, row[5:], widths[5:])
        print("  ".join((*figures, *words)).rstrip())
