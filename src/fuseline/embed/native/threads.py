"""Starting and ending the pool's workers as POSIX threads. A library has one pool, for all its handles."""

from __future__ import annotations

from fuseline.codegen import memory
from fuseline.codegen.builder import Code, Module
from fuseline.codegen.memory import WORD
from fuseline.codegen.registers import POINTER, Register
from fuseline.cpu.launch import pool_code
from fuseline.cpu.launch import pool_layout as at
from fuseline.embed.linking import Joined
from fuseline.ir.types import INT32, INT64

POOL, _WORKERS = "library.pool", "library.workers"
_SEMAPHORE, _THREAD, _WORKER_WORDS = 0, 7, 8  # A `sem_t` takes 32 bytes.


def define_threads(module: Module, joined: Joined) -> None:
    """`grow_pool(threads)`, `forget_workers()` and `end_pool()`, for callers that hold the library's lock."""
    joined.zeros(POOL, at.POOL_WORDS)
    joined.zeros(_WORKERS, at.MOST_THREADS * _WORKER_WORDS)
    _define_grow(module)

    code = Code(module, [])
    code.call("memset", POINTER, code.address_of(POOL), code.constant(0, INT32), at.POOL_WORDS * WORD)
    code.define("forget_workers")

    code = Code(module, [])
    with code.loop(0, memory.read_word(code.address_of(POOL), at.WORKERS)) as number:
        record, own = _records(number)
        pool_code.dismiss(record)
        code.call("pthread_join", INT32, memory.read_word(own, _THREAD), code.constant(0, POINTER))
    code.call("forget_workers", None)
    code.define("end_pool")


def _records(number: Register) -> tuple[Register, Register]:
    """The pool's words for a worker, and the system's."""
    pool, workers = map(number.code.address_of, (POOL, _WORKERS))
    record = memory.offset(pool, number * at.RECORD_WORDS + at.RECORDS, INT64)
    return record, memory.offset(workers, number * _WORKER_WORDS, INT64)


def _define_grow(module: Module) -> None:
    """If the system refuses a thread, the pool makes do with those that it has."""
    code = Code(module, [INT64])
    (threads,), pool, zero = code.parameters, code.address_of(POOL), code.constant(0, INT32)
    code.declare("sched_yield", "i32", [])
    cores = memory.offset(pool, at.CORES, INT64)
    with code.when(memory.atomic_load(cores).eq(0)):
        memory.write_word(pool, at.YIELD, code.address_of("sched_yield"))
        memory.atomic_store(cores, code.call("usable_cores", INT64))
    memory.atomic_store(cores, code.intrinsic("smax", memory.atomic_load(cores), threads))
    with code.loop(memory.read_word(pool, at.WORKERS), threads - 1) as number:
        record, own = _records(number)
        code.call("sem_init", INT32, lock := memory.offset(own, _SEMAPHORE, INT64), zero, zero)
        for field, word in (at.WAKE_LOCK, lock), (at.POOL, pool), (at.NUMBER, number):
            memory.write_word(record, field, word)
        start = memory.offset(own, _THREAD, INT64), code.constant(0, POINTER), code.address_of("worker"), record
        code.leave_if(code.call("pthread_create", INT32, *start).ne(0))
        memory.atomic_store(memory.offset(pool, at.WORKERS, INT64), number + 1)
    code.define("grow_pool")
