"""Standing in for onnxruntime in libraries that import it themselves."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from pathlib import Path

from fuseline.onnxruntime._tools import keep_tools_importable

_SUBMODULES = (
    "",
    ".capi",
    ".capi._pybind_state",
    ".capi.onnxruntime_inference_collection",
    ".capi.onnxruntime_pybind11_state",
)


def install() -> None:
    """Make `import onnxruntime` give this package, here and in every Python process that this one starts."""
    modules = {f"onnxruntime{name}": importlib.import_module(f"fuseline.onnxruntime{name}") for name in _SUBMODULES}
    if sys.modules.get("onnxruntime") not in (None, modules["onnxruntime"]):
        warnings.warn(
            "onnxruntime is already imported, and the modules that imported it go on using it. "
            "Call fuseline.onnxruntime.install() before importing them",
            stacklevel=2,
        )
    keep_tools_importable()
    sys.modules.update(modules)
    # multiprocessing hands `sys.path` to its workers, and any other child reads PYTHONPATH.
    folder = str(Path(__file__).with_name("_alias"))
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *(entry for entry in inherited if entry != folder)])
