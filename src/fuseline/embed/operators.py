"""A user's own C operator, as a symbol that the user links."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from fuseline.errors import FuselineError, UnsupportedError
from fuseline.ir.custom import CustomOperator
from fuseline.lower.evaluator import unknown_operators
from fuseline.runtime.loading import load, read_source
from fuseline.runtime.model import Model


def _missing(*operands: Any, **attributes: Any) -> None:
    """Stands for an operator that nothing defines. It is never called."""


def load_for_library(path: str, operators: Mapping[str, Any] | None, **options: Any) -> Model:
    """As `load`, which would refuse unknown operators before the other reasons for a refusal are known."""
    try:
        return load(path, operators=operators, **options)
    except UnsupportedError as error:
        try:
            kinds = (name.partition(" ")[0] for name in unknown_operators(read_source(path).graph.walk()))
            return load(path, operators={**dict.fromkeys(kinds, _missing), **(operators or {})}, **options)
        except FuselineError:
            raise error from None


def symbol_of(operator: CustomOperator) -> str:
    """The name by which ctypes found the function in its library."""
    if operator.function is _missing:
        raise UnsupportedError(f"{operator.name} is not supported")
    if not operator.is_native:
        raise UnsupportedError(f"{operator.name} is a Python function. Write it in C, and give that to --operators")
    name = getattr(operator.function, "__name__", "")
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise UnsupportedError(
            f"the function for {operator.name} has no name to link by. Take it from a library, as in "
            "ctypes.CDLL(path).my_function, or set its __name__"
        )
    return name
