"""Activation functions that several source operators share."""

from __future__ import annotations

import math

from fuseline import trace as t
from fuseline.trace import Tensor, composite


@composite
def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    wide = t.widen(x)
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
        gain = 2 * math.sqrt(2 / math.pi)
        return t.cast(wide * t.sigmoid(wide * (wide * wide * (gain * 0.044715) + gain)), x.dtype)
    return t.cast(wide * (t.erf(wide * math.sqrt(0.5)) * 0.5 + 0.5), x.dtype)
