"""Gaussian elimination."""

KINDS = ("fsl::eliminate",)
