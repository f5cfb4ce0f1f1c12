"""Lowers a loop: native where it can be, and otherwise unrolled if that is short."""

from __future__ import annotations

from collections.abc import Sequence

from fuseline import trace as t
from fuseline.errors import OperandError, RunError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import LARGEST_SIZE, Dim, Expr
from fuseline.ir.graph import Block, Node
from fuseline.ir.objects import Item
from fuseline.ir.types import BOOL, INT64
from fuseline.lower.control import (
    Appends,
    ControlFlow,
    TraceAgain,
    from_tensor,
    private,
    require_same_kind,
    same,
    to_tensor,
)
from fuseline.lower.evaluator import Body, Env, Stacks
from fuseline.trace import IrregularControlFlow, Tensor, mutation
from fuseline.trace.mutation import Base
from fuseline.trace.rows import Rows
from fuseline.trace.views import Number, TorchTensor, wrap

_ALWAYS_UNROLLED = 3
_MOST_UNROLLED = 64  # Iterations that make primitives. A longer loop that cannot be native runs on the host.
_MOST_EVALUATED = 10_000
_NATIVE_ATTEMPTS = 2  # A first iteration often differs from the rest: its state is None, or empty.


def lower_loop(
    control: ControlFlow, node: Node, env: Env, limit: Dim, proceed: Item, carried: Sequence[Item], body: Body
) -> tuple[Sequence[Item], Stacks]:
    trace, unrolled, failure, is_guarded = t.current(), 0, None, False
    stacks: Stacks = {}
    for iteration in range(_MOST_EVALUATED):
        left, is_peeling = limit - iteration, iteration + 1 < _NATIVE_ATTEMPTS
        is_over = proceed is False or (isinstance(left, int) and left <= 0)
        is_short = is_over or (isinstance(left, int) and left <= _ALWAYS_UNROLLED and not isinstance(proceed, Number))
        # A script's short loop is unrolled for the numbers and lists that it settles. A functional graph has only
        # tensors, and needs its body traced for the types of its stacks even if it never runs.
        prefers_native = not is_short or (control.is_functional and iteration == 0)
        if prefers_native and iteration < _NATIVE_ATTEMPTS and node not in control.history.not_native:
            try:
                carried, rows = _NativeLoop(control, node, env, body, iteration, carried).lower(left, proceed)
            except (UnsupportedError, OperandError, RunError) as error:
                failure = error
            else:
                return carried, {place: [*stacks.get(place, ()), Rows(x)] for place, x in enumerate(rows)}
        if is_over:
            goes_on: Dim = 0
        elif unrolled > _MOST_UNROLLED or dims.hint(left) is None:
            break
        elif control.is_functional:
            goes_on = dims.less(0, left) * (t.to_dims(proceed)[0] if isinstance(proceed, Number) else 1)
            if isinstance(limit, Expr) and not is_peeling:
                limit, is_guarded = t.specialize(limit), True
            is_guarded |= isinstance(goes_on, Expr)
        elif isinstance(proceed, Number):
            break
        elif unrolled and not is_peeling and (isinstance(left, Expr) or _MOST_UNROLLED < left < LARGEST_SIZE):
            break  # Unrolling would cost a long compilation, or one for each length.
        else:
            goes_on = dims.less(0, left)
        if (answer := t.holds(goes_on)) is None:
            break
        if not answer:
            if is_guarded:
                control.history.fix_length(node, iteration)
            return carried, stacks
        last = trace.cursor.previous
        proceed, carried, row = body(iteration, carried)
        for place, x in enumerate(row):
            stacks.setdefault(place, []).append(x)
        unrolled += trace.cursor.previous is not last
    raise IrregularControlFlow(f"the loop can be neither native nor unrolled ({failure or 'it is too long'})")


class _NativeLoop:
    """An attempt at one loop. Each carried value is taken as unchanging until a trace of the body shows otherwise."""

    def __init__(
        self, control: ControlFlow, node: Node, env: Env, body: Body, start: int, carried: Sequence[Item]
    ) -> None:
        self._control, self._node, self._env, self._body, self._start = control, node, env, body, start
        self._appends = Appends(t.current().cursor.block)
        self._initial: list[Item] = []
        self._structure = control.flatten(tuple(carried), Block(), self._initial)
        self._varying: list[int] = []
        self._updated: list[Item] = []
        self._growing: list[int] = []
        if control.is_functional:
            self._expect_changes()

    def _expect_changes(self) -> None:
        """A functional graph carries a tensor only to change it, and a list in order to give it back longer."""
        for place, leaf in enumerate(self._initial):
            if type(leaf) is list:
                self._initial[place] = items = [*leaf, Rows()]
                self._appends.lists[id(items)] = items, items[-1], []
            (self._growing if type(leaf) is list else self._varying).append(place)

    def lower(self, limit: Dim, proceed: Item) -> tuple[Sequence[Item], list[Tensor]]:
        """The carried values after the loop, and the stack of each of the body's rows."""
        control, sealed = self._control, set(self._control.sealed)
        self._age = Base(t.constant(0), ()).age
        self._last = limit - 1 if isinstance(limit, int) and limit < LARGEST_SIZE else LARGEST_SIZE
        self._may_unroll = isinstance(limit, int) and proceed is True and not control.is_functional
        control.appends.append(self._appends)
        try:
            while True:
                try:
                    initial = [to_tensor(self._initial[place]) for place in self._varying]
                    results, stacks = mutation.loop(t.as_tensor(limit, INT64), proceed, initial, self._trace_body)
                    break
                except TraceAgain:
                    continue
        except BaseException:
            for items, rows, _ in self._appends.lists.values():
                items[:] = [item for item in items if item is not rows]
            for base in set(control.sealed) - sealed:
                base.sealed = False
                del control.sealed[base]
            raise
        finally:
            control.appends.pop()
        may_skip = control.is_functional or proceed is not True or not t.holds(dims.less(0, limit))
        return self._results(results, stacks, may_skip), stacks[len(self._appends.lists) :]

    def _trace_body(self, iteration: Tensor, carried: list[Tensor]) -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
        control, leaves = self._control, list(self._initial)
        self._appends.body = body = t.current().cursor.block
        for place, x in zip(self._varying, carried, strict=True):
            leaves[place] = from_tensor(x, leaves[place])
            control.seal(leaves[place], self._node)
        for _, _, appended in self._appends.lists.values():
            appended.clear()
        counter: Item = iteration if control.is_functional else t.bind(iteration, 0, self._last, "i")[0]
        with private(self._env):
            given = control.rebuild(self._structure, iter(leaves))
            again, updated, rows = self._body(counter + self._start if self._start else counter, given)
        self._updated = []
        if control.flatten(tuple(updated), Block(), self._updated) != self._structure:
            raise IrregularControlFlow("a loop's carried values change in structure")
        for place in self._growing:
            self._take_growth(place)
        changed = [place for place, leaf in enumerate(leaves) if not same(leaf, self._updated[place])]
        leaving = [self._updated[place] for place in changed] + self._appended()
        outer = [x for x in leaving if isinstance(x, TorchTensor) and x.base.age < self._age and not x.base.sealed]
        if outer or set(changed) - set(self._varying):
            self._varying = sorted({*self._varying, *changed})
            for x in (*outer, *(self._initial[place] for place in self._varying)):
                control.seal(x, self._node)
            raise TraceAgain
        for place in self._varying:
            require_same_kind(leaves[place], self._updated[place])
        assert body is not None
        if self._may_unroll and not isinstance(again, Number) and not _computes(body, leaving):
            raise IrregularControlFlow("it computes only numbers, which are more use when they are known")
        changing = {symbol for node in body.walk() for symbol in node.attrs.get("symbols", ())}
        for place, x in zip(self._varying, carried, strict=True):
            changing |= set(x.shape) - set(getattr(self._initial[place], "shape", ()))
        stacks = [_stack(appended, changing) for _, _, appended in self._appends.lists.values()]
        proceed = None if again is True else t.as_tensor(again, BOOL)
        return (
            proceed,
            [to_tensor(self._updated[place]) for place in self._varying],
            stacks + list(map(to_tensor, rows)),
        )

    def _take_growth(self, place: int) -> None:
        """Take the list that the body gives back as appends to the one that it was given."""
        items, _, appended = self._appends.lists[id(self._initial[place])]
        grown = self._updated[place]
        if type(grown) is not list or len(grown) <= len(items) or not all(map(same, items, grown)):
            raise IrregularControlFlow("a loop does more with a sequence than append to it")
        appended += grown[len(items) :]
        self._updated[place] = items

    def _appended(self) -> list[Item]:
        return [x for _, _, appended in self._appends.lists.values() for x in appended]

    def _results(self, results: list[Tensor], stacks: list[Tensor], may_skip: bool) -> Sequence[Item]:
        control, leaves = self._control, list(self._initial)
        every = [self._updated[place] for place in self._varying] + self._appended()
        for place, x in zip(self._varying, results, strict=True):
            leaves[place] = from_tensor(x, leaves[place])
            options = [self._updated[place], *[self._initial[place]] * may_skip]
            control.hide_sharing(self._node, leaves[place], options, every, self._age)
        for (_, rows, appended), x in zip(self._appends.lists.values(), stacks, strict=False):
            members = t.reshape(x, [x.shape[0] * x.shape[1], *x.shape[2:]])
            rows.stacked = members if control.is_functional else wrap(members)
            control.hide_sharing(self._node, rows.stacked, list(appended), every, self._age)
        return list(control.rebuild(self._structure, iter(leaves)))


def _stack(appended: list[Item], changing: set[Dim]) -> Tensor:
    """What one iteration appends to a list, as one tensor. `changing` has the symbols that an iteration may change."""
    parts = [x.tensor if isinstance(x, Rows) else t.unsqueeze(to_tensor(x), 0) for x in appended]
    is_steady = not any(dims.symbols_of(size) & changing for x in parts for size in x.shape)
    sizes = (pair for x in parts for pair in zip(x.shape[1:], parts[0].shape[1:], strict=False))
    if not is_steady or not all(t.holds(dims.equal(*pair)) for pair in sizes):
        raise IrregularControlFlow("the tensors that a loop appends may differ in size")
    return t.concat(parts, 0)


def _computes(body: Block, leaving: list[Item]) -> bool:
    results = (value for node in body.nodes for value in node.outputs)
    return any(isinstance(x, TorchTensor) for x in leaving) or any(value.shape for value in results)
