"""In-place changes of shape, such as `t_` and `unsqueeze_`, on the host.

An array cannot change its shape, so a new one takes its place wherever it is held: in the partition's own frame at
once, and in each outer frame as the call returns to it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TypeAlias

from fuseline.ir.objects import Item, ScriptObject, like
from fuseline.prims.define import Array

Change: TypeAlias = tuple[Array, Array]  # What a tensor was, and what it became.

CHANGES: ContextVar[tuple[Change, ...]] = ContextVar("changes", default=())  # Those of the present call, in order.


def record(changes: Sequence[Change], holder: Item) -> None:
    CHANGES.set((*CHANGES.get(), *changes))
    apply(changes, holder)


def apply(changes: Sequence[Change], holder: Item) -> Item:
    """`holder` with each old array replaced. Lists, dictionaries and objects are updated in place."""
    for old, new in changes:
        holder = _replace(holder, {id(old): (old, new)})
    return holder


def _replace(value: Item, done: dict[int, tuple[Item, Item]]) -> Item:
    if id(value) in done:
        return done[id(value)][1]
    done[id(value)] = value, value
    if isinstance(value, ScriptObject):
        _replace(value.attributes, done)
    elif isinstance(value, dict):
        value.update({key: _replace(member, done) for key, member in value.items()})
    elif isinstance(value, list):
        value[:] = [_replace(member, done) for member in value]
    elif isinstance(value, tuple):
        members = [_replace(member, done) for member in value]
        if not all(map(operator.is_, members, value)):
            done[id(value)] = value, like(value, members)
    return done[id(value)][1]
