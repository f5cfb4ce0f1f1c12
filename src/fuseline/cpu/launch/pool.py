"""The process's one thread pool, itself generated code.

A job's units are dealt out in consecutive shares, so a thread meets the same rows from kernel to kernel. A thread that
finishes its share takes from the others, so a worker that is asleep or descheduled holds nobody up. Callers that
come together divide the workers, and only as many of those stay awake as there are cores that the callers leave.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from fuseline import system
from fuseline.codegen import linker
from fuseline.cpu.launch import pool_layout as at
from fuseline.target import generic_target, host_target

if TYPE_CHECKING:
    from fuseline.codegen.builder import Module
    from fuseline.codegen.code_store import CodeStore

POOL_KEY = "pool"  # In a `CodeStore`.


def _held_lock() -> int:
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 0)
    return lock


def _module() -> Module:
    from fuseline.cpu.launch.pool_code import pool_module

    return pool_module(generic_target("baseline", host_target().triple))


@contextmanager
def compiling_pool(threads: int, store: CodeStore) -> Iterator[None]:
    """Have the pool's code in `store` after the block. LLVM compiles it meanwhile, on a core that would be idle."""
    from fuseline.codegen.workers import Workers

    if threads == 1 or store.get(POOL_KEY):
        yield
    elif _pools:
        store.put(POOL_KEY, _pools[0].image)
        yield
    else:
        with Workers((module := _module()).target, threads) as workers:
            workers.submit(POOL_KEY, str(module))
            yield
            store.put(POOL_KEY, workers.finish()[POOL_KEY])


class Pool:
    def __init__(self, image: bytes) -> None:
        self.image = image
        self._library = linker.Library(image, ("dispatch", "worker"))
        words = np.zeros(at.POOL_WORDS + at.APART, np.uint64)
        self._words = words[-words.ctypes.data % (at.APART * 8) // 8 :]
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
        self._words[[at.NAP_LOCK, at.YIELD, at.CORES]] = _held_lock(), system.yield_address(), system.usable_cores()
        self.grow(threads)

    def grow(self, threads: int) -> None:
        """Have workers enough for jobs of `threads`, the caller being one."""
        start = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)
        for worker in range(self._threads - 1, threads - 1):
            record = self._words[at.RECORDS + worker * at.RECORD_WORDS :]
            record[[at.WAKE_LOCK, at.POOL, at.NUMBER]] = _held_lock(), self.address, worker
            self._threads = worker + 2
            self._words[at.CORES] = max(int(self._words[at.CORES]), self._threads)  # The user may ask for more.
            start(("PyThread_start_new_thread", ctypes.pythonapi))(self._library["worker"], record.ctypes.data)
            self._words[at.WORKERS] = worker + 1


_pools: list[Pool] = []
_creation = threading.Lock()


def shared_pool(threads: int, image: bytes = b"") -> Pool:
    """`image` is the pool's code as an earlier process compiled it."""
    with _creation:
        if not _pools:
            _pools.append(Pool(image or linker.assemble(_module())))
        _pools[0].grow(threads)
        return _pools[0]
