"""Frozen dataclasses that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class, which took a tenth of a small model's start.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """Every field is compared and printed. Only the type checker keeps it frozen, so it is not for users' types."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # Else `dataclass` would write one from the signature.
    names = [member.name for member in fields(dataclass(cls, repr=False, eq=False))]  # type: ignore[arg-type]
    values = operator.attrgetter(*names)

    def spelled(self: Any) -> str:
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def equal(self: Any, other: Any) -> Any:
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    for name, method in {"__repr__": spelled, "__eq__": equal, "__hash__": lambda self: hash(values(self))}.items():
        if name not in vars(cls):
            setattr(cls, name, method)
    return cls
