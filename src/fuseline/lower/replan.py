"""How a partition asks the host to try another way, and what is kept from one try to the next."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from fuseline.errors import UnsupportedError
from fuseline.ir.graph import Node
from fuseline.trace import IrregularControlFlow

_MOST_LENGTHS = 2


class KeepsChanging(IrregularControlFlow):
    """A node could be lowered, but only for this call's values."""


@dataclass
class History:
    """What earlier lowerings of a model have learnt.

    not_native: the branches and loops that cannot be native, since a later write needs to know what shares memory.
    lengths: for each operator on containers or unrolled loop, the lengths or values that it has fixed under guards.
    """

    not_native: set[Node] = field(default_factory=set)
    lengths: dict[Node, set[Hashable]] = field(default_factory=dict)

    def fix_length(self, node: Node, length: Hashable) -> None:
        """Each length costs a compilation, so the third sends the node to the host."""
        seen = self.lengths.setdefault(node, set())
        seen.add(length)
        if len(seen) > _MOST_LENGTHS:
            raise KeepsChanging("its length or its operands keep changing, and each change would cost a compilation")


class Replan(Exception):
    """Lowering learnt something that changes a partition's inputs or its plan, so the call starts it again."""


class CannotLower(Replan):
    """The node at `position` among a partition's own is, or contains, one that native code cannot express."""

    def __init__(self, position: int, cause: UnsupportedError) -> None:
        super().__init__(position, cause)
        self.position, self.cause = position, cause


class NodeByNode(Replan):
    """This call must run a partition's nodes one at a time, as when they write inputs that overlap."""


class NothingToCompute(NodeByNode):
    """A partition's nodes have no work for native code."""


class TooManyForms(Replan):
    """A partition's inputs keep changing in structure, as strings and growing lists do."""
