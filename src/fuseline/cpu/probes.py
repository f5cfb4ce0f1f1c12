"""Measuring this CPU: how fast its cycle counter ticks, and how fast it can multiply and add."""

from __future__ import annotations

import ctypes
import functools
import time

import numpy as np

from fuseline.codegen import linker, memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER
from fuseline.cpu.launch.pool import shared_pool
from fuseline.ir.types import FLOAT32, INT64
from fuseline.target import LINE, Target, host_target

_CHAINS = 12  # Enough independent sums to keep every multiply-add unit busy.
_ROUNDS = 2_000_000
_TRIALS = 100  # Long enough for a virtual machine to have all its cores at some point.


@functools.cache
def tick_seconds() -> float:
    """How long a tick of the cycle counter is."""
    probes = CpuProbes(host_target())
    probes.ticks()
    start, first = time.perf_counter(), probes.ticks()
    time.sleep(0.01)
    return (time.perf_counter() - start) / max(probes.ticks() - first, 1)


class CpuProbes:
    def __init__(self, target: Target) -> None:
        self._lanes, module = target.lanes, Module(target)
        code = Code(module, [], INT64)
        code.finish(code.call("llvm.readcyclecounter", INT64))
        code.define("ticks")
        code = Code(module, [POINTER, INT64, INT64, POINTER])  # A kernel, whose unit is one round.
        _, begin, end, scratch = code.parameters
        factor = memory.load(scratch, FLOAT32)
        sums = [code.variable(chain, FLOAT32, target.lanes) for chain in range(_CHAINS)]
        with code.loop(begin, end):
            for total in sums:
                total.set(code.fma(total.get(), factor, 1))
        result = sum((total.get() for total in sums[1:]), sums[0].get())
        memory.store(memory.offset(scratch, LINE), result)
        code.define("spin")
        self._library = linker.Library(linker.assemble(module), ("ticks", "spin"))

    def ticks(self) -> int:
        return int(ctypes.CFUNCTYPE(ctypes.c_int64)(self._library["ticks"])())

    def peak_flops(self, threads: int) -> float:
        """Floating-point operations a second, in the best of many trials."""
        pool, scratch = shared_pool(threads), np.full((threads, 4 * LINE), 0.5, FLOAT32)
        dispatch = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(pool.dispatch)
        seconds = []
        for _ in range(_TRIALS):
            start = time.perf_counter()
            dispatch(
                pool.address,
                self._library["spin"],
                0,
                _ROUNDS * threads,
                threads,
                scratch.ctypes.data,
                scratch.strides[0],
            )
            seconds.append(time.perf_counter() - start)
        return 2 * _CHAINS * self._lanes * _ROUNDS * threads / min(seconds)
