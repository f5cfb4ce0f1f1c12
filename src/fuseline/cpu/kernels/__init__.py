"""The kernel generators. Each module that has one ends in `KERNELS`, its specs, and needs no other mention.

A package of them names its `KINDS`, and is imported only for a graph that has one.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import sys
from types import ModuleType

from fuseline.passes.backend import KernelSpec


@functools.cache
def _members(package: str, *path: str) -> list[ModuleType]:
    return [importlib.import_module(found.name) for found in pkgutil.iter_modules(path, f"{package}.")]


def kernels_for(kind: str, package: str = __name__) -> list[KernelSpec]:
    specs = []
    for module in _members(package, *sys.modules[package].__path__):
        specs += [spec for spec in getattr(module, "KERNELS", ()) if kind in spec.kinds]
        if kind in getattr(module, "KINDS", ()):
            specs += kernels_for(kind, module.__name__)
    return specs
