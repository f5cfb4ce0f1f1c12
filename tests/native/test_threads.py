"""The thread pool: any number of threads, callers that come together, and forks.

A pool never shrinks, so each test that makes a large one has a process of its own.
"""

import os

import pytest
from support.small_models import run_python

from fuseline import system

# A kernel that notes, for each unit, the thread that ran it. It holds each until `gate` opens.
PROBE = """
    import ctypes, threading, time
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    from fuseline import system
    from fuseline.cpu.launch import pool_layout as at
    from fuseline.cpu.launch.pool import shared_pool
    system.usable_cores = lambda: CORES
    pool = shared_pool(THREADS)
    dispatch = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(pool.dispatch)

    class Job(threading.Thread):
        def __init__(self, units=64, threads=THREADS):
            super().__init__()
            self.job, self.gate, self.places, self.done = (units, threads), threading.Event(), set(), []
            self.kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self.work)
            self.start()
        def work(self, arguments, begin, end, scratch):
            self.places.add(scratch)
            self.gate.wait()
            self.done += range(begin, end)
        def run(self):
            dispatch(pool.address, ctypes.cast(self.kernel, ctypes.c_void_p).value, 0, *self.job, 0, 1)
        def reaches(self, threads):
            assert until(lambda: len(self.places) >= threads), self.places
            return self
        def finish(self):
            self.gate.set()
            self.join()
            assert sorted(self.done) == list(range(self.job[0]))
            return len(self.places)

    def until(condition):
        return any(condition() or time.sleep(0.005) for _ in range(6000))
"""


def probe(cores, threads, code):
    return run_python(f"\n    CORES, THREADS = {cores}, {threads}" + PROBE + code)


def test_callers_divide_the_workers_and_a_lone_one_gets_them_back():
    code = """
    first = Job().reaches(8)
    second = Job().reaches(1)  # No worker is free.
    print(first.finish())
    third = Job().reaches(4)
    print(second.finish())
    fourth = Job().reaches(4)
    print(third.finish(), fourth.finish())
    for _ in range(3):
        Job().finish()
    print(Job().reaches(8).finish(), Job(threads=3).reaches(3).finish(), Job(units=2).reaches(2).finish())
    """
    assert probe(8, 8, code).split() == ["8", "1", "4", "4", "8", "3", "2"]


@pytest.mark.parametrize(("cores", "threads"), [(2, 1), (8, 2)])
def test_a_worker_runs_only_on_a_core_that_the_callers_leave(cores, threads):
    code = f"""
    first = Job().reaches(2)
    second = Job().reaches(1)
    first.finish()
    print(Job().reaches({threads}).finish(), second.finish())
    """
    assert probe(cores, 2, code).split() == [str(threads), "1"]


def test_hardware_threads_of_one_core_count_once(tmp_path, monkeypatch):
    for cpu in range(8):
        (folder := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(system, "_CPUS", tmp_path)
    for allowed, cores in (range(8), 4), ({0, 1, 4}, 2), ({0, 1, 2, 3}, 4), ({8, 9, 10}, 3):
        monkeypatch.setattr(os, "sched_getaffinity", lambda process, allowed=allowed: allowed, raising=False)
        assert system.physical_cores() == cores
