"""Comparing calls within one process. They take turns, so that a noisy neighbour hits all alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from engines import median_seconds

ROUNDS = 9


def time_ratios(baseline: Callable[[], Any], *calls: Callable[[], Any]) -> list[float]:
    """Each call's time over the baseline's."""
    times = np.empty((ROUNDS, 1 + len(calls)))
    for turn in times:
        for place, call in enumerate((baseline, *calls)):
            call()
            turn[place] = median_seconds(call, 0.1)
    return np.median(times[:, 1:] / times[:, :1], axis=0).tolist()


def token_feeds(batch: int, length: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
