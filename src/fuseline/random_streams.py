"""Where random numbers start. A call takes a 64-bit key from each stream that it uses, and native code does the rest.

A stream is named by the operator that draws from it:

- `TORCH`, by PyTorch's operators. It is PyTorch's generator in a process that has imported PyTorch, so that
  `torch.manual_seed` repeats a run and `torch.utils.checkpoint` replays a mask.
- `seeded(seed, node)`, by an ONNX node with a `seed`. Each model starts it anew, and each call advances it.
- "", by any other. A model that is loaded after `set_seed` starts it from that seed, as onnxruntime's sessions do.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial

from fuseline.rehearsal import IS_REHEARSING

TORCH = "torch"

_model_seed: int | None = None


def seeded(seed: float, node: str) -> str:
    return f"{float(seed)!r} {node}"


def seed_of(stream: str) -> float | None:
    return None if stream in ("", TORCH) else float(stream.partition(" ")[0])


def set_seed(seed: int) -> None:
    """Make the models that are loaded from now on draw the same numbers in every run."""
    global _model_seed
    _model_seed = int(seed)


def manual_seed(seed: int) -> None:
    """`torch.manual_seed`, as a script calls it."""
    global _draw_without_torch
    if IS_REHEARSING.get():
        return
    _draw_without_torch = _generator(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _generator(seed: float) -> Callable[[], int]:
    import random

    return partial(random.Random(repr(seed)).getrandbits, 64)


def _draw_from_system() -> int:
    """It has no state, so a forked child does not repeat its parent's numbers."""
    return int.from_bytes(os.urandom(8))


_draw_without_torch: Callable[[], int] = _draw_from_system


def _draw_from_torch() -> int:
    torch = sys.modules.get("torch")
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_()) if torch else _draw_without_torch()


class RandomStreams:
    """One model's streams, which all its compiled versions share."""

    def __init__(self) -> None:
        self.is_used = False  # Some version that was linked draws from one.
        self._streams = {TORCH: _draw_from_torch}
        self._streams[""] = _draw_from_system if _model_seed is None else _generator(_model_seed)

    def get(self, name: str) -> Callable[[], int]:
        self.is_used = True
        if name not in self._streams:
            self._streams[name] = _generator(seed_of(name) or 0.0)
        draw = self._streams[name]
        return lambda: 0 if IS_REHEARSING.get() else draw()
