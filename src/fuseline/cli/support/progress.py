"""A spinner on a terminal, for work that takes over a second."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE = 1.0
_FRAME = 0.1


@contextmanager
def progress(stage: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that names the next stage. The line is drawn on standard error, and erased at the end."""
    stages, done, start = [stage], threading.Event(), time.monotonic()

    def draw() -> None:
        if done.wait(_PATIENCE):
            return
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("line", Text(stages[-1]))
        with Live(spinner, console=Console(stderr=True), transient=True, redirect_stdout=False):
            while not done.wait(_FRAME):
                spinner.update(text=Text(f"{stages[-1]} ({time.monotonic() - start:.0f} s)"))

    thread = threading.Thread(target=draw)
    if sys.stderr.isatty():
        thread.start()
    try:
        yield stages.append
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
