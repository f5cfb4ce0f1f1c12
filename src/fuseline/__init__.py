"""Fuseline: a JIT compiler for tensor graphs."""

from fuseline.errors import FuselineError
from fuseline.integrations.compiling import compile
from fuseline.runtime.loading import load
from fuseline.runtime.model import Model

__all__ = ["FuselineError", "Model", "compile", "load"]
