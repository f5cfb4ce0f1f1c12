"""Execution providers, of which there is one, and the settings of the process, which have no effect."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

API_VERSION = "1.32.0"  # The release of onnxruntime whose behaviour is followed. Clients test it for features.
CPU_PROVIDER = "CPUExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return API_VERSION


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
