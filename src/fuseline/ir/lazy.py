"""An attribute that is worked out when first read."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as lazy
else:

    class lazy:
        """`functools.cached_property` without the lock that it takes before Python 3.12, which triples its cost."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            self._function, self._name = function, function.__name__

        def __get__(self, instance: Any, owner: type) -> Any:
            setattr(instance, self._name, value := self._function(instance))
            return value


__all__ = ["lazy"]
