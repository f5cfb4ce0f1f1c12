"""A user's own C operator, as a symbol that the user links."""

from __future__ import annotations

import re

from fuseline.errors import UnsupportedError
from fuseline.ir.custom import CustomOperator


def symbol_of(operator: CustomOperator) -> str:
    """The name by which ctypes found the function in its library."""
    if not operator.is_native:
        raise UnsupportedError(f"{operator.name} is a Python function. Write it in C, and give that to `operators`")
    name = getattr(operator.function, "__name__", "")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise UnsupportedError(
            f"the function for {operator.name} has no name to link by. Take it from a library, as in "
            "ctypes.CDLL(path).my_function, or set its __name__"
        )
    return name
