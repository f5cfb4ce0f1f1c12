"""`fuseline bench --profile`: a table of the kernels, slowest first."""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from fuseline.cli.support import trial
from fuseline.cli.support.progress import progress
from fuseline.cli.support.timing import format_duration
from fuseline.runtime.loading import read_source, runner_for
from fuseline.runtime.model import model_of
from fuseline.runtime.session import Session


def report(args: argparse.Namespace, inputs: Mapping[str, Any], precision: str | None) -> None:
    from fuseline.cpu.probes import CpuProbes
    from fuseline.inspect.profile import profile

    with progress("profiling"):
        session = Session(args.threads, strict=args.strict, precision=precision, operators=args.operators)
        # Not through the disk cache, since only a call that compiles can be watched.
        model = model_of(runner_for(read_source(args.model), session))
        parts, _ = trial.watch_call(
            model, inputs, args.inputs, lambda tracer, arrays, _: profile(tracer, session, arrays, args.seconds / 2)
        )
        peak = CpuProbes(session.target).peak_flops(session.threads)
    alike = defaultdict(list)
    for kernel in (kernel for part in parts for kernel in part):
        alike[kernel.sources, kernel.shape, kernel.flops, kernel.in_bytes].append(kernel.seconds)
    total = sum(map(sum, alike.values()))
    print(f"\npeak    {peak / 1e9:.0f} GFLOP/s")
    print(f"{'time':>10} {'share':>6} {'count':>6} {'GFLOP/s':>8} {'of peak':>8}  {'result':22} source operators")
    for (sources, shape, flops, in_bytes), times in sorted(alike.items(), key=lambda row: -sum(row[1])):
        seconds = sum(times)
        speed = f"{flops * len(times) / seconds / 1e9:8.1f}" if flops else ""
        speed += f" {flops * len(times) / seconds / peak:8.0%}" if flops and not in_bytes else ""
        share, result = seconds / total if total else 0, "x".join(map(str, shape)) or "scalar"
        print(
            f"{format_duration(seconds):>10} {share:6.1%} {len(times):6} {speed:17}  {result:22} {', '.join(sources)}"
        )
