"""The user's own operators: which nodes they run, and what they have cost."""

from __future__ import annotations

from _ctypes import CFuncPtr
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuseline.errors import FuselineError
from fuseline.ir.graph import PRIMITIVE, Node
from fuseline.ir.types import Type

RUN = "run"  # The attribute in which a group keeps the function that its back end made of it.

_PURE_KINDS: ContextVar[frozenset[str]] = ContextVar("pure_kinds", default=frozenset())


@contextmanager
def assuming_pure(kinds: Iterable[str]) -> Iterator[None]:
    """Inside, analyses know that these operators write nothing and give fresh results."""
    token = _PURE_KINDS.set(frozenset(kinds))
    try:
        yield
    finally:
        _PURE_KINDS.reset(token)


def is_assumed_pure(node: Node) -> bool:
    return node.kind in _PURE_KINDS.get()


class Tally:
    """The `calls` of one operator, and the `seconds` that it spent in them."""

    def __init__(self) -> None:
        self.native = np.zeros(2, np.int64)  # Generated code adds a C function's calls and ticks here.
        self.tick_seconds: Callable[[], float] = lambda: 0
        self._calls, self._seconds = 0, 0.0

    def add(self, seconds: float) -> None:
        self._calls, self._seconds = self._calls + 1, self._seconds + seconds

    @property
    def calls(self) -> int:
        return self._calls + int(self.native[0])

    @property
    def seconds(self) -> float:
        return self._seconds + (int(self.native[1]) * self.tick_seconds() if self.native[0] else 0)

    def __repr__(self) -> str:
        return f"Tally(calls={self.calls}, seconds={self.seconds:.6f})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Tally, (), {"_calls": self.calls, "_seconds": self.seconds}


@dataclass(frozen=True)
class CustomOperator:
    """`name` is a node's kind, or a group's name."""

    name: str
    function: Any
    tally: Tally

    @property
    def is_native(self) -> bool:
        return isinstance(self.function, CFuncPtr)


class Operators:
    """A model's `functions` by kind. `tallies` gains an entry for each operator or group when it is first met.

    `first_calls` has, for each node whose results have no stated types, its first operands in outline and the types
    that it gave for those.
    """

    def __init__(self, functions: Mapping[str, Any] | None = None, tallies: dict[str, Tally] | None = None) -> None:
        if functions is not None and not isinstance(functions, Mapping):
            raise FuselineError(f"operators must map kinds, such as 'my::conv', to functions, but is {functions!r}")
        self.functions, self.tallies = dict(functions or {}), {} if tallies is None else tallies
        self.first_calls: dict[Node, tuple[str, Sequence[Type]]] = {}
        for kind, function in self.functions.items():
            if not isinstance(kind, str) or "::" not in kind or kind.startswith((PRIMITIVE, "prim::")):
                raise FuselineError(f"an operator's kind is a domain and a name, such as 'my::conv', not {kind!r}")
            if not callable(function) or (isinstance(function, CFuncPtr) and not function):
                raise FuselineError(f"{kind} must be a callable or a ctypes function pointer, not {function!r}")

    def runs(self, node: Node) -> bool:
        return node.kind in self.functions or (node.subgraph is not None and callable(node.attrs.get(RUN)))

    def of(self, node: Node) -> CustomOperator:
        from fuseline.ir.surgery import group_name

        is_group = node.kind not in self.functions
        name = group_name(node) if is_group else node.kind
        function = node.attrs[RUN] if is_group else self.functions[node.kind]
        return CustomOperator(name, function, self.tallies.setdefault(name, Tally()))

    def names_in(self, nodes: Iterable[Node]) -> list[str]:
        """Of the operators and groups that run any of `nodes`, or of the nodes inside those."""
        from fuseline.ir.effects import with_contents

        inner = (each for node in nodes for each in with_contents(node))
        return list(dict.fromkeys(self.of(node).name for node in inner if self.runs(node)))
