"""How lowering tells the driver to try another way. None of these reaches a caller."""

from __future__ import annotations

from fuseline.errors import UnsupportedError


class Replan(Exception):
    """Lowering learnt something that changes a partition's inputs or its plan, so the call starts it again."""


class CannotLower(Replan):
    """The node at `position` among a partition's own is, or contains, one that native code cannot express."""

    def __init__(self, position: int, cause: UnsupportedError) -> None:
        super().__init__(position, cause)
        self.position, self.cause = position, cause


class NodeByNode(Replan):
    """This call must run a partition's nodes one at a time: they compute nothing, or write inputs that overlap."""


class TooManyForms(Replan):
    """A partition's inputs keep changing in structure, as strings and growing lists do."""
