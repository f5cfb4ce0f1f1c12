"""The other path by which clients import the exception classes, the options and the functions."""

from typing import Any

from fuseline.onnxruntime._devices import *
from fuseline.onnxruntime._environment import *
from fuseline.onnxruntime._metadata import ModelMetadata, NodeArg
from fuseline.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from fuseline.onnxruntime._tools import installed_extension
from fuseline.onnxruntime._values import OrtValue
from fuseline.onnxruntime.capi.onnxruntime_pybind11_state import *
from fuseline.random_streams import set_seed


def __getattr__(name: str) -> Any:
    """What onnxruntime's tools take from its native module: the packing of weights, and its operators' schemas."""
    if name.startswith(("quantize_", "get_all_op")) and (extension := installed_extension()):
        return getattr(extension, name)
    raise AttributeError(f"Fuseline's onnxruntime.capi._pybind_state has no '{name}'")
