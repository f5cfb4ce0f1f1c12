"""Stopping a call from another thread.

Native code reads `PENDING` between large kernels and in loops, and takes the GIL to call `check` only if it is not 0.
"""

from __future__ import annotations

import ctypes
import threading

from fuseline.errors import CancelledError

PENDING = ctypes.c_int64()  # How many calls under way have been cancelled.

_calls: dict[int, Cancellation] = {}  # By thread.
_lock = threading.RLock()  # A signal handler may cancel while its own thread holds the lock.


class Cancellation:
    """A flag that stops the calls made inside `with` it, in any number of threads."""

    __slots__ = ("is_set",)

    def __init__(self) -> None:
        self.is_set = False

    def set(self, is_set: bool) -> None:
        self.is_set = is_set
        _count_pending()

    def __enter__(self) -> None:
        _calls[threading.get_ident()] = self

    def __exit__(self, *error: object) -> None:
        _calls.pop(threading.get_ident(), None)
        if self.is_set:
            _count_pending()


def _count_pending() -> None:
    with _lock:
        PENDING.value = sum(flag.is_set for flag in _calls.copy().values())


def check() -> None:
    """Raise if this thread's call has been cancelled."""
    if PENDING.value and (flag := _calls.get(threading.get_ident())) is not None and flag.is_set:
        raise CancelledError("the call was cancelled")
