"""The generator of the thread pool's code."""

from __future__ import annotations

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER, Register
from fuseline.cpu.launch.pool_layout import (
    ARGUMENTS,
    ASLEEP,
    BUSY,
    END_UNIT,
    INSIDE,
    JOB,
    KERNEL,
    NAP_LOCK,
    NEXT_UNIT,
    NUMBER,
    OPEN,
    POOL,
    RECORD_WORDS,
    RECORDS,
    SCRATCH,
    SCRATCH_STRIDE,
    STATE,
    THREADS,
    UNITS,
    WAKE_LOCK,
    YIELD,
)
from fuseline.ir.types import INT32, INT64
from fuseline.target import Target

_SPINS = 30_000  # About a millisecond.
_SPINS_PER_YIELD = 128
_CLAIMS_PER_SHARE = 64


def _record(pool: Register, thread: Register) -> Register:
    return memory.offset(pool, thread * RECORD_WORDS + RECORDS, INT64)


def _word(record: Register, field: int) -> Register:
    return memory.offset(record, field, INT64)


def _relax(pool: Register, spins: Register) -> None:
    """One turn of waiting. Where cores are short, the thread that is waited for, or another process, gets this one."""
    code = pool.code
    with code.when((spins & (_SPINS_PER_YIELD - 1)).eq(_SPINS_PER_YIELD - 1)):
        code.call(memory.read_word(pool, YIELD, POINTER), INT32)
    if code.target.is_x86:
        code.call("llvm.x86.sse2.pause", None)
    else:
        code.statement("fence seq_cst")


def _define_work(module: Module) -> None:
    code = Code(module, [POINTER, INT64])
    pool, thread = code.parameters
    kernel, arguments, scratch = (memory.read_word(pool, field, POINTER) for field in (KERNEL, ARGUMENTS, SCRATCH))
    units, threads, stride = (memory.read_word(pool, field) for field in (UNITS, THREADS, SCRATCH_STRIDE))
    least = units / (threads * _CLAIMS_PER_SHARE) + 1
    with code.loop(thread, thread + threads) as turn:
        share = _record(pool, code.select(turn < threads, turn, turn - threads))
        end = memory.read_word(share, END_UNIT)
        with code.forever():
            left = end - memory.atomic_load(_word(share, NEXT_UNIT))
            code.leave_if(left <= 0)
            # Claims shrink as a share runs out: few calls, and little left for one thread to finish alone.
            claim = code.intrinsic("smax", left >> 2, least)
            begin = memory.atomic_update("add", _word(share, NEXT_UNIT), claim)
            code.leave_if(begin >= end)
            stop = code.intrinsic("smin", begin + claim, end)
            code.call(kernel, None, arguments, begin, stop, memory.offset(scratch, thread * stride))
    code.define("work")


def _define_dispatch(module: Module) -> None:
    code = Code(module, [POINTER, POINTER, POINTER, INT64, INT64, POINTER, INT64])
    pool, kernel, arguments, units, wanted, scratch, stride = code.parameters
    threads, state = code.intrinsic("smin", wanted, units), _word(pool, STATE)
    with code.when(threads > 1), code.when(memory.compare_and_swap(_word(pool, BUSY), 0, 1)):
        with code.loop(0, threads) as thread:
            for field, share in (NEXT_UNIT, thread), (END_UNIT, thread + 1):
                memory.write_word(_record(pool, thread), field, units * share / code.intrinsic("smax", threads, 1))
        for field, value in enumerate((kernel, arguments, units, threads, scratch, stride), KERNEL):
            memory.write_word(pool, field, value)
        memory.atomic_update("add", state, JOB + OPEN)
        with code.loop(1, threads) as thread:
            asleep = _word(_record(pool, thread), ASLEEP)
            with code.when(memory.atomic_load(asleep).ne(0)), code.when(memory.atomic_update("xchg", asleep, 0).ne(0)):
                code.call("PyThread_release_lock", None, memory.read_word(_record(pool, thread), WAKE_LOCK, POINTER))
        code.call("work", None, pool, 0)
        memory.atomic_update("and", state, ~OPEN)
        with code.loop(0, 2**62) as spin:
            code.leave_if((memory.atomic_load(state) & INSIDE).eq(0))
            _relax(pool, spin)
            with code.when(spin > _SPINS):  # The straggler may be waiting for this very core.
                lock = memory.read_word(pool, NAP_LOCK, POINTER)
                code.call("PyThread_acquire_lock_timed", INT32, lock, 50, code.constant(0, INT32))
        memory.atomic_update("xchg", _word(pool, BUSY), 0)
        code.finish()
    code.call(kernel, None, arguments, 0, units, scratch)
    code.define("dispatch")


def _define_worker(module: Module) -> None:
    code = Code(module, [POINTER])
    (record,) = code.parameters
    pool, thread = memory.read_word(record, POOL, POINTER), memory.read_word(record, NUMBER)
    state, asleep = _word(pool, STATE), _word(record, ASLEEP)
    seen, spins = code.variable(0), code.variable(_SPINS)

    def has_news() -> Register:
        return (memory.atomic_load(state) & -JOB).ne(seen.get())

    with code.forever():
        with code.when(has_news()):
            joined = memory.atomic_update("add", state, 1)
            seen.set(joined & -JOB)
            with code.when((joined & OPEN).ne(0)), code.when(thread < memory.read_word(pool, THREADS)):
                code.call("work", None, pool, thread)
                spins.set(0)
            memory.atomic_update("add", state, -1)
        _relax(pool, spins.get())
        spins.set(spins.get() + 1)
        with code.when(spins.get() > _SPINS):
            memory.atomic_update("xchg", asleep, 1)
            # Whoever clears the flag decides: if a caller did, it releases the lock, and that must be consumed.
            must_wait = code.variable(1)
            with code.when(has_news()):
                must_wait.set(1 - memory.atomic_update("xchg", asleep, 0))
            with code.when(must_wait.get().ne(0)):
                lock = memory.read_word(record, WAKE_LOCK, POINTER)
                code.call("PyThread_acquire_lock", INT32, lock, code.constant(1, INT32))
                spins.set(0)
    code.define("worker")


def pool_module(target: Target) -> Module:
    module = Module(target)
    for define in _define_work, _define_dispatch, _define_worker:
        define(module)
    return module
