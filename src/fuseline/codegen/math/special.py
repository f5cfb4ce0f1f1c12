"""The functions that `fsl::special` names."""

from fuseline.codegen.math.gamma import digamma, lgamma
from fuseline.codegen.math.normal import erfc, erfcx, erfinv, log_ndtr, ndtr, ndtri

FUNCTIONS = {function.__name__: function for function in (digamma, erfc, erfcx, erfinv, lgamma, log_ndtr, ndtr, ndtri)}
