"""What the passes and the runtime know of a back end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from enum import Flag, auto
from typing import Any, Generic, Protocol, TypeVar

from fuseline.ir.dims import Dim
from fuseline.ir.graph import Graph, Node, Value
from fuseline.ir.sealed import Contents
from fuseline.passes.buffers import MemoryPlan
from fuseline.prims.define import Array
from fuseline.random_streams import RandomStreams
from fuseline.structs import frozen
from fuseline.target import Target

ProgramT = TypeVar("ProgramT")


class Absorbs(Flag):
    """What fusion may put into a kernel's group besides the kernel's own node."""

    NOTHING = 0
    VIEWS = auto()  # Views of the operands that it reads from memory, if their last axis stays contiguous.
    PRODUCERS = auto()  # What computes its other operands, an element at a time.
    WIDENING = auto()  # Casts of those other operands from half precision, however often it reads an element.
    EPILOGUE = auto()  # Elementwise work on its result.


@frozen
class KernelSpec:
    """A kernel generator, with all that expansion, fusion and memory planning need to know of it."""

    kinds: Collection[str]
    # `emit(frame, node)` writes the code. It gives the number of units of work, and roughly the cycles that all take.
    emit: Callable[[Any, Node], tuple[Dim, Dim]]
    accepts: Callable[[Node, Target], bool] = lambda node, target: True
    cost: Callable[[Node, Target], float] = lambda node, target: 0  # In cycles. Of those that accept, the least wins.
    absorbs: Absorbs = Absorbs.NOTHING
    in_memory: Collection[int] = ()  # The operands that it reads through pointers, although it absorbs producers.
    is_inlined: bool = False  # Any kernel that absorbs producers can compute this node on the way.
    is_in_place: bool = False  # Its result starts as its first operand, of which it changes only some elements.
    # What its code depends on besides the group's structure, given the group's constant inputs: `frame.variant`.
    # Its `repr` is part of the key under which the kernel is stored.
    variant: Callable[[Node, Mapping[Value, Contents], Target], Hashable] = lambda node, constants, target: None

    def needs_memory(self, position: int) -> bool:
        return Absorbs.PRODUCERS not in self.absorbs or position in self.in_memory


class KernelSet:
    """A back end's kernels, for one target."""

    def __init__(self, specs_for: Callable[[str], Sequence[KernelSpec]], target: Target) -> None:
        self._specs_for, self._target = functools.cache(specs_for), target

    def accepts(self, node: Node) -> bool:
        return any(spec.accepts(node, self._target) for spec in self._specs_for(node.kind))

    def find(self, node: Node) -> KernelSpec | None:
        """The cheapest kernel for `node`. A kind's only kernel is not asked again: expansion has removed the rest."""
        specs = self._specs_for(node.kind)
        if len(specs) > 1:
            specs = [spec for spec in specs if spec.accepts(node, self._target)] or specs
        if len(specs) > 1:
            return min(specs, key=lambda spec: spec.cost(node, self._target))
        return specs[0] if specs else None

    def absorbs(self, node: Node, what: Absorbs) -> bool:
        return (spec := self.find(node)) is not None and what in spec.absorbs

    def is_inlined(self, node: Node) -> bool:
        return (spec := self.find(node)) is not None and spec.is_inlined


@frozen
class Pass:
    name: str
    run: Callable[[Graph, Backend[Any]], None]

    @classmethod
    def portable(cls, name: str, run: Callable[[Graph], None]) -> Pass:
        """A pass that does the same for every back end."""
        return cls(name, lambda graph, backend: run(graph))


@frozen
class Compilation(Generic[ProgramT]):
    """A program, which can be stored, and what is known of it only while its graph is at hand."""

    program: ProgramT
    plan: MemoryPlan  # Its constants are the program's weights.
    launches: Sequence[Node]  # The group that each kernel call runs.


class Backend(Protocol[ProgramT]):
    @property
    def target(self) -> Target: ...

    @property
    def threads(self) -> int: ...

    @property
    def passes(self) -> Sequence[Pass]: ...

    @property
    def kernels(self) -> KernelSet: ...

    def optimize(self, graph: Graph) -> None:
        """Run the passes over a primitive graph, in place. They may add guards."""

    def generate(self, graph: Graph) -> Compilation[ProgramT]:
        """The code of a graph that has been optimised."""

    def load(self, program: ProgramT, weights: Mapping[Any, Array], streams: RandomStreams) -> Callable[..., Any]:
        """A function from the graph's inputs to its outputs. It gives None for inputs that fail a guard."""
