"""The process's one thread pool, itself generated code.

A job's units are dealt out in consecutive shares, so a thread meets the same rows from kernel to kernel. A thread that
finishes its share takes from the others, so a worker that is asleep or descheduled holds nobody up.
"""

from __future__ import annotations

import ctypes
import os
import threading

import numpy as np

from fuseline.cpu import linker, memory
from fuseline.cpu.builder import Code, Module
from fuseline.cpu.registers import POINTER, Register
from fuseline.ir.types import INT32, INT64
from fuseline.target import Target, generic_target, host_target

MOST_THREADS = 256

# The pool's words. What different threads write is kept a pair of cache lines apart.
_APART = 16
_BUSY, _NAP_LOCK = 0, 1
_STATE, _KERNEL, _ARGUMENTS, _UNITS, _THREADS, _SCRATCH, _SCRATCH_STRIDE = range(_APART, _APART + 7)
_RECORDS, _RECORD_WORDS = 2 * _APART, 2 * _APART
# A thread's words.
_NEXT_UNIT, _END_UNIT = 0, 1
_ASLEEP, _WAKE_LOCK, _POOL, _NUMBER = range(_APART, _APART + 4)
# The state is a job's serial number, whether workers may still join it, and how many are inside.
_INSIDE, _OPEN, _JOB = (1 << 16) - 1, 1 << 16, 1 << 17

_SPINS = 30_000  # About a millisecond.
_CLAIMS_PER_SHARE = 64


def _record(pool: Register, thread: Register) -> Register:
    return memory.offset(pool, thread * _RECORD_WORDS + _RECORDS, INT64)


def _word(record: Register, field: int) -> Register:
    return memory.offset(record, field, INT64)


def _relax(code: Code) -> None:
    if code.target.is_x86:
        code.call("llvm.x86.sse2.pause", None)
    else:
        code.statement("fence seq_cst")


def _define_work(module: Module) -> None:
    code = Code(module, [POINTER, INT64])
    pool, thread = code.parameters
    kernel, arguments, scratch = (memory.read_word(pool, field, POINTER) for field in (_KERNEL, _ARGUMENTS, _SCRATCH))
    units, threads, stride = (memory.read_word(pool, field) for field in (_UNITS, _THREADS, _SCRATCH_STRIDE))
    least = units / (threads * _CLAIMS_PER_SHARE) + 1
    with code.loop(thread, thread + threads) as turn:
        share = _record(pool, code.select(turn < threads, turn, turn - threads))
        end = memory.read_word(share, _END_UNIT)
        with code.forever():
            left = end - memory.atomic_load(_word(share, _NEXT_UNIT))
            code.leave_if(left <= 0)
            # Claims shrink as a share runs out: few calls, and little left for one thread to finish alone.
            claim = code.intrinsic("smax", left >> 2, least)
            begin = memory.atomic_update("add", _word(share, _NEXT_UNIT), claim)
            code.leave_if(begin >= end)
            stop = code.intrinsic("smin", begin + claim, end)
            code.call(kernel, None, arguments, begin, stop, memory.offset(scratch, thread * stride))
    code.define("work")


def _define_dispatch(module: Module) -> None:
    code = Code(module, [POINTER, POINTER, POINTER, INT64, INT64, POINTER, INT64])
    pool, kernel, arguments, units, wanted, scratch, stride = code.parameters
    threads, state = code.intrinsic("smin", wanted, units), _word(pool, _STATE)
    with code.when(threads > 1), code.when(memory.compare_and_swap(_word(pool, _BUSY), 0, 1)):
        with code.loop(0, threads) as thread:
            for field, share in (_NEXT_UNIT, thread), (_END_UNIT, thread + 1):
                memory.write_word(_record(pool, thread), field, units * share / code.intrinsic("smax", threads, 1))
        for field, value in enumerate((kernel, arguments, units, threads, scratch, stride), _KERNEL):
            memory.write_word(pool, field, value)
        memory.atomic_update("add", state, _JOB + _OPEN)
        with code.loop(1, threads) as thread:
            asleep = _word(_record(pool, thread), _ASLEEP)
            with code.when(memory.atomic_load(asleep).ne(0)), code.when(memory.atomic_update("xchg", asleep, 0).ne(0)):
                code.call("PyThread_release_lock", None, memory.read_word(_record(pool, thread), _WAKE_LOCK, POINTER))
        code.call("work", None, pool, 0)
        memory.atomic_update("and", state, ~_OPEN)
        with code.loop(0, 2**62) as spin:
            code.leave_if((memory.atomic_load(state) & _INSIDE).eq(0))
            _relax(code)
            with code.when(spin > _SPINS):  # The straggler may be waiting for this very core.
                lock = memory.read_word(pool, _NAP_LOCK, POINTER)
                code.call("PyThread_acquire_lock_timed", INT32, lock, 50, code.constant(0, INT32))
        memory.atomic_update("xchg", _word(pool, _BUSY), 0)
        code.finish()
    code.call(kernel, None, arguments, 0, units, scratch)
    code.define("dispatch")


def _define_worker(module: Module) -> None:
    code = Code(module, [POINTER])
    (record,) = code.parameters
    pool, thread = memory.read_word(record, _POOL, POINTER), memory.read_word(record, _NUMBER)
    state, asleep = _word(pool, _STATE), _word(record, _ASLEEP)
    seen, spins = code.variable(0), code.variable(_SPINS)

    def has_news() -> Register:
        return (memory.atomic_load(state) & -_JOB).ne(seen.get())

    with code.forever():
        with code.when(has_news()):
            joined = memory.atomic_update("add", state, 1)
            seen.set(joined & -_JOB)
            with code.when((joined & _OPEN).ne(0)), code.when(thread < memory.read_word(pool, _THREADS)):
                code.call("work", None, pool, thread)
                spins.set(0)
            memory.atomic_update("add", state, -1)
        _relax(code)
        spins.set(spins.get() + 1)
        with code.when(spins.get() > _SPINS):
            memory.atomic_update("xchg", asleep, 1)
            # Whoever clears the flag decides: if a caller did, it releases the lock, and that must be consumed.
            must_wait = code.variable(1)
            with code.when(has_news()):
                must_wait.set(1 - memory.atomic_update("xchg", asleep, 0))
            with code.when(must_wait.get().ne(0)):
                lock = memory.read_word(record, _WAKE_LOCK, POINTER)
                code.call("PyThread_acquire_lock", INT32, lock, code.constant(1, INT32))
                spins.set(0)
    code.define("worker")


def pool_module(target: Target) -> Module:
    module = Module(target)
    for define in _define_work, _define_dispatch, _define_worker:
        define(module)
    return module


def _held_lock() -> int:
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 0)
    return lock


class Pool:
    def __init__(self) -> None:
        module = pool_module(generic_target("baseline", host_target().triple))
        self._library = linker.Library(linker.assemble(module), ("dispatch", "worker"))
        words = np.zeros(_RECORDS + MOST_THREADS * _RECORD_WORDS + _APART, np.uint64)
        self._words = words[-words.ctypes.data % (_APART * 8) // 8 :]
        self.address, self.dispatch = self._words.ctypes.data, self._library["dispatch"]
        self._threads = 1
        self._restart()
        # Workers never end, so their code and memory must outlive the interpreter's clean-up.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    def _restart(self) -> None:
        threads, self._threads = self._threads, 1
        self._words[:] = 0
        self._words[_NAP_LOCK] = _held_lock()
        self.grow(threads)

    def grow(self, threads: int) -> None:
        """Have workers enough for jobs of `threads`, the caller being one."""
        start = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)
        for thread in range(self._threads, threads):
            record = self._words[_RECORDS + thread * _RECORD_WORDS :]
            record[[_WAKE_LOCK, _POOL, _NUMBER]] = _held_lock(), self.address, thread
            start(("PyThread_start_new_thread", ctypes.pythonapi))(self._library["worker"], record.ctypes.data)
            self._threads = thread + 1


_pools: list[Pool] = []
_creation = threading.Lock()


def shared_pool(threads: int) -> Pool:
    with _creation:
        if not _pools:
            _pools.append(Pool())
        _pools[0].grow(threads)
        return _pools[0]
