"""ONNX's protobuf classes, without the rest of the `onnx` package, which takes four times as long to import."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING

_MODULE = "onnx.onnx_ml_pb2"


def _generated_module() -> ModuleType:
    """It is left out of `sys.modules`, so a later `import onnx` goes as it always does."""
    package = None if "onnx" in sys.modules else find_spec("onnx")
    spec = package and PathFinder.find_spec(_MODULE, package.submodule_search_locations)
    if not spec or not spec.loader:
        return importlib.import_module(_MODULE)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as protos
else:
    protos = _generated_module()

__all__ = ["protos"]
