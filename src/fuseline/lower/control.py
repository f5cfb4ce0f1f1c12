"""Lowers a branch: decided where that is possible, and otherwise native. Also the helpers that loops share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fuseline import trace as t
from fuseline.ir import dims
from fuseline.ir.dims import Expr
from fuseline.ir.graph import Block, Node
from fuseline.ir.objects import UNINITIALIZED, Item, like
from fuseline.ir.types import BOOL
from fuseline.lower.evaluator import Branch, Env
from fuseline.lower.homes import Homes
from fuseline.lower.replan import History, Replan
from fuseline.trace import IrregularControlFlow, Tensor, mutation, numbers, views
from fuseline.trace.mutation import Base
from fuseline.trace.rows import Rows, has_rows
from fuseline.trace.views import Number, TorchTensor

_PASSED = (Tensor, Expr, int, float)  # What can pass through a native branch or loop, as a tensor.


class TraceAgain(Exception):
    """A branch or loop must be traced again, since its block showed that more values pass through it."""


def same(a: Item, b: Item) -> bool:
    if isinstance(a, float):
        return isinstance(b, float) and a.hex() == b.hex()
    return a is b or (isinstance(a, (int, Expr, str)) and type(a) is type(b) and a == b)


def is_tensor(leaf: Item) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, Number)


def to_tensor(leaf: Item) -> Tensor:
    if not isinstance(leaf, _PASSED):
        raise IrregularControlFlow(f"a {type(leaf).__name__} depends on data")
    return Tensor(leaf.value) if isinstance(leaf, Tensor) else numbers.to_tensor(leaf, numbers.dtype_of(leaf))


def from_tensor(x: Tensor, sample: Item) -> Item:
    """`x` as a leaf of the same kind as `sample`."""
    if isinstance(sample, TorchTensor):
        return views.wrap(x, None, sample.is_complex)
    return x if is_tensor(sample) else numbers.from_tensor(x)


@contextmanager
def private(env: Env) -> Iterator[None]:
    """Forget the values that a native block makes, since nothing outside it can use them. Constants are among them."""
    count = len(env)
    try:
        yield
    finally:
        while len(env) > count:
            env.popitem()


def require_same_kind(a: Item, b: Item) -> None:
    """Both are numbers, or real tensors, or complex tensors."""
    if getattr(a, "is_complex", None) != getattr(b, "is_complex", None):
        raise IrregularControlFlow("a value is of different types on different paths")


def _placeholder(leaf: Item) -> Tensor:
    """A stand-in of the same dtype and rank, for a path on which the value is never read."""
    if not isinstance(leaf, TorchTensor):
        return t.constant(0, numbers.dtype_of(leaf))
    shape = [0 if dims.hint(size) is None else size for size in leaf.shape + leaf.pair]
    return t.full(shape, 0, views.PART_OF.get(leaf.dtype, leaf.dtype))


class Appends:
    """The tensors that one iteration of a native loop appends to each list from outside it."""

    def __init__(self, home: Block | None) -> None:
        self.home, self.body = home, home
        self.lists: dict[int, tuple[list[Item], Rows, list[Tensor]]] = {}


class ControlFlow:
    """After `y = a if flag else b`, only the run knows whether `y` shares memory with `a`, so all three are `sealed`.

    That maps each such base to its branch or loop. A write to one cannot be followed, so that node joins the history's
    `not_native`, and the partition is lowered again.
    """

    def __init__(self, homes: Homes, history: History, is_functional: bool) -> None:
        self.homes, self.history, self.is_functional = homes, history, is_functional
        self.appends: list[Appends] = []  # For each native loop that is being traced, outermost first.
        self.sealed: dict[Base, Node] = {}

    def give_up_sealed(self, tensors: Sequence[TorchTensor]) -> None:
        if nodes := {self.sealed[x.base] for x in tensors if x.base in self.sealed}:
            self.history.not_native |= nodes
            raise Replan

    def seal(self, x: Item, node: Node) -> None:
        if isinstance(x, TorchTensor):
            x.base.sealed = True
            self.sealed.setdefault(x.base, node)

    def _is_open(self, value: Item, home: Block | None) -> bool:
        """Whether a container passes through a node member by member. One from elsewhere passes only as itself."""
        is_local = isinstance(value, list) and self.homes.of(value) is home and not has_rows(value)
        return isinstance(value, tuple) or is_local

    def flatten(self, value: Item, home: Block | None, leaves: list[Item]) -> Item:
        """The value's structure, with None for each leaf."""
        if self._is_open(value, home):
            return like(value, [self.flatten(item, home, leaves) for item in value])
        leaves.append(value)
        return None

    def rebuild(self, structure: Item, leaves: Iterator[Item]) -> Item:
        if structure is None:
            return next(leaves)
        value = like(structure, [self.rebuild(item, leaves) for item in structure])
        self.homes.settle(value, t.current().cursor.block)
        return value

    def branch(self, node: Node, env: Env, condition: Item, if_true: Branch, if_false: Branch) -> Sequence[Item]:
        if isinstance(condition, Tensor) and (known := t.known_dims(t.cast(condition, BOOL))):
            answer = t.holds(known[0])
            condition = condition if answer is None else answer
        if not isinstance(condition, Tensor):
            return if_true() if condition else if_false()
        if node in self.history.not_native:
            raise IrregularControlFlow("what a branch's results share memory with depends on data")
        samples: dict[int, tuple[Item, list[Item]]] = {}
        while True:
            try:
                return self._native_branch(node, env, condition, if_true, if_false, samples)
            except TraceAgain:
                continue

    def _native_branch(
        self,
        node: Node,
        env: Env,
        condition: Tensor,
        if_true: Branch,
        if_false: Branch,
        samples: dict[int, tuple[Item, list[Item]]],
    ) -> list[Item]:
        outcomes: dict[Branch, dict[int, list[Item]]] = {}
        age = Base(condition, ()).age

        def trace_block(block: Branch) -> list[Tensor]:
            with private(env):
                values = block()
            outcome: dict[int, list[Item]] = {}
            for place, value in enumerate(values):
                if value is not UNINITIALIZED:
                    structure = self.flatten(value, t.current().cursor.block, outcome.setdefault(place, []))
                    if place not in samples and outcomes:
                        samples[place] = structure, outcome[place]
                        raise TraceAgain
                    if samples.setdefault(place, (structure, outcome[place]))[0] != structure:
                        raise IrregularControlFlow("the branches' results differ in structure")
            outcomes[block] = outcome
            tensors = []
            for place, (_, leaves) in sorted(samples.items()):
                for sample, leaf in zip(leaves, outcome.get(place, leaves), strict=True):
                    if isinstance(sample, _PASSED):
                        require_same_kind(sample, leaf)
                        tensors.append(to_tensor(leaf) if place in outcome else _placeholder(sample))
                    elif not same(sample, leaf):
                        raise IrregularControlFlow(f"a {type(leaf).__name__} depends on data")
            return tensors

        tensors = iter(mutation.cond(condition, lambda: trace_block(if_true), lambda: trace_block(if_false)))
        every = [leaf for outcome in outcomes.values() for leaves in outcome.values() for leaf in leaves]
        results: list[Item] = [UNINITIALIZED] * len(node.outputs)
        for place, (structure, leaves) in sorted(samples.items()):
            merged = []
            for index, sample in enumerate(leaves):
                options = [outcome[place][index] for outcome in outcomes.values() if place in outcome]
                passed = next(tensors) if isinstance(sample, _PASSED) else None
                if passed is None or (len(options) == 2 and same(*options)):
                    merged.append(options[0])
                else:
                    merged.append(from_tensor(passed, sample))
                    self.hide_sharing(node, merged[-1], options, every, age)
            results[place] = self.rebuild(structure, iter(merged))
        return results

    def hide_sharing(self, node: Node, result: Item, options: list[Item], every: list[Item], age: int) -> None:
        """Seal a result that may share memory with a tensor from outside its node, or with another result."""
        bases = [x.base for x in every if isinstance(x, TorchTensor)]
        for option in options:
            base = option.base if isinstance(option, TorchTensor) else None
            if base is not None and (base.age < age or base.sealed or bases.count(base) > 1):
                self.seal(result, node)
                self.seal(option, node)

    def append(self, items: list[Item], more: Sequence[Item]) -> bool:
        """Take an append, by the body of a native loop, to a list from just outside it."""
        appends = self.appends[-1] if self.appends else None
        if appends is None or appends.body is not t.current().cursor.block or not more:
            return False
        are_real = all(isinstance(item, TorchTensor) and not item.is_complex for item in more)
        if self.homes.of(items) is not appends.home or not are_real:
            return False
        if id(items) not in appends.lists:
            appends.lists[id(items)] = items, Rows(), []
            items.append(appends.lists[id(items)][1])
            raise TraceAgain  # The body may have read the list before this.
        appends.lists[id(items)][2].extend(more)
        return True
