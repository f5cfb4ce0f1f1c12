"""The kernel generators. Each module that has one ends in `KERNELS`, its specs, and needs no other mention."""

from __future__ import annotations

import importlib
import pkgutil

from fuseline.passes.backend import KernelSpec


def kernel_specs() -> list[KernelSpec]:
    modules = (importlib.import_module(found.name) for found in pkgutil.iter_modules(__path__, f"{__name__}."))
    return [spec for module in modules for spec in getattr(module, "KERNELS", ())]
