"""A convolution by pairs of outputs along its last axis: Winograd's F(2, 3) on each three taps, for any dilation.

A pair is two outputs one dilation apart. With four sums, or points, they are `m0 + m1 + m2` and `m1 - m2 + m3`. Three
taps add four products to those where a direct convolution takes six, and two taps add three. Each output's products
hold only inputs from its own window.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fuseline import trace as t
from fuseline.trace import Tensor
from fuseline.trace.composite import register
from fuseline.weights.pairs import Slots

OUTPUT_MATRIX = np.array([[1, 1, 1, 0], [0, 1, -1, 1]])


def paired_conv(x: Tensor, paired: Tensor, *, taps: int, **attrs: Any) -> Tensor:
    """`conv`, with its weight as `paired_weights` gives it."""
    weight = t.move_axis(t.concat([t.narrow(paired, 0, Slots(taps).of_tap(tap), 1) for tap in range(taps)], 0), 0, -3)
    return t.emit("conv", x, weight, **attrs)


PAIRED_CONV = register(paired_conv)
