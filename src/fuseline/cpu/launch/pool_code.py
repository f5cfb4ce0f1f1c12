"""The generator of the thread pool's code.

    void dispatch(pool, kernel, arguments, int64_t units, int64_t threads, char *scratch, int64_t scratch_stride);
    void worker(record);

For each kernel a caller takes a team of neighbouring workers, and offers each the job in its own record.
"""

from __future__ import annotations

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.registers import POINTER, Operand, Register
from fuseline.cpu.launch import pool_layout as at
from fuseline.ir.types import INT32, INT64
from fuseline.target import Target

_SPINS = 30_000  # About a millisecond.
_SPINS_PER_YIELD = 128
_CLAIMS_PER_SHARE = 64
_SHARES_PER_WORKER = 8  # Its own and its neighbours'. If each of 64 looked at all, that would outlast a small kernel.
_CALM_KERNELS = 3  # A caller that is between two kernels is not counted, so one low count does not mean that it left.


def _word(record: Register, field: Operand) -> Register:
    return memory.offset(record, field, INT64)


def _record(pool: Register, worker: Register) -> Register:
    return _word(pool, worker * at.RECORD_WORDS + at.RECORDS)


def _is_time_to_yield(spins: Register) -> Register:
    return (spins & (_SPINS_PER_YIELD - 1)).eq(_SPINS_PER_YIELD - 1)


def _relax(pool: Register, spins: Register) -> None:
    """One turn of waiting. Where cores are short, the thread that is waited for, or another process, gets this one."""
    code = pool.code
    with code.when(_is_time_to_yield(spins)):
        code.call(memory.read_word(pool, at.YIELD, POINTER), INT32)
    if code.target.is_x86:
        code.call("llvm.x86.sse2.pause", None)
    else:
        code.statement("fence seq_cst")


def _spare_cores(pool: Register, crowd: Register) -> Register:
    """Callers come first. Workers from this number on would only take a core from one."""
    return memory.atomic_load(_word(pool, at.CORES)) - crowd


def _define_work(module: Module) -> None:
    """Run the share at `place` in a team, and then what is left of the next ones, `visits` in all."""
    code = Code(module, [POINTER] * 4 + [INT64] * 4)
    kernel, arguments, scratch, shares, size, place, least, visits = code.parameters
    with code.loop(place, place + visits) as turn:
        share = _word(shares, code.select(turn < size, turn, turn - size) * at.SHARE_WORDS)
        end = memory.read_word(share, at.END_UNIT)
        with code.forever():
            left = end - memory.atomic_load(_word(share, at.NEXT_UNIT))
            code.leave_if(left <= 0)
            # Claims shrink as a share runs out: few calls, and little left for one thread to finish alone.
            claim = code.intrinsic("smax", left >> 2, least)
            begin = memory.atomic_update("add", _word(share, at.NEXT_UNIT), claim)
            code.leave_if(begin >= end)
            code.call(kernel, None, arguments, begin, code.intrinsic("smin", begin + claim, end), scratch)
    code.define("work")


def _join_crowd(pool: Register) -> Register:
    """Count this caller in, and give how many to leave room for. Races here can only misjudge that for a while."""
    code, crowd, calm = pool.code, _word(pool, at.CROWD), _word(pool, at.CALM)
    callers = memory.atomic_update("add", _word(pool, at.CALLERS), 1) + 1
    judged = code.variable(known := memory.atomic_load(crowd))
    streak = code.select(callers < known, memory.atomic_load(calm) + 1, 0)
    is_news = (callers > known) | (streak >= _CALM_KERNELS)
    memory.atomic_store(calm, code.select(is_news, 0, streak))
    with code.when(is_news):
        memory.atomic_store(crowd, callers)
        judged.set(callers)
    return judged.get()


def _take_team(pool: Register, crowd: Register, wanted: Register) -> tuple[Register, Register]:
    """The first worker of this caller's fair part of the pool, and how many it got, which may be none."""
    code = pool.code
    usable = code.intrinsic("smin", memory.atomic_load(_word(pool, at.WORKERS)), _spare_cores(pool, crowd))
    fair, first, count = code.variable(usable), code.variable(0), code.variable(0)
    with code.when(crowd > 1):
        fair.set((usable + crowd - 1) / crowd)
    part = fair.get()
    with code.loop(0, usable, part) as start:
        first.set(start)
        with code.loop(start, code.intrinsic("smin", start + code.intrinsic("smin", part, wanted), usable)) as worker:
            code.leave_if(~memory.compare_and_swap(_word(_record(pool, worker), at.IS_TAKEN), 0, 1))
            count.set(count.get() + 1)
        code.leave_if(count.get() > 0)
    return first.get(), count.get()


def _wake(record: Register) -> None:
    code, asleep = record.code, _word(record, at.IS_ASLEEP)
    with code.when(memory.atomic_load(asleep).ne(0)), code.when(memory.atomic_update("xchg", asleep, 0).ne(0)):
        code.call("PyThread_release_lock", None, memory.read_word(record, at.WAKE_LOCK, POINTER))


def _await(pool: Register, record: Register) -> None:
    """Take back an offer that the worker has not seen, or else wait for it to finish."""
    code, state = pool.code, _word(record, at.STATE)
    with code.when(memory.atomic_load(state).eq(at.OFFERED)):
        memory.compare_and_swap(state, at.OFFERED, at.IDLE)
    with code.loop(0, 2**62) as spin:
        code.leave_if(memory.atomic_load(state).eq(at.IDLE))
        _relax(pool, spin)
        with code.when(spin > _SPINS):  # The straggler may be waiting for this very core.
            lock = memory.read_word(pool, at.NAP_LOCK, POINTER)
            code.call("PyThread_acquire_lock_timed", INT32, lock, 50, code.constant(0, INT32))


def _run_team(code: Code, first: Register, count: Register) -> None:
    pool, kernel, arguments, units, _, scratch, stride = code.parameters
    size, shares = count + 1, _word(pool, first * (2 * at.SHARE_WORDS) + at.SHARES)
    least, dealt = units / (size * _CLAIMS_PER_SHARE) + 1, code.variable(0)
    with code.loop(0, size) as place:
        share = _word(shares, place * at.SHARE_WORDS)
        memory.write_word(share, at.NEXT_UNIT, dealt.get())
        dealt.set(end := units * (place + 1) / size)
        memory.write_word(share, at.END_UNIT, end)
    with code.loop(1, size) as place:
        record = _record(pool, first + place - 1)
        job = kernel, arguments, memory.offset(scratch, place * stride), shares, size, place, least
        for field, value in enumerate(job, at.KERNEL):
            memory.write_word(record, field, value)
        memory.atomic_store(_word(record, at.STATE), at.OFFERED)
    code.statement("fence seq_cst")  # A worker that is falling asleep either sees the offer or is seen to sleep.
    with code.loop(first, first + count) as worker:
        _wake(_record(pool, worker))
    code.call("work", None, kernel, arguments, scratch, shares, size, 0, least, size)
    with code.loop(first, first + count) as worker:
        _await(pool, _record(pool, worker))
    with code.loop(first, first + count) as worker:  # Only now, since a straggler reads its neighbours' shares.
        memory.atomic_store(_word(_record(pool, worker), at.IS_TAKEN), 0)


def _define_dispatch(module: Module) -> None:
    code = Code(module, [POINTER, POINTER, POINTER, INT64, INT64, POINTER, INT64])
    pool, kernel, arguments, units, wanted, scratch, _ = code.parameters
    threads = code.intrinsic("smin", wanted, units)
    with code.when(threads > 1):
        first, count = _take_team(pool, _join_crowd(pool), threads - 1)
        with code.when(count > 0):
            _run_team(code, first, count)
        with code.when(count.eq(0)):
            code.call(kernel, None, arguments, 0, units, scratch)
        memory.atomic_update("add", _word(pool, at.CALLERS), -1)
        code.finish()
    code.call(kernel, None, arguments, 0, units, scratch)
    code.define("dispatch")


def _sleep(record: Register) -> None:
    code, asleep = record.code, _word(record, at.IS_ASLEEP)
    memory.atomic_update("xchg", asleep, 1)
    # Whoever clears the flag decides: if a caller did, it releases the lock, and that must be consumed.
    must_wait = code.variable(1)
    with code.when(memory.atomic_load(_word(record, at.STATE)).ne(at.IDLE)):
        must_wait.set(1 - memory.atomic_update("xchg", asleep, 0))
    with code.when(must_wait.get().ne(0)):
        lock = memory.read_word(record, at.WAKE_LOCK, POINTER)
        code.call("PyThread_acquire_lock", INT32, lock, code.constant(1, INT32))


def _define_worker(module: Module) -> None:
    code = Code(module, [POINTER])
    (record,) = code.parameters
    pool, number = memory.read_word(record, at.POOL, POINTER), memory.read_word(record, at.NUMBER)
    state, spins = _word(record, at.STATE), code.variable(_SPINS)
    with code.forever():
        code.leave_if((seen := memory.atomic_load(state)).eq(at.DISMISSED))
        is_offered = seen.eq(at.OFFERED)
        with code.when(is_offered), code.when(memory.compare_and_swap(state, at.OFFERED, at.WORKING)):
            pointers = [memory.read_word(record, field, POINTER) for field in range(at.KERNEL, at.TEAM_SIZE)]
            size, place, least = (memory.read_word(record, x) for x in (at.TEAM_SIZE, at.PLACE, at.LEAST_CLAIM))
            code.call("work", None, *pointers, size, place, least, code.intrinsic("smin", size, _SHARES_PER_WORKER))
            memory.atomic_store(state, at.IDLE)
            spins.set(0)
        _relax(pool, spin := spins.get())
        spins.set(spin + 1)
        with code.when(_is_time_to_yield(spin)):
            is_in_the_way = number >= _spare_cores(pool, memory.atomic_load(_word(pool, at.CROWD)))
            spins.set(code.select(is_in_the_way, _SPINS + 1, spin + 1))
        with code.when(spins.get() > _SPINS):
            _sleep(record)
            spins.set(0)
    code.define("worker")


def dismiss(record: Register) -> None:
    """Make a worker that has no job return."""
    memory.atomic_update("xchg", _word(record, at.STATE), at.DISMISSED)
    _wake(record)


def pool_module(target: Target) -> Module:
    module = Module(target)
    for define in _define_work, _define_dispatch, _define_worker:
        define(module)
    return module
