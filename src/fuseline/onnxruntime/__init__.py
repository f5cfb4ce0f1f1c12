"""onnxruntime's Python API over Fuseline: `import fuseline.onnxruntime as ort`, or call `install()`."""

import importlib as _importlib
import sys as _sys
from types import ModuleType as _ModuleType

from fuseline.onnxruntime import _tools, capi
from fuseline.onnxruntime._binding import IOBinding
from fuseline.onnxruntime._devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtEpDevice,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
    create_and_register_allocator,
    create_and_register_allocator_v2,
    get_ep_devices,
)
from fuseline.onnxruntime._environment import (
    API_VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    register_execution_provider_library,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    unregister_execution_provider_library,
)
from fuseline.onnxruntime._install import install
from fuseline.onnxruntime._metadata import ModelMetadata, NodeArg
from fuseline.onnxruntime._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from fuseline.onnxruntime._session import InferenceSession
from fuseline.onnxruntime._values import OrtValue, copy_tensors
from fuseline.random_streams import set_seed

__version__ = version = API_VERSION
package_name = "onnxruntime"
cuda_version = ""


def __getattr__(name: str) -> _ModuleType:
    """`from onnxruntime import quantization` would otherwise look for the tool under this package's own name."""
    is_installed = _sys.modules.get("onnxruntime") is _sys.modules[__name__]
    if is_installed and name in _tools.TOOLS and _importlib.util.find_spec(f"onnxruntime.{name}"):
        return _importlib.import_module(f"onnxruntime.{name}")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
