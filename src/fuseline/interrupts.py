"""Keeps Ctrl-C out of imports and out of llvmlite. Fuseline imports most of itself, and onnx, during the first load.

A module that is interrupted is run again by the next import, and neither NumPy, onnx nor a table of operators
survives that. llvmlite would lose the interrupt in a `__del__`, or keep its lock and so stop every other thread.
"""

from __future__ import annotations

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_RETRY_SECONDS = 0.02


def _imports_under_way(frame: FrameType | None) -> int:
    count = 0
    while frame is not None:
        count += frame.f_code.co_name == "_find_and_load"
        frame = frame.f_back
    return count


def _is_in_llvmlite(frame: FrameType | None) -> bool:
    return frame is not None and str(frame.f_globals.get("__name__")).startswith("llvmlite.")


@contextmanager
def whole_imports() -> Iterator[None]:
    """Inside, a SIGINT that arrives during an import or a call of llvmlite is handled once that is over."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield
        return
    outer = _imports_under_way(sys._getframe())  # The caller may itself be a module that is being imported.
    retries: list[threading.Timer] = []

    def stop_retrying() -> bool:
        """Tells whether a signal was being held back."""
        was_held = bool(retries)
        while retries:
            (retry := retries.pop()).cancel()
            retry.join()
        return was_held

    def handle(number: int, frame: FrameType | None) -> None:
        stop_retrying()
        if _imports_under_way(frame) > outer or _is_in_llvmlite(frame):
            (retry := threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)).start()
            retries.append(retry)
        else:
            try:
                handler(number, frame)
            except BaseException:  # It may be raised on the way out of the block, and skip the clean-up below.
                signal.signal(signal.SIGINT, handler)
                raise

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        try:
            was_held = stop_retrying()
        finally:
            if signal.getsignal(signal.SIGINT) is handle:  # An imported module may have set one of its own.
                signal.signal(signal.SIGINT, handler)
        if was_held:
            handler(signal.SIGINT, sys._getframe())
