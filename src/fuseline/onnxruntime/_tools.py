"""Finds the tools of an installed onnxruntime, which are Python, once Fuseline has taken the package's name."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")

_EXTENSION = "onnxruntime_pybind11_state"
_extensions: list[ModuleType] = []  # It can be initialised only once.


def _installed_folder() -> str | None:
    """Each entry is searched alone, since the first match of all is the module that `install()` put in front."""
    specs = (PathFinder.find_spec("onnxruntime", [entry]) for entry in sys.path)
    folders = (spec.submodule_search_locations for spec in specs if spec and spec.origin)
    return next((folder[0] for folder in folders if folder), None)


class ToolFinder:
    """For `sys.meta_path`. A tool that it does not find is then looked for in `fuseline.onnxruntime`."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, tool = name.partition(".")
        folder = _installed_folder() if package == "onnxruntime" and tool in TOOLS else None
        return PathFinder.find_spec(name, [folder]) if folder else None

    @staticmethod
    def find_distributions(context: Any) -> list[Any]:
        """optimum takes a package without metadata for one that is missing. A list of every package gets nothing."""
        if context.name != "onnxruntime" or _installed_folder():
            return []
        from fuseline.onnxruntime._distribution import StandIn

        return [StandIn()]


def keep_tools_importable() -> None:
    """Called before Fuseline's modules take the place of onnxruntime's."""
    imported = sys.modules.get(f"onnxruntime.capi.{_EXTENSION}")
    if imported and not imported.__name__.startswith("fuseline."):
        _extensions.append(imported)
    if ToolFinder not in sys.meta_path:
        sys.meta_path.insert(0, ToolFinder)


def installed_extension() -> ModuleType | None:
    """onnxruntime's native module, in which its quantiser packs weights. No model ever runs in it."""
    if not _extensions and (folder := _installed_folder()):
        spec = PathFinder.find_spec(f"{__name__}.{_EXTENSION}", [os.path.join(folder, "capi")])
        if spec and spec.loader:
            spec.loader.exec_module(extension := importlib.util.module_from_spec(spec))
            _extensions.append(extension)
    return _extensions[0] if _extensions else None
