"""Measuring this CPU: how fast its cycle counter ticks, and how fast it can multiply and add."""

from __future__ import annotations

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

from fuseline.cpu import linker
from fuseline.cpu.builder import Code, Module
from fuseline.ir.types import FLOAT32, INT64
from fuseline.target import Target

_CHAINS = 12  # Enough independent sums to keep every multiply-add unit busy.
_ROUNDS = 2_000_000


class Gauges:
    def __init__(self, target: Target) -> None:
        self._lanes, module = target.lanes, Module(target)
        code = Code(module, [], INT64)
        code.finish(code.call("llvm.readcyclecounter", INT64))
        code.define("ticks")
        code = Code(module, [FLOAT32], FLOAT32)
        sums = [code.variable(chain, FLOAT32, target.lanes) for chain in range(_CHAINS)]
        with code.loop(0, _ROUNDS):
            for total in sums:
                total.set(code.fma(total.get(), code.parameters[0], code.parameters[0]))
        result = sum((total.get() for total in sums[1:]), sums[0].get())
        code.finish(sum((code.extract(result, lane) for lane in range(target.lanes)), 0))
        code.define("spin")
        self._library = linker.Library(linker.assemble(module), ("ticks", "spin"))

    def ticks(self) -> int:
        return int(ctypes.CFUNCTYPE(ctypes.c_int64)(self._library["ticks"])())

    def peak_flops(self, threads: int) -> float:
        """Floating-point operations a second, in the best of a few trials."""
        spin = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(self._library["spin"])
        seconds = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(10):
                start = time.perf_counter()
                list(pool.map(spin, [0.5] * threads))
                seconds.append(time.perf_counter() - start)
        return 2 * _CHAINS * self._lanes * _ROUNDS * threads / min(seconds)
