"""Fuseline: a JIT compiler for tensor graphs."""

from fuseline.errors import FuselineError

__all__ = ["FuselineError"]
