"""The other path by which clients import the exception classes and the options."""

from fuseline.onnxruntime._environment import get_all_providers, get_available_providers, get_device
from fuseline.onnxruntime._options import GraphOptimizationLevel, RunOptions, SessionOptions
from fuseline.onnxruntime.capi.onnxruntime_pybind11_state import *
