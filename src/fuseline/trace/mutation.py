"""Memory that can be written, as a sequence of pure values; and branches and loops that carry those values."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from fuseline.ir.dims import Dim, Shape
from fuseline.trace import control
from fuseline.trace.control import Body, Branch, IrregularControlFlow
from fuseline.trace.sizes import holds
from fuseline.trace.tensor import Operand, Tensor

Result = TypeVar("Result")

_AGES = itertools.count()
_JOURNAL: ContextVar[tuple[int, dict[Base, Tensor]] | None] = ContextVar("journal", default=None)


class Base:
    """The memory that a tensor and its views share. `content` is what it holds now, and `strides` are that value's."""

    def __init__(self, content: Tensor, strides: Shape) -> None:
        self.initial = self.content = content
        self.strides = strides
        self.age = next(_AGES)  # The order of creation: a base from outside a block has a lower one.
        self.assumptions: list[Dim] = []  # Conditions that decided what shares this memory. A write guards them.
        self.ones: frozenset[Dim] = frozenset()  # Sizes of 1 in this call, without which `strides` might be others.
        self.sealed = False  # Whether something that is not tracked may share it, so that a write must be refused.

    @property
    def written(self) -> bool:
        return self.content is not self.initial

    def write(self, content: Tensor) -> None:
        if self.sealed:
            raise IrregularControlFlow("a tensor is written, but what shares its memory depends on a branch or loop")
        for condition in self.assumptions:
            holds(condition)
        if (journal := _JOURNAL.get()) is not None and self.age < journal[0]:
            journal[1].setdefault(self, self.content)
        self.content = Tensor(content.value)


@contextmanager
def undoing_writes() -> Iterator[dict[Base, Tensor]]:
    """On leaving, every older base that was written inside gets its content back.

    The dictionary then holds those bases, each with the content that it had reached.
    """
    journal: dict[Base, Tensor] = {}
    token = _JOURNAL.set((next(_AGES), journal))
    try:
        yield journal
    finally:
        _JOURNAL.reset(token)
        for base, before in journal.items():
            journal[base], base.content = base.content, before


class _MoreWrites(Exception):
    """A block wrote a base that it was not yet carrying, so it must be traced again."""


def _carrying(bases: list[Base], contents: Sequence[Tensor], run: Callable[[], Result]) -> tuple[Result, list[Tensor]]:
    with undoing_writes() as reached:
        for base, content in zip(bases, contents, strict=True):
            base.write(content)
        result = run()
    if missing := [base for base in reached if base not in bases]:
        bases += missing
        raise _MoreWrites
    return result, [reached[base] for base in bases]


def _write_back(bases: list[Base], results: list[Tensor]) -> list[Tensor]:
    for base, content in zip(bases, results, strict=False):
        base.write(content)
    return results[len(bases) :]


def _snapshots(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [Tensor(x.value) for x in tensors]


def cond(condition: Operand, if_true: Branch, if_false: Branch) -> list[Tensor]:
    """`trace.cond` for branches that may write. A branch may be traced more than once."""
    bases: list[Base] = []

    def trace_branch(branch: Branch) -> list[Tensor]:
        results, contents = _carrying(bases, [base.content for base in bases], lambda: _snapshots(branch()))
        return contents + results

    while True:
        try:
            results = control.cond(condition, lambda: trace_branch(if_true), lambda: trace_branch(if_false))
        except _MoreWrites:
            continue
        return _write_back(bases, results)


def loop(
    limit: Operand | None, proceed: Operand | None, initial: Sequence[Tensor], body: Body
) -> tuple[list[Tensor], list[Tensor]]:
    """`trace.loop` for a body that may write."""
    bases: list[Base] = []

    def trace_body(iteration: Tensor, carried: list[Tensor]) -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
        def run() -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
            again, updated, rows = body(iteration, carried[len(bases) :])
            return None if again is None else Tensor(again.value), _snapshots(updated), _snapshots(rows)

        (again, updated, rows), contents = _carrying(bases, carried[: len(bases)], run)
        return again, contents + updated, rows

    while True:
        try:
            results, rows = control.loop(limit, proceed, [*(base.content for base in bases), *initial], trace_body)
        except _MoreWrites:
            continue
        return _write_back(bases, results), rows
