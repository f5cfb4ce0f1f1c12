"""Which of a module's attributes are constants.

Everything starts as a constant, to be folded and packed. Whatever turns out to be assigned or written becomes an input
of the partitions that read it, and code that had folded it is dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fuseline.ir.objects import Item, ScriptObject, members, memory_owner

_TRACKED = (np.ndarray, list, tuple, dict, ScriptObject)


class Slot:
    """One attribute of an object, or the value of a constant node."""

    __slots__ = ("holder", "name")

    def __init__(self, holder: dict[str, Any], name: str) -> None:
        self.holder, self.name = holder, name

    def __hash__(self) -> int:
        return hash((id(self.holder), self.name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self.holder is other.holder and self.name == other.name

    def get(self) -> Item:
        return self.holder.get(self.name)


class State:
    """`fixed` holds, by identity, the module's objects and the arrays and containers that have never changed.

    `known` holds all that has ever been fixed, so that no id is used again.
    `has_changed` is set before anything in the module first changes, whether or not code had folded it.
    """

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self.has_changed = False
        self.watchers: list[Callable[[], None]] = []  # Told when a constant is about to be written.
        self.fixed: dict[int, Item] = {}
        self.known: dict[int, Item] = {}
        self.layers: dict[int, str] = {}  # The path of each submodule, by identity. Only a report fills it in.
        self._sharing: dict[int, list[Item]] = {}  # The fixed arrays in each block of memory.
        self._assigned: set[Slot] = set()
        self._folded: set[Slot] = set()
        self._on_change = on_change

    def adopt(self, value: Item) -> None:
        """Take a value, and all that it holds, as constant."""
        pending = [value]
        while pending:
            value = pending.pop()
            if isinstance(value, _TRACKED) and id(value) not in self.known:
                self.known[id(value)] = self.fixed[id(value)] = value
                if isinstance(value, np.ndarray):
                    self._sharing.setdefault(id(memory_owner(value)), []).append(value)
                pending += members(value)

    def fold(self, slot: Slot) -> bool:
        """Whether compiled code may take the slot's present value as a constant, as it then does."""
        value = slot.get()
        if slot in self._assigned or (isinstance(value, _TRACKED) and id(value) not in self.fixed):
            return False
        self._folded.add(slot)
        return True

    def is_constant(self, array: Item) -> bool:
        return id(memory_owner(array)) in self._sharing

    def replace(self, slot: Slot, constant: Item) -> None:
        """Put another constant in a slot."""
        self.has_changed = True
        self.adopt(constant)
        slot.holder[slot.name] = constant
        self._on_change()

    def will_assign(self, slot: Slot) -> bool:
        """Note that a slot is about to change. Tells whether code may have folded it."""
        self.has_changed = True
        self._assigned.add(slot)
        if slot not in self._folded:
            return False
        self._folded.remove(slot)
        self._on_change()
        return True

    def will_write(self, value: Item) -> bool:
        """Note that an array's memory, or a container's members, are about to change. Tells if that is news."""
        if isinstance(value, np.ndarray):
            thawed = self._sharing.pop(id(memory_owner(value)), [])
        else:
            thawed = [value] if id(value) in self.fixed else []
        if not thawed:
            return False
        self.has_changed = True
        while thawed:
            changing = {id(item) for item in thawed}
            self.fixed = {key: item for key, item in self.fixed.items() if key not in changing}
            containers = (item for item in self.fixed.values() if not isinstance(item, ScriptObject))
            thawed = [item for item in containers if any(id(member) in changing for member in members(item))]
        for watcher in self.watchers:
            watcher()
        self._on_change()
        return True
