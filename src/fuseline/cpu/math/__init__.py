"""Elementary functions of float32 and float64 registers, as inline vector code that calls no library.

Results are within 4 ULP, with or without FMA, and follow C's rules for infinities, NaN and signed zeros.
The polynomials are weighted minimax fits, made by `tools/fit_polynomials.py`.
"""

from fuseline.cpu.math.error_function import erf, gelu
from fuseline.cpu.math.exponential import exp, exp_of_negative, expm1, sigmoid, tanh
from fuseline.cpu.math.logarithm import log, log1p
from fuseline.cpu.math.power import power
from fuseline.cpu.math.remainder import remainder
from fuseline.cpu.math.trigonometric import atan2, cos, sin

__all__ = [
    "atan2",
    "cos",
    "erf",
    "exp",
    "exp_of_negative",
    "expm1",
    "gelu",
    "log",
    "log1p",
    "power",
    "remainder",
    "sigmoid",
    "sin",
    "tanh",
]
