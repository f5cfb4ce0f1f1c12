"""Pausing Python's garbage collector."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """Most of what an import, a reader or a compilation makes lives on, so collecting on the way only takes time."""
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_collecting:
            gc.enable()
