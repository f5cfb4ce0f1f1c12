"""Operators that Fuseline cannot compile, which another runtime runs unless the model is strict."""

from __future__ import annotations

import abc
import warnings
from collections.abc import Callable, Sequence

from fuseline.errors import UnsupportedError
from fuseline.ir.graph import Block, Node
from fuseline.ir.objects import Item
from fuseline.lower.state import State
from fuseline.runtime.session import Session


class Fallback(abc.ABC):
    runtime: str

    def __init__(self, session: Session, state: State) -> None:
        self._session, self._state = session, state

    @abc.abstractmethod
    def check(self, graph: Block) -> None:
        """Refuse now what every call would be refused for, naming all such operators at once."""

    @abc.abstractmethod
    def _find(self, node: Node, args: list[Item], cause: UnsupportedError) -> Callable[[], Sequence[Item]]:
        """A function that runs the node. Raises if it cannot, or may not, fall back."""

    def run(self, node: Node, args: list[Item], cause: UnsupportedError) -> Sequence[Item]:
        run, listed = self._find(node, args, cause), self._session.stats.fallback_ops
        if node.kind not in listed:
            listed.append(node.kind)
            warnings.warn(
                f"{node.kind} runs in {self.runtime}, outside Fuseline's generated code: {cause}", stacklevel=2
            )
        return run()
