"""Elementary functions of float32 and float64 registers, as inline vector code that calls no library.

Results are within 4 ULP, with or without FMA, and follow C's rules for infinities, NaN and signed zeros.
Those of `special.py` are within 5 ULP in float64.
The polynomials are weighted minimax fits, made by `tools/fit_polynomials.py`.
"""

from fuseline.codegen.math.error_function import erf, gelu
from fuseline.codegen.math.exponential import exp, exp_of_negative, expm1, sigmoid, tanh
from fuseline.codegen.math.logarithm import log, log1p
from fuseline.codegen.math.power import power
from fuseline.codegen.math.remainder import remainder
from fuseline.codegen.math.trigonometric import atan2, cos, sin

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
