"""Pausing Python's garbage collector."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pausers: set[int] = set()  # The threads that have yet to turn it on again.


def _resume_in_child() -> None:
    if _pausers:
        _pausers.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)


@contextmanager
def without_collection() -> Iterator[None]:
    """Most of what an import, a reader or a compilation makes lives on, so collecting on the way only takes time."""
    if not gc.isenabled():
        yield
        return
    pauser = threading.get_ident()
    try:
        _pausers.add(pauser)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausers.discard(pauser)
