"""Every entry of PyTorch's OpInfo that Fuseline accepts, at a realistic size, as Fuseline's speed over eager PyTorch's.

    python benchmarks/opinfo_speed.py [NAME...]

A name is OpInfo's, such as nn.functional.conv2d, or a pattern such as 'fft.*'. `opinfo_sizes.py` makes the calls. Where
eager's result is only a view, both engines copy it. Each figure comes from a few calls, so time an entry again before
trusting it. The exit status is 1 if an entry is wrong or fails.
"""

from __future__ import annotations

import argparse
import fnmatch
import gc
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from engines import median_seconds
from opinfo_sizes import Arguments, sized_call, tensors_in
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import fuseline
from fuseline.errors import UnsupportedError

REFUSED = Path(__file__).parent.parent / "tests" / "aten" / "refused"
REFUSED_LISTS = {torch.float32: "compiled.txt", torch.int64: "int64.txt", torch.complex64: "complex64.txt"}
# What tests/aten/test_opinfo.py leaves out too: their results cannot be compared, or they need a GPU.
NOT_COUNTED = re.compile(
    "rand|bernoulli|multinomial|^normal|uniform|^exponential|cauchy|geometric|log_normal|dropout|rrelu|lowrank"
    "|fractional|empty|resize|as_strided|sparse|attention|jiterator"
)
SLOW, TOLERANCE = 0.5, 1e-3
ROUNDS, ROUND_SECONDS = 2, 0.01
SETTLE_SECONDS = 0.02  # Lets eager's threads stop spinning. Fuseline's stop within a millisecond.


@dataclass(frozen=True)
class Outcome:
    verdict: str  # "timed", "not sized", "refused", "wrong" or "failed".
    remark: str = ""  # The operands, or what went wrong.
    eager: float = 0.0
    ours: float = 0.0

    @property
    def speed(self) -> float:
        return self.eager / self.ours


def accepted() -> dict[str, tuple[Any, torch.dtype]]:
    """Each entry, in the first dtype that it supports."""
    refused = {dtype: (REFUSED / name).read_text().split() for dtype, name in REFUSED_LISTS.items()}
    entries = {}
    for op in op_db:
        dtype = next((dtype for dtype in refused if dtype in op.supported_dtypes("cpu")), None)
        if dtype and op.full_name not in refused[dtype] and not NOT_COUNTED.search(op.full_name):
            entries[op.full_name] = op, dtype
    return entries


ENTRIES = accepted()


def binder(op: Any, arguments: Arguments) -> Callable[..., Any]:
    """From tensors to the call with those in it, so that eager is not timed putting them in their places."""
    leaves, structure = pytree.tree_flatten(arguments)

    def bind(*inputs: Tensor) -> Callable[[], Any]:
        pending = iter(inputs)
        args, kwargs = structure.unflatten([next(pending) if isinstance(x, Tensor) else x for x in leaves])
        return partial(op.op, *args, **kwargs)

    return bind


def copying(call: Callable[[], Any]) -> Callable[[], list[Tensor]]:
    return lambda: [x.clone(memory_format=torch.contiguous_format) for x in tensors_in(call())]


def check(actual: Any, expected: Any) -> None:
    """A sum's error follows its terms, so a result near zero is held to the size of a typical one."""
    for ours, theirs in zip(tensors_in(actual), tensors_in(expected), strict=True):
        if theirs.is_floating_point() or theirs.is_complex():
            some = theirs.flatten()[:: 1 + theirs.numel() // 997].abs()
            typical = float(some[some.isfinite() & (some > 0)].median().nan_to_num())
            torch.testing.assert_close(ours, theirs, rtol=TOLERANCE, atol=TOLERANCE * typical, equal_nan=True)
        else:
            torch.testing.assert_close(ours, theirs)


def race(op: Any, arguments: Arguments) -> Outcome:
    inputs, bind = tensors_in(arguments), binder(op, arguments)
    copies = [x.clone() for x in inputs]  # An entry may write to its operands.
    expected = bind(*copies)()
    memory = {x.untyped_storage().data_ptr() for x in copies}
    is_view = any(x.untyped_storage().data_ptr() in memory for x in tensors_in(expected))
    bound = (lambda *tensors: copying(bind(*tensors))) if is_view else bind
    model = fuseline.compile(lambda *tensors: bound(*tensors)(), tuple(inputs), strict=True)
    eager, ours = bound(*copies), partial(model, *inputs)
    actual = ours()
    try:
        check(actual, expected)
    except (AssertionError, ValueError) as error:
        return Outcome("wrong", one_line(error))
    eager_times, our_times = [], []
    for _ in range(ROUNDS):
        eager_times.append(median_seconds(eager, ROUND_SECONDS))
        time.sleep(SETTLE_SECONDS)
        our_times.append(median_seconds(ours, ROUND_SECONDS))
    shapes = ", ".join("\N{MULTIPLICATION SIGN}".join(map(str, x.shape)) or "scalar" for x in inputs[:3]) or "none"
    return Outcome("timed", shapes + " (a view, copied)" * is_view, min(eager_times), min(our_times))


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def measure(name: str) -> Outcome:
    op, dtype = ENTRIES[name]
    verdict = "not sized"
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        try:
            if (arguments := sized_call(op, dtype)) is None:
                return Outcome(verdict, "no sample is valid when it has grown")
            verdict = "failed"
            return race(op, arguments)
        except UnsupportedError as error:
            return Outcome("refused", one_line(error))
        except Exception as error:
            return Outcome(verdict, one_line(error))


def sweep(names: list[str], patience: float) -> Iterator[tuple[str, Outcome]]:
    """The entries run in another process, which is replaced when one of them crashes it or runs away."""
    pending = names[::-1]
    while pending:
        with multiprocessing.Pool(1, gc.freeze) as pool:
            while pending:
                name = pending.pop()
                try:
                    yield name, pool.apply_async(measure, [name]).get(patience)
                except multiprocessing.TimeoutError:
                    yield name, Outcome("failed", f"crashed, or took over {patience:g} s")
                    break


def report(outcomes: dict[str, Outcome]) -> None:
    timed = {name: x for name, x in outcomes.items() if x.verdict == "timed"}
    for verdict in "not sized", "refused", "wrong", "failed":
        if names := [name for name, x in outcomes.items() if x.verdict == verdict]:
            print(f"\n{verdict.capitalize()} ({len(names)}): {', '.join(names)}")
    if not timed:
        return
    mean = statistics.geometric_mean(x.speed for x in timed.values())
    slow = sorted((name for name in timed if timed[name].speed < SLOW), key=lambda name: timed[name].speed)
    print(f"\n{len(timed)} of {len(outcomes)} entries were timed. The geometric mean of their speeds is {mean:.2f}.")
    print(f"Under {SLOW} of eager's speed: {len(slow)}.\n")
    if slow:
        print("| Entry | Operands | Eager's ms | Fuseline's ms | Speed |\n|---|---|---|---|---|")
    for name in slow:
        x = timed[name]
        print(f"| `{name}` | {x.remark} | {x.eager * 1e3:.3g} | {x.ours * 1e3:.3g} | {x.speed:.2g} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=["*"], help="default: every entry")
    parser.add_argument("--patience", metavar="S", type=float, default=10.0, help="for one entry (default: 10)")
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.names if not fnmatch.filter(ENTRIES, pattern)]:
        parser.error(f"no entry that Fuseline accepts is named {', '.join(unknown)}")
    names = [name for name in ENTRIES if any(fnmatch.fnmatch(name, pattern) for pattern in args.names)]
    outcomes = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["FUSELINE_CACHE_DIR"] = cache
        for name, outcome in sweep(names, args.patience):
            outcomes[name] = outcome
            figure = f"{outcome.speed:.2f}x" if outcome.verdict == "timed" else outcome.verdict
            print(f"{name:48} {figure:>9}  {outcome.remark}", flush=True)
    report(outcomes)
    return 1 if any(x.verdict in ("wrong", "failed") for x in outcomes.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
