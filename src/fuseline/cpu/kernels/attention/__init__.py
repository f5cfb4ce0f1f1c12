"""Attention, for many queries and for few."""

KINDS = ("fsl::attention", "fsl::span_attention")
