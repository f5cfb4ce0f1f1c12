"""Compiling a model that must run for that, as one of several partitions must, and undoing what the run did."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.errors import FuselineError
from fuseline.ir.objects import Item, ScriptObject, map_leaves, members
from fuseline.rehearsal import IS_REHEARSING
from fuseline.runtime.tensors import is_torch_tensor

if TYPE_CHECKING:
    from fuseline.lower.state import State
    from fuseline.runtime.session import Session

_MOST_CALLS = 8  # A growing list goes to the host at its third length, and a counter then becomes an input.


def rehearse(session: Session, call: Callable[..., object], *arguments: Any) -> None:
    """Call on copies of `arguments`, and again for as long as the state that a call leaves needs other code."""
    with _borrowing_streams(session), _restoring(session.state) as backup:
        for number in range(_MOST_CALLS):
            compiled, typed = session.stats.compilations, len(session.operators.first_calls)
            try:
                call(*_copy_of(arguments))
            except FuselineError:
                if not number:
                    raise
                return  # The same inputs need not suit a later state.
            has_moved_on = backup is not None and backup.has_changes()
            is_settled = not has_moved_on or (number and compiled == session.stats.compilations)
            if is_settled and typed == len(session.operators.first_calls):
                return


def _copy_of(arguments: Item) -> Item:
    """A model may write to its inputs. An array that is given twice stays one array."""
    copies: dict[int, Item] = {}

    def copy_leaf(x: Item) -> Item:
        if id(x) not in copies and (isinstance(x, np.ndarray) or is_torch_tensor(x)):
            copies[id(x)] = x.copy(order="K") if isinstance(x, np.ndarray) else copy.deepcopy(x.detach())
        return copies.get(id(x), x)

    return map_leaves(arguments, copy_leaf)


@contextmanager
def _borrowing_streams(session: Session) -> Iterator[None]:
    """Generated code draws nothing while it is rehearsed, but an operator that falls back to PyTorch may."""
    torch = sys.modules.get("torch")
    before, token = torch and torch.get_rng_state(), IS_REHEARSING.set(True)
    try:
        yield
    finally:
        IS_REHEARSING.reset(token)
        if torch and session.stats.fallback_ops:
            torch.set_rng_state(before)


@contextmanager
def _restoring(state: State | None) -> Iterator[_Backup | None]:
    if state is None:
        yield None
        return
    backup = _Backup(state)
    state.watchers.append(backup.save_thawed)
    try:
        yield backup
    finally:
        state.watchers.remove(backup.save_thawed)
        backup.restore()


class _Backup:
    """What a module's arrays and containers held. A weight is copied only once it is about to be written."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._saved: dict[int, tuple[Item, Item]] = {}
        self.save_thawed()

    def save_thawed(self) -> None:
        self._save(list(self._state.known.values()))

    def _save(self, items: Iterable[Item]) -> None:
        pending = list(items)
        while pending:
            item = pending.pop()
            holder = item.attributes if isinstance(item, ScriptObject) else item
            if id(holder) in self._saved:
                continue
            is_changing = isinstance(item, np.ndarray) and item.flags.writeable and not self._state.is_constant(item)
            if is_changing or isinstance(holder, (list, dict)):
                self._saved[id(holder)] = holder, holder.copy()
            pending += members(item)

    def _changed(self) -> Iterator[tuple[Item, Item]]:
        return ((item, old) for item, old in self._saved.values() if not _is_same(item, old))

    def has_changes(self) -> bool:
        return next(self._changed(), None) is not None

    def restore(self) -> None:
        for item, old in self._changed():
            if isinstance(item, dict):
                if list(item) != list(old):
                    item.clear()
                item.update(old)
            elif isinstance(item, list):
                item[:] = old
            else:
                item[...] = old


def _is_same(item: Item, old: Item) -> bool:
    if isinstance(item, np.ndarray):
        return bool(item.tobytes() == old.tobytes())
    now, then = ([*x, *x.values()] if isinstance(x, dict) else x for x in (item, old))
    return len(now) == len(then) and all(a is b for a, b in zip(now, then, strict=True))
