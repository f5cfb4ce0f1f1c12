"""Work that mostly runs without the GIL, such as reading and packing weights, on several threads."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_BYTES_PER_THREAD = 4 << 20
_MOST_THREADS = 4  # More would only wait for the GIL, or for memory.


def map_in_shares(
    start: Callable[[], Callable[[T], R]], items: Sequence[T], byte_counts: Sequence[int], threads: int
) -> list[R]:
    """Each thread takes consecutive items with about as many bytes, and applies what `start` gives it to them.

    No thread outlives the call. An error is that of the first share that has one.
    """
    total = sum(byte_counts)
    count = max(min(threads, _MOST_THREADS, total // _BYTES_PER_THREAD), 1)
    shares: list[list[T]] = [[] for _ in range(count)]
    for item, size, end in zip(items, byte_counts, itertools.accumulate(byte_counts), strict=True):
        shares[min((end - size // 2) * count // max(total, 1), count - 1)].append(item)
    results: list[list[R]] = [[] for _ in shares]
    is_abandoned = threading.Event()

    def finish(number: int, function: Callable[[T], R]) -> None:
        for item in shares[number][len(results[number]) :]:
            if not is_abandoned.is_set():
                results[number].append(function(item))

    def help_with(number: int, function: Callable[[T], R]) -> None:
        with turns[number], suppress(Exception):  # The caller takes up the share again, and meets the error itself.
            finish(number, function)

    functions = [start() for _ in shares]
    turns = [threading.Lock() for _ in shares]  # Not `join`, which if interrupted takes its thread for finished.
    helpers = [threading.Thread(target=help_with, args=(n, functions[n]), daemon=True) for n in range(1, count)]
    try:
        with suppress(RuntimeError):  # The interpreter is exiting, or has no thread to spare.
            for helper in helpers:
                helper.start()
        for number, function in enumerate(functions):
            with turns[number]:
                finish(number, function)
    finally:
        is_abandoned.set()
        for helper in filter(threading.Thread.is_alive, helpers):
            helper.join()
    return [result for share in results for result in share]
