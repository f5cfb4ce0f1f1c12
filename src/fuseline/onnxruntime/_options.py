"""`SessionOptions`, `RunOptions` and their enumerations."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fuseline.cancellation import Cancellation
from fuseline.onnxruntime._devices import OrtEpDevice, OrtExecutionProviderDevicePolicy
from fuseline.onnxruntime._environment import warn_of_missing
from fuseline.onnxruntime._errors import Refused
from fuseline.onnxruntime.capi import onnxruntime_pybind11_state as state
from fuseline.prims.define import Array


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class Edits:
    """The settings that change the model itself."""

    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    shared_weights: dict[str, Array] = field(default_factory=dict)  # A name that the model lacks is ignored.
    external_weights: dict[str, Array] = field(default_factory=dict)
    external_files: dict[str, bytes] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())


def _add_weight(weights: dict[str, Array], name: str, value: Any) -> None:
    if name in weights:
        raise Refused(f"a value for initializer '{name}' has already been added")
    weights[name] = np.asarray(value)


@dataclass(slots=True, eq=False)  # With slots, a misspelt field is an error, as it is in onnxruntime.
class SessionOptions:
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""

    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _edits: Edits = field(default_factory=Edits, init=False, repr=False)
    _has_providers: bool = field(default=False, init=False, repr=False)
    _is_load_cancelled: bool = field(default=False, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise Refused(f"SessionOptions does not have configuration with key: {key}")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._edits.sizes_by_name.setdefault(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._edits.sizes_by_denotation.setdefault(denotation.lower(), size)

    def add_initializer(self, name: str, value: Any) -> None:
        _add_weight(self._edits.shared_weights, name, value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        if len(names) != len(values):
            raise Refused(f"{len(names)} initializers are named, but {len(values)} are given")
        for name, value in zip(names, values, strict=True):
            _add_weight(self._edits.external_weights, name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise Refused(f"there are {len(names)} names, {len(buffers)} buffers and {len(lengths)} lengths")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            data = buffer if isinstance(buffer, bytes) else memoryview(buffer).tobytes()
            if name in self._edits.external_files:
                raise Refused(f"the file '{name}' has already been added")
            if not 0 <= length <= len(data):
                raise Refused(f"the file '{name}' is given a length of {length}, but its buffer has {len(data)} bytes")
            self._edits.external_files[name] = data[:length]

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        warn_of_missing([name])
        self._has_providers = True

    def add_provider_for_devices(self, devices: Sequence[OrtEpDevice], options: Mapping[str, str]) -> None:
        for device in devices:
            self.add_provider(device.ep_name, options)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Every policy ends at the CPU."""
        self._has_providers = True

    def set_provider_selection_policy_delegate(self, delegate: object) -> None:
        """It is never called, since there is nothing to choose."""
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def set_load_cancellation_flag(self, is_set: bool) -> None:
        self._is_load_cancelled = is_set

    def register_custom_ops_library(self, path: str) -> None:
        raise state.Fail(f"cannot load '{path}': Fuseline does not run libraries of custom operators")


def settings_of(options: SessionOptions) -> tuple[dict[str, str], Edits]:
    """The config entries and the edits. It is no method, since the class's public names are exactly onnxruntime's."""
    return options._entries, options._edits


@dataclass(slots=True, eq=False)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _cancellation: Cancellation = field(default_factory=Cancellation, init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """Stops the runs that have these options, and fails those that start while it is set."""
        return self._cancellation.is_set

    @terminate.setter
    def terminate(self, is_set: bool) -> None:
        self._cancellation.set(bool(is_set))

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise Refused(f"RunOptions does not have configuration with key: {key}")
        return self._entries[key]
