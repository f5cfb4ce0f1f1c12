"""Fuseline: a JIT compiler for tensor graphs."""

import importlib as _importlib
import typing as _typing

from fuseline.collection import without_collection as _without_collection
from fuseline.errors import FuselineError
from fuseline.interrupts import whole_imports as _whole_imports

__all__ = ["FuselineError", "Model", "compile", "load"]

if _typing.TYPE_CHECKING:
    from fuseline.integrations.compiling import compile
    from fuseline.runtime.loading import load
    from fuseline.runtime.model import Model
else:
    # Imported when first used, so that a program that only wants `fuseline.ir` does not load LLVM.
    _HOMES = {"Model": "runtime.model", "compile": "integrations.compiling", "load": "runtime.loading"}

    def __getattr__(name):
        if name != "ir" and name not in _HOMES:
            raise AttributeError(f"module 'fuseline' has no attribute '{name}'")
        with _whole_imports(), _without_collection():
            module = _importlib.import_module(f"fuseline.{_HOMES.get(name, name)}")
        return module if name == "ir" else globals().setdefault(name, getattr(module, name))

    def __dir__():
        return sorted({*globals(), *__all__})
