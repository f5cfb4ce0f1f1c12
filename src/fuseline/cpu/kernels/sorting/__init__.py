"""Sorting and selection."""

KINDS = ("fsl::argsort", "fsl::position_of_rank")
