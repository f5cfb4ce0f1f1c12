"""Long sums. A float32 total loses digits to every addition, so one of very many terms is kept in float64."""

from __future__ import annotations

from collections.abc import Callable

from fuseline.codegen.frame import Frame
from fuseline.codegen.registers import Register
from fuseline.ir import dims
from fuseline.ir.dims import Dim
from fuseline.ir.types import FLOAT32, FLOAT64, DType

_LONGEST_FLOAT32_SUM = 1 << 14  # Past this, adding one term at a time loses digits that a framework would keep.


def is_long(terms: Dim, dtype: DType) -> Dim:
    """The condition under which a sum needs a total in float64."""
    return dims.less(_LONGEST_FLOAT32_SUM, terms) if dtype == FLOAT32 else 0


def precise_sum(frame: Frame, terms: Dim, dtype: DType, lanes: int, add_up: Callable[[DType], Register]) -> Register:
    """The result of `add_up(dtype of its total)`. Where `terms` is a symbol, a branch picks that dtype."""
    code, is_wide = frame.code, is_long(terms, dtype)
    if isinstance(is_wide, int):
        return code.convert(add_up(FLOAT64 if is_wide else dtype), dtype)
    result = code.variable(0, dtype, lanes)
    with frame.when(1 - is_wide):
        result.set(add_up(dtype))
    with frame.when(is_wide, likelihood=0):
        result.set(code.convert(add_up(FLOAT64), dtype))
    return result.get()
