"""Execution providers, of which there is one, and the settings of the process, few of which have an effect."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from fuseline.onnxruntime.capi import onnxruntime_pybind11_state as state
from fuseline.target import host_target

API_VERSION = "1.32.0"  # The release of onnxruntime whose behaviour is followed. Clients test it for features.
CPU_PROVIDER = "CPUExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None

_global_threads = 0


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return API_VERSION


def get_build_info() -> str:
    return f"ORT Build Info: Fuseline, following onnxruntime {API_VERSION}, cpu={host_target().level}"


def print_debug_info() -> None:
    print(get_build_info(), f"available providers: {get_available_providers()}", sep="\n")


def has_collective_ops() -> bool:
    return False


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    global _global_threads
    _global_threads = intra_op_num_threads


def global_threads() -> int:
    """For a session without `use_per_session_threads`."""
    return _global_threads


def register_execution_provider_library(name: str, path: str) -> None:
    raise state.Fail(f"cannot load '{path}': Fuseline has no provider but the CPU's")


def unregister_execution_provider_library(name: str) -> None:
    raise state.Fail(f"no library is registered as '{name}'")


def set_default_logger_callback(callback: object, severity: int = 2) -> None:
    """Ignored: `FUSELINE_LOG` turns logs on."""


def set_default_logger_severity(severity: int) -> None:
    """Ignored: `FUSELINE_LOG` turns logs on."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Ignored: `FUSELINE_LOG` turns logs on."""


def disable_telemetry_events() -> None:
    """Fuseline has no telemetry."""


def enable_telemetry_events() -> None:
    """Fuseline has no telemetry."""


def preload_dlls(*libraries: object, **named: object) -> None:
    """There are no GPU libraries to load."""


def warn_of_missing(providers: Providers) -> None:
    """As in onnxruntime, a provider that is not there costs a warning, and the model runs on the CPU."""
    for provider in [providers] if isinstance(providers, str) else providers or ():
        name = provider[0] if isinstance(provider, (tuple, list)) and provider else provider
        if name != CPU_PROVIDER:
            warnings.warn(
                f"Specified provider '{name}' is not in available provider names. "
                f"Available providers: '{CPU_PROVIDER}'",
                stacklevel=3,
            )
