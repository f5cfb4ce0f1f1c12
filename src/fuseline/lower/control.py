"""Lowers `prim::If` and `prim::Loop`: decided or unrolled where that is possible and short, and otherwise native."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fuseline import trace as t
from fuseline.errors import FuselineError, OperandError, RunError, UnsupportedError
from fuseline.ir import dims
from fuseline.ir.dims import LARGEST_SIZE, Dim, Expr
from fuseline.ir.graph import Block, Node
from fuseline.ir.types import BOOL, INT64
from fuseline.lower.evaluator import Env
from fuseline.lower.rows import Rows, has_rows
from fuseline.lower.signals import Replan
from fuseline.ops.script import numbers
from fuseline.ops.script.values import UNINITIALIZED, Item, like
from fuseline.trace import IrregularControlFlow, Tensor, mutation, views
from fuseline.trace.mutation import Base
from fuseline.trace.views import Number, TorchTensor

if TYPE_CHECKING:
    from fuseline.lower.lowering import Lowering

_ALWAYS_UNROLLED = 3
_MOST_UNROLLED = 64  # Iterations that make primitives. A longer loop that cannot be native runs on the host.
_MOST_EVALUATED = 10_000
_NATIVE_ATTEMPTS = 2  # A first iteration often differs from the rest: its state is None, or empty.
_PASSED = (TorchTensor, Number, Expr, int, float)


class _TraceAgain(Exception):
    """A block showed that more has to pass through its node than was thought."""


def _same(a: Item, b: Item) -> bool:
    if isinstance(a, float):
        return isinstance(b, float) and a.hex() == b.hex()
    return a is b or (isinstance(a, (int, Expr, str)) and type(a) is type(b) and a == b)


def _to_tensor(leaf: Item) -> Tensor:
    if not isinstance(leaf, _PASSED):
        raise IrregularControlFlow(f"a {type(leaf).__name__} depends on data")
    return leaf.content if isinstance(leaf, TorchTensor) else numbers.to_tensor(leaf, numbers.dtype_of(leaf))


def _from_tensor(x: Tensor, sample: Item) -> Item:
    return views.wrap(x, None, sample.is_complex) if isinstance(sample, TorchTensor) else numbers.from_tensor(x)


def _require_same_kind(a: Item, b: Item) -> None:
    if [getattr(x, "is_complex", None) for x in (a, b)].count(getattr(a, "is_complex", None)) < 2:
        raise IrregularControlFlow("a value is of different types on different paths")


def _placeholder(leaf: Item) -> Tensor:
    """A stand-in of the same dtype and rank, for a path on which the value is never read."""
    if not isinstance(leaf, TorchTensor):
        return t.constant(0, numbers.dtype_of(leaf))
    shape = [0 if dims.hint(size) is None else size for size in leaf.shape + leaf.pair]
    return t.full(shape, 0, views.PART_OF.get(leaf.dtype, leaf.dtype))


class _Appends:
    """The tensors that one iteration of a native loop appends to each list from outside it."""

    def __init__(self, home: Block | None) -> None:
        self.home, self.body = home, home
        self.lists: dict[int, tuple[list[Item], Rows, list[TorchTensor]]] = {}


class ControlFlow:
    """`sealed` has each base whose sharing of memory a native branch or loop hides, with that node.

    A write to one cannot be followed, so the node joins `not_native` and the partition is lowered again.
    """

    def __init__(self, lowering: Lowering, not_native: set[Node]) -> None:
        self._lowering, self._not_native = lowering, not_native
        self._appends: list[_Appends] = []
        self.sealed: dict[Base, Node] = {}

    def explain(self, error: FuselineError, operands: Sequence[TorchTensor]) -> None:
        if isinstance(error, IrregularControlFlow):
            self.give_up_sealed(operands)

    def give_up_sealed(self, tensors: Sequence[TorchTensor]) -> None:
        if nodes := {self.sealed[x.base] for x in tensors if x.base in self.sealed}:
            self._not_native |= nodes
            raise Replan

    def _seal(self, x: Item, node: Node) -> None:
        if isinstance(x, TorchTensor):
            x.base.sealed = True
            self.sealed.setdefault(x.base, node)

    def _is_open(self, value: Item, home: Block | None) -> bool:
        """Whether a container passes through a node member by member. One from elsewhere passes only as itself."""
        is_local = isinstance(value, list) and self._lowering.home_of(value) is home and not has_rows(value)
        return isinstance(value, tuple) or is_local

    def _flatten(self, value: Item, home: Block | None, leaves: list[Item]) -> Item:
        """The value's structure, with None for each leaf."""
        if self._is_open(value, home):
            return like(value, [self._flatten(item, home, leaves) for item in value])
        leaves.append(value)
        return None

    def _rebuild(self, structure: Item, leaves: Iterator[Item]) -> Item:
        if structure is None:
            return next(leaves)
        value = like(structure, [self._rebuild(item, leaves) for item in structure])
        self._lowering.settle(value, t.current().cursor.block)
        return value

    def branch(self, node: Node, condition: Item, env: Env) -> Sequence[Item]:
        if isinstance(condition, Tensor) and (known := t.known_dims(t.cast(condition, BOOL))):
            answer = t.holds(known[0])
            condition = condition if answer is None else answer
        if not isinstance(condition, Tensor):
            return self._lowering.run_block(node.blocks[0 if condition else 1], env)
        if node in self._not_native:
            raise IrregularControlFlow("what a branch's results share memory with depends on data")
        samples: dict[int, tuple[Item, list[Item]]] = {}
        while True:
            try:
                return self._native_branch(node, condition, env, samples)
            except _TraceAgain:
                continue

    def _native_branch(
        self, node: Node, condition: Tensor, env: Env, samples: dict[int, tuple[Item, list[Item]]]
    ) -> list[Item]:
        outcomes: dict[Block, dict[int, list[Item]]] = {}
        age = Base(condition, ()).age

        def trace_block(block: Block) -> list[Tensor]:
            outcome: dict[int, list[Item]] = {}
            for place, value in enumerate(self._lowering.run_block(block, dict(env))):
                if value is not UNINITIALIZED:
                    structure = self._flatten(value, t.current().cursor.block, outcome.setdefault(place, []))
                    if place not in samples and outcomes:
                        samples[place] = structure, outcome[place]
                        raise _TraceAgain
                    if samples.setdefault(place, (structure, outcome[place]))[0] != structure:
                        raise IrregularControlFlow("the branches' results differ in structure")
            outcomes[block] = outcome
            tensors = []
            for place, (_, leaves) in sorted(samples.items()):
                for sample, leaf in zip(leaves, outcome.get(place, leaves), strict=True):
                    if isinstance(sample, _PASSED):
                        _require_same_kind(sample, leaf)
                        tensors.append(_to_tensor(leaf) if place in outcome else _placeholder(sample))
                    elif not _same(sample, leaf):
                        raise IrregularControlFlow(f"a {type(leaf).__name__} depends on data")
            return tensors

        first, second = node.blocks
        tensors = iter(mutation.cond(condition, lambda: trace_block(first), lambda: trace_block(second)))
        every = [leaf for outcome in outcomes.values() for leaves in outcome.values() for leaf in leaves]
        results: list[Item] = [UNINITIALIZED] * len(node.outputs)
        for place, (structure, leaves) in sorted(samples.items()):
            merged = []
            for index, sample in enumerate(leaves):
                options = [outcome[place][index] for outcome in outcomes.values() if place in outcome]
                passed = next(tensors) if isinstance(sample, _PASSED) else None
                if passed is None or (len(options) == 2 and _same(*options)):
                    merged.append(options[0])
                else:
                    merged.append(_from_tensor(passed, sample))
                    self._hide_sharing(node, merged[-1], options, every, age)
            results[place] = self._rebuild(structure, iter(merged))
        return results

    def _hide_sharing(self, node: Node, result: Item, options: list[Item], every: list[Item], age: int) -> None:
        """Seal a result that may share memory with a tensor from outside its node, or with another result."""
        bases = [x.base for x in every if isinstance(x, TorchTensor)]
        for option in options:
            base = option.base if isinstance(option, TorchTensor) else None
            if base is not None and (base.age < age or base.sealed or bases.count(base) > 1):
                self._seal(result, node)
                self._seal(option, node)

    def append(self, items: list[Item], more: Sequence[Item]) -> bool:
        """Take an append, by the body of a native loop, to a list from just outside it."""
        appends = self._appends[-1] if self._appends else None
        if appends is None or appends.body is not t.current().cursor.block or not more:
            return False
        are_real = all(isinstance(item, TorchTensor) and not item.is_complex for item in more)
        if self._lowering.home_of(items) is not appends.home or not are_real:
            return False
        if id(items) not in appends.lists:
            appends.lists[id(items)] = items, Rows(), []
            items.append(appends.lists[id(items)][1])
            raise _TraceAgain  # The body may have read the list before this.
        appends.lists[id(items)][2].extend(more)
        return True

    def loop(self, node: Node, limit: Dim, proceed: Item, carried: list[Item], env: Env) -> Sequence[Item]:
        trace, unrolled, failure = t.current(), 0, None
        for iteration in range(_MOST_EVALUATED):
            left = limit - iteration
            if proceed is False or (isinstance(left, int) and left <= 0):
                return carried
            is_short = isinstance(left, int) and left <= _ALWAYS_UNROLLED and not isinstance(proceed, Number)
            if iteration < _NATIVE_ATTEMPTS and not is_short and node not in self._not_native:
                try:
                    return _NativeLoop(self, node, env, iteration, carried).lower(left, proceed)
                except (UnsupportedError, OperandError, RunError) as error:
                    failure = error
            peeling = iteration + 1 < _NATIVE_ATTEMPTS
            if isinstance(proceed, Number) or unrolled > _MOST_UNROLLED or dims.hint(left) is None:
                break
            if unrolled and not peeling and (isinstance(left, Expr) or _MOST_UNROLLED < left < LARGEST_SIZE):
                break  # Unrolling would cost a long compilation, or one for each length.
            if not t.holds(dims.less(0, left)):
                return carried
            last = trace.cursor.previous
            proceed, *carried = self._lowering.enter(node.blocks[0], [iteration, *carried], env)
            unrolled += trace.cursor.previous is not last
        raise IrregularControlFlow(f"the loop can be neither native nor unrolled ({failure or 'it is too long'})")


class _NativeLoop:
    """An attempt at one loop. Each carried value is taken as unchanging until a trace of the body shows otherwise."""

    def __init__(self, control: ControlFlow, node: Node, env: Env, start: int, carried: list[Item]) -> None:
        self._control, self._node, self._env, self._start = control, node, env, start
        self._appends = _Appends(t.current().cursor.block)
        self._initial: list[Item] = []
        self._structure = control._flatten(tuple(carried), Block(), self._initial)
        self._varying: list[int] = []
        self._updated: list[Item] = []

    def lower(self, limit: Dim, proceed: Item) -> Sequence[Item]:
        control, sealed = self._control, set(self._control.sealed)
        self._age = Base(t.constant(0), ()).age
        self._last = limit - 1 if isinstance(limit, int) and limit < LARGEST_SIZE else LARGEST_SIZE
        self._may_unroll = isinstance(limit, int) and proceed is True
        control._appends.append(self._appends)
        try:
            while True:
                try:
                    initial = [_to_tensor(self._initial[place]) for place in self._varying]
                    results, stacks = mutation.loop(t.as_tensor(limit, INT64), proceed, initial, self._body)
                    break
                except _TraceAgain:
                    continue
        except BaseException:
            for items, rows, _ in self._appends.lists.values():
                items[:] = [item for item in items if item is not rows]
            for base in set(control.sealed) - sealed:
                base.sealed = False
                del control.sealed[base]
            raise
        finally:
            control._appends.pop()
        return self._results(results, stacks, may_skip=proceed is not True or not t.holds(dims.less(0, limit)))

    def _body(self, iteration: Tensor, carried: list[Tensor]) -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
        control, leaves = self._control, list(self._initial)
        self._appends.body = t.current().cursor.block
        for place, x in zip(self._varying, carried, strict=True):
            leaves[place] = _from_tensor(x, leaves[place])
            control._seal(leaves[place], self._node)
        for _, _, appended in self._appends.lists.values():
            appended.clear()
        counter = t.bind(iteration, 0, self._last, "i")[0] + self._start
        arguments = [counter, *control._rebuild(self._structure, iter(leaves))]
        again, *updated = control._lowering.enter(self._node.blocks[0], arguments, dict(self._env))
        self._updated = []
        if control._flatten(tuple(updated), Block(), self._updated) != self._structure:
            raise IrregularControlFlow("a loop's carried values change in structure")
        changed = [place for place, leaf in enumerate(leaves) if not _same(leaf, self._updated[place])]
        leaving = [self._updated[place] for place in changed] + self._appended()
        outer = [x for x in leaving if isinstance(x, TorchTensor) and x.base.age < self._age and not x.base.sealed]
        if outer or set(changed) - set(self._varying):
            self._varying = sorted({*self._varying, *changed})
            for x in (*outer, *(self._initial[place] for place in self._varying)):
                control._seal(x, self._node)
            raise _TraceAgain
        for place in self._varying:
            _require_same_kind(leaves[place], self._updated[place])
        if self._may_unroll and not isinstance(again, Number) and not self._computes(leaving):
            raise IrregularControlFlow("it computes only numbers, which are more use when they are known")
        rows = [t.stack([x.content for x in appended]) for _, _, appended in self._appends.lists.values()]
        given = {size for value in t.current().graph.inputs for size in value.shape}  # Export gives these no hints.
        if any(s.hint is None and s not in given for row in rows for size in row.shape for s in dims.symbols_of(size)):
            raise IrregularControlFlow("the tensors that a loop appends may differ in size")
        proceed = None if again is True else t.as_tensor(again, BOOL)
        return proceed, [_to_tensor(self._updated[place]) for place in self._varying], rows

    def _appended(self) -> list[Item]:
        return [x for _, _, appended in self._appends.lists.values() for x in appended]

    def _computes(self, leaving: list[Item]) -> bool:
        body = self._appends.body
        results = (value for node in body.nodes for value in node.outputs) if body else ()
        return any(isinstance(x, TorchTensor) for x in leaving) or any(value.shape for value in results)

    def _results(self, results: list[Tensor], stacks: list[Tensor], may_skip: bool) -> Sequence[Item]:
        control, leaves = self._control, list(self._initial)
        every = [self._updated[place] for place in self._varying] + self._appended()
        for place, x in zip(self._varying, results, strict=True):
            leaves[place] = _from_tensor(x, leaves[place])
            options = [self._updated[place], *[self._initial[place]] * may_skip]
            control._hide_sharing(self._node, leaves[place], options, every, self._age)
        for (_, rows, appended), x in zip(self._appends.lists.values(), stacks, strict=True):
            rows.stacked = views.wrap(t.reshape(x, [x.shape[0] * x.shape[1], *x.shape[2:]]))
            control._hide_sharing(self._node, rows.stacked, list(appended), every, self._age)
        return list(control._rebuild(self._structure, iter(leaves)))
