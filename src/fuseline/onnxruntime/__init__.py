"""onnxruntime's Python API over Fuseline: `import fuseline.onnxruntime as ort`, or call `install()`."""

from fuseline.onnxruntime import capi
from fuseline.onnxruntime._binding import IOBinding, OrtValue
from fuseline.onnxruntime._environment import (
    API_VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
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
from fuseline.random_streams import set_seed

__version__ = API_VERSION
