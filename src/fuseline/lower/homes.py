"""Where each list, dictionary and object was made. Only the block that made one may change it in native code."""

from __future__ import annotations

from fuseline import trace as t
from fuseline.ir.graph import Block
from fuseline.ir.objects import Item, ScriptObject, members
from fuseline.lower.state import State


class Homes:
    """A home is a block of the trace, or None for the host."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._homes: dict[int, tuple[Item, Block | None]] = {}  # The container is held so that its id stays its own.

    def settle(self, value: Item, home: Block | None) -> None:
        """Record where the containers in `value` were made, unless that is known."""
        if isinstance(value, (list, dict, ScriptObject)):
            if id(value) in self._homes or id(value) in self._state.fixed:
                return
            self._homes[id(value)] = value, home
        for member in members(value):
            self.settle(member, home)

    def of(self, container: Item) -> Block | None:
        return self._homes.get(id(container), (None, None))[1]

    def is_local(self, container: Item) -> bool:
        return self.of(container) is t.current().cursor.block

    def require_local(self, container: Item) -> None:
        if not self.is_local(container):
            raise t.IrregularControlFlow("it changes a container that was made elsewhere")
