"""Special functions, transforms, small algebra and integer division, as speed over eager PyTorch's.

python benchmarks/numerics.py [NAME...]
"""

from __future__ import annotations

import statistics
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fft, linalg, rand, randn, special

import fuseline

MANY = 10**6
SETTLE_SECONDS = 0.1  # Lets the other engine's threads stop spinning.


def signal(*shape: int) -> torch.Tensor:
    return randn(shape, dtype=torch.complex64)


def definite(count: int, size: int) -> torch.Tensor:
    a = randn(count, size, size)
    return a @ a.mT / size + torch.eye(size)


def integers(limit: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.randint(1, limit, (MANY,), dtype=dtype)


CASES: dict[str, tuple[Any, ...]] = {
    **{name: (getattr(special, name), randn(MANY)) for name in ("erfc", "erfcx", "ndtr", "log_ndtr", "i0", "i1e")},
    **{name: (getattr(special, name), rand(MANY)) for name in ("erfinv", "ndtri", "gammaln", "digamma")},
    **{f"{name}_float64": (getattr(special, name), rand(MANY).double()) for name in ("erfc", "erfinv", "gammaln")},
    "gammaln_negative": (special.gammaln, randn(MANY)),
    "trigamma": (partial(special.polygamma, 1), rand(MANY)),
    "fft_rows": (fft.fft, signal(256, 1024)),
    "fft_alone": (fft.fft, signal(4096)),
    "fft_short_prime": (fft.fft, signal(1024, 97)),
    "fft_prime": (fft.fft, signal(64, 1009)),
    "fft_3d": (fft.fftn, signal(64, 64, 64)),
    "rfft_rows": (fft.rfft, randn(256, 1000)),
    "rfft_long": (fft.rfft, randn(2**18)),
    "irfft_long": (fft.irfft, signal(2**17 + 1)),
    "rfft_2d": (fft.rfft2, randn(4, 256, 256)),
    "cdist": (torch.cdist, randn(1000, 64), randn(1000, 64)),
    "cdist_manhattan": (partial(torch.cdist, p=1), randn(1000, 64), randn(1000, 64)),
    "pdist": (torch.pdist, randn(1000, 64)),
    "det_3": (linalg.det, randn(10_000, 3, 3)),
    "solve_6": (linalg.solve, definite(1000, 6), randn(1000, 6, 1)),
    "solve_32": (linalg.solve, definite(100, 32), randn(100, 32, 1)),
    "solve_512": (linalg.solve, definite(1, 512), randn(1, 512, 1)),
    "inv_256": (linalg.inv, definite(1, 256)),
    "cholesky_8": (linalg.cholesky, definite(1000, 8)),
    "cholesky_256": (linalg.cholesky, definite(1, 256)),
    "triangular_256": (partial(linalg.solve_triangular, upper=False), definite(1, 256), randn(1, 256, 64)),
    "floor_divide": (torch.floor_divide, integers(MANY), integers(100)),
    "floor_divide_by_7": (lambda a: a // 7, integers(MANY)),
    "remainder_int32": (torch.remainder, integers(MANY, torch.int32), integers(100, torch.int32)),
    "remainder_62_bits": (torch.remainder, integers(2**62), integers(2**31)),
}


def seconds(call: Callable[[], object]) -> float:
    time.sleep(SETTLE_SECONDS)
    return statistics.median(timeit.repeat(call, number=1, repeat=30))


def speed(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> float:
    model = fuseline.compile(lambda *operands: function(*operands), inputs, strict=True)
    torch.testing.assert_close(model(*inputs), function(*inputs), rtol=1e-3, atol=1e-2)
    return statistics.median(seconds(partial(function, *inputs)) / seconds(partial(model, *inputs)) for _ in range(3))


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        print(f"{name:20} {speed(*CASES[name]):6.2f}x", flush=True)
