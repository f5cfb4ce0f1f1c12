"""Threads that run LLVM's back end while the caller goes on writing code."""

from __future__ import annotations

import queue
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fuseline.codegen.linker import Machine
from fuseline.target import Target

_MOST_WORKERS = 6  # One thread of Python cannot keep more busy.
_SWITCH_SECONDS = 0.001  # A worker waits so long for the GIL between two jobs. Python's default is half a job.

_idle: dict[tuple[Target, bool], list[Machine]] = defaultdict(list)  # Making a machine takes milliseconds.


class _Job:
    def __init__(self, target: Target, text: str, optimize: bool) -> None:
        self._kind = target, optimize
        self._parsed = self._with_machine(lambda machine: machine.parse(text))
        self.collect: Callable[[], bytes] | None = None

    def run(self) -> None:
        self.collect = self._with_machine(lambda machine: machine.emit(self._parsed))

    def _with_machine(self, work: Callable[[Machine], Any]) -> Any:
        try:
            machine = _idle[self._kind].pop()
        except IndexError:
            machine = Machine(*self._kind)
        result = work(machine)
        _idle[self._kind].append(machine)
        return result


class Workers:
    """No thread outlives the `with` block, so there is none to mind at a fork or an exit.

    The caller is one of the `threads`, and must not have to share its core. With 1, or where the system starts
    no thread, it does all the work in `finish`.
    """

    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._most = target, min(threads - 1, _MOST_WORKERS)
        self._jobs: dict[str, _Job] = {}
        self._waiting: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Workers:
        self._switch_seconds = sys.getswitchinterval()
        sys.setswitchinterval(min(self._switch_seconds, _SWITCH_SECONDS))
        return self

    def __exit__(self, *exception: object) -> None:
        sys.setswitchinterval(self._switch_seconds + 1e-7)  # It is cut to whole microseconds.
        self._drain(lambda job: None)
        self._jobs.clear()

    def submit(self, key: str, text: str, optimize: bool = True) -> None:
        self._jobs[key] = job = _Job(self._target, text, optimize)
        self._waiting.put(job)
        if len(self._threads) < min(self._most, self._waiting.qsize()):
            # Listed first: Ctrl-C may come inside `start`, and an unlisted thread would take another's signal to end.
            self._threads.append(threading.Thread(target=self._work, name="fuseline-llvm", daemon=True))
            with suppress(RuntimeError):  # The interpreter is exiting, or has no thread to spare.
                self._threads[-1].start()

    def finish(self) -> dict[str, bytes]:
        """The object file for each key."""
        self._drain(_Job.run)
        images = {}
        while self._jobs:
            key, job = self._jobs.popitem()
            if job.collect is None:  # Its worker failed, and the error is for the caller to see.
                job.run()
            assert job.collect is not None
            images[key] = job.collect()
        return images

    def _work(self) -> None:
        with suppress(Exception):
            while job := self._waiting.get():
                job.run()

    def _drain(self, action: Callable[[_Job], None]) -> None:
        with suppress(queue.Empty):
            while job := self._waiting.get_nowait():
                action(job)
        for _ in self._threads:
            self._waiting.put(None)
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        self._threads.clear()
