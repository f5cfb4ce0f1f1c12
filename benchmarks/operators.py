"""Single operators at ordinary sizes, as Fuseline's speed over eager PyTorch's.

    python benchmarks/operators.py [NAME...]

A model is only as fast as its slowest operator. The exit status is 1 if one is wrong, or is below 0.8 of eager's speed.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from engines import median_seconds
from torch import nn, randn

import fuseline

FLOOR = 0.8
SETTLE_SECONDS = 0.1  # Lets the other engine's threads stop spinning.


def ids(high: int, *shape: int) -> torch.Tensor:
    return torch.randint(high, shape)


torch.manual_seed(0)
OPERATORS: dict[str, tuple[Any, ...]] = {
    "erfc": (torch.erfc, randn(10**6)),
    "ndtr": (torch.special.ndtr, randn(10**6)),
    "lgamma": (torch.lgamma, randn(10**6).abs() + 0.1),
    "erfinv": (torch.erfinv, randn(10**6).tanh() * 0.99),
    "sin": (torch.sin, randn(10**6) * 100),
    "atan2": (torch.atan2, randn(10**6), randn(10**6)),
    "pow": (torch.pow, randn(10**6).abs(), randn(10**6)),
    "exp_float64": (torch.exp, randn(10**6).double()),
    "integer_division": (lambda a, b: a // b, ids(10**6, 10**6), ids(99, 10**6) + 1),
    "wide_softmax": (lambda x: x.softmax(1), randn(64, 32000)),
    "softmax_of_channels": (lambda x: x.softmax(1), randn(1, 21, 256, 256)),
    "argmax": (lambda x: x.argmax(), randn(4 * 10**6)),
    "column_sums": (lambda x: x.sum(0), randn(4096, 1024)),
    "cumsum": (lambda x: x.cumsum(1), randn(256, 4096)),
    "sort": (lambda x: x.sort().values, randn(200_000)),
    "sort_rows": (lambda x: x.sort().values, randn(1000, 256)),
    "top_50": (lambda x: x.topk(50).values, randn(8, 50_000)),
    "median": (lambda x: x.median(1).values, randn(1000, 501)),
    "unique": (lambda x: x.unique(), ids(1000, 200_000)),
    "nonzero": (lambda x: x.nonzero(), randn(1000, 1000) > 1),
    "masked_select": (lambda x: x[x > 0], randn(10**6)),
    "searchsorted": (torch.searchsorted, randn(10_000).sort().values, randn(100_000)),
    "index_add": (lambda x, i, rows: x.index_add(0, i, rows), randn(5000, 64), ids(5000, 50_000), randn(50_000, 64)),
    "gather": (lambda x, i: x.gather(1, i), randn(512, 2048), ids(2048, 512, 2048)),
    "fft_2d": (lambda x: torch.fft.irfft2(torch.fft.rfft2(x)), randn(4, 256, 256)),
    "stft": (lambda x, w: torch.stft(x, 400, 160, window=w, return_complex=True).abs(), randn(160_000), randn(400)),
    "matrix_vector": (torch.mv, randn(4096, 1024), randn(1024)),
    "matmul": (torch.mm, randn(512, 512), randn(512, 512)),
    "matmul_float64": (torch.mm, randn(512, 512).double(), randn(512, 512).double()),
    "small_bmm": (torch.bmm, randn(4096, 9, 9), randn(4096, 9, 9)),
    "cdist": (torch.cdist, randn(1000, 64), randn(1000, 64)),
    "solve": (torch.linalg.solve, randn(1000, 6, 6) + 9 * torch.eye(6), randn(1000, 6, 1)),
    "causal_attention": (lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), randn(1, 8, 2048, 64)),
    "conv_3d": (nn.Conv3d(16, 16, 3, padding=1), randn(1, 16, 32, 48, 48)),
    "dilated_conv_1d": (nn.Conv1d(64, 64, 7, dilation=9), randn(1, 64, 8000)),
    "transposed_conv": (nn.ConvTranspose2d(64, 32, 4, 2, 1), randn(1, 64, 64, 64)),
    "conv_by_an_input": (F.conv2d, randn(1, 64, 56, 56), randn(64, 64, 3, 3)),
    "bicubic": (lambda x: F.interpolate(x, (448, 448), mode="bicubic"), randn(1, 3, 300, 500)),
    "antialiased": (lambda x: F.interpolate(x, (224, 224), mode="bilinear", antialias=True), randn(1, 3, 720, 1280)),
    "grid_sample": (F.grid_sample, randn(1, 32, 128, 128), randn(1, 128, 128, 2).tanh()),
    "adaptive_pool": (nn.AdaptiveAvgPool2d(7), randn(8, 256, 30, 30)),
    "unfold": (nn.Unfold(3), randn(1, 32, 96, 96)),
    "fold": (nn.Fold(96, 3), randn(1, 288, 94 * 94)),
}


def seconds(call: Callable[[], Any]) -> float:
    time.sleep(SETTLE_SECONDS)
    return median_seconds(call, 0.15)


def speed(function: Callable[..., Any], *inputs: torch.Tensor) -> float:
    eager, compiled = partial(function, *inputs), partial(fuseline.compile(function, inputs, strict=True), *inputs)
    torch.testing.assert_close(compiled(), eager(), rtol=1e-3, atol=1e-3)
    return statistics.median(seconds(eager) / seconds(compiled) for _ in range(3))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(OPERATORS)}")
    names = parser.parse_args().names or list(OPERATORS)
    if unknown := [name for name in names if name not in OPERATORS]:
        parser.error(f"there is no operator {', '.join(unknown)}. --help lists them")
    speeds = dict.fromkeys(names, 0.0)
    for name in speeds:
        try:
            speeds[name] = speed(*OPERATORS[name])
            print(f"{name:20} {speeds[name]:6.2f}x", flush=True)
        except (AssertionError, fuseline.FuselineError) as error:
            print(f"{name:20} {' '.join(str(error).split()):.150}", flush=True)
    slow = [f"{name} {ratio:.2f}" for name, ratio in speeds.items() if ratio < FLOOR]
    print(f"{len(speeds) - len(slow)} of {len(speeds)} reach {FLOOR}x eager. Below it: {', '.join(slow) or 'none'}")
    if all(speeds.values()):
        print(f"The geometric mean is {statistics.geometric_mean(speeds.values()):.2f}")
    return 1 if slow else 0


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
