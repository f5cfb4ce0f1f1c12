"""`InferenceSession`."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fuseline.errors import FuselineError, InputError
from fuseline.formats.source import Port
from fuseline.onnxruntime._binding import IOBinding
from fuseline.onnxruntime._devices import CPU_MEMORY, OrtEpDevice, OrtMemoryInfo, get_ep_devices
from fuseline.onnxruntime._environment import CPU_PROVIDER, Providers, warn_of_missing
from fuseline.onnxruntime._errors import TERMINATED, MissingInput, Refused, WrongType, translate
from fuseline.onnxruntime._loading import open_model
from fuseline.onnxruntime._metadata import ModelMetadata, NodeArg
from fuseline.onnxruntime._options import RunOptions, SessionOptions
from fuseline.onnxruntime._values import OrtValue
from fuseline.onnxruntime.capi import onnxruntime_pybind11_state as state
from fuseline.runtime.model import compile_ahead, inputs_of, metadata_of, output_ports, source_of

Names = Sequence[str] | None
Feed = Mapping[str, Any]


class InferenceSession:
    """onnxruntime's session, over any model that `fuseline.load` reads. It is compiled as it is made, if it can be.

    Clients subclass it, so an attribute either has onnxruntime's name and meaning, or is mangled.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, (str, os.PathLike, bytes, bytearray, memoryview)):
            raise WrongType(f"a model is given as a path or as bytes, not as {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            kind = type(sess_options)
            raise WrongType(f"sess_options must be Fuseline's SessionOptions, not {kind.__module__}.{kind.__name__}")
        warn_of_missing(providers)
        file = os.fspath(path_or_bytes) if isinstance(path_or_bytes, (str, os.PathLike)) else bytes(path_or_bytes)
        self._model_path = file if isinstance(file, str) else None
        self._model_bytes = None if isinstance(file, str) else file
        self._sess_options = sess_options or SessionOptions()
        self._sess = model = open_model(file, self._sess_options)
        self._inputs_meta = [NodeArg.of(port) for port in inputs_of(model)]
        self._outputs_meta = [NodeArg.of(port) for port in output_ports(model)]
        self._providers = [CPU_PROVIDER]
        self.__count = len(inputs_of(model))
        self.__in_order = operator.itemgetter(*(port.name for port in inputs_of(model))) if inputs_of(model) else tuple
        self.__places = {output.name: place for place, output in enumerate(self._outputs_meta)}
        if not self._sess_options.optimized_model_filepath:  # Tools make such a session only for its file.
            compile_ahead(model)

    def run(self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None) -> list[Any]:
        """The outputs that are named, or all of them. Each is a new array."""
        if run_options is not None:
            with run_options._cancellation:
                if run_options.terminate:
                    raise state.Fail(TERMINATED)
                return InferenceSession.run(self, output_names, input_feed)
        places = self.__find(output_names) if output_names else None
        try:
            arguments = self.__in_order(input_feed) if len(input_feed) == self.__count else None
        except KeyError:
            arguments = None
        if arguments is None:
            results = self.__call_by_name(input_feed)
        else:
            try:
                results = self._sess(arguments) if self.__count == 1 else self._sess(*arguments)
            except InputError:
                results = self.__call_by_name(input_feed)
            except FuselineError as error:
                raise translate(error) from None
        if results.__class__ is not tuple:
            return [results] if places is None else [results] * len(places)
        return list(results) if places is None else [results[place] for place in places]

    def __find(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise WrongType(f"output_names must be a list of names or None: write ['{names}']")
        try:
            return [self.__places[name] for name in names]
        except KeyError as error:
            known = ", ".join(map(repr, self.__places))
            raise state.InvalidArgument(f"Invalid output name: {error}. The model gives {known}") from None

    def __call_by_name(self, feed: Feed) -> Any:
        """The slow path, for a feed that overrides a weight, leaves out an optional input, or is invalid."""
        ports = {port.name: port for port in inputs_of(self._sess)}
        if missing := [name for name, port in ports.items() if name not in feed and "optional" not in port.containers]:
            raise MissingInput(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")
        if any(value is None for value in feed.values()):
            feed = self.__without_nones(feed)
        try:
            return self._sess(**{str(name): _as_declared(value, ports.get(name)) for name, value in feed.items()})
        except FuselineError as error:
            raise translate(error) from None

    def __without_nones(self, feed: Feed) -> Feed:
        """None stands for an input that is not given. Only one that the model reads is then missed."""
        given, source = {name: x for name, x in feed.items() if x is not None}, source_of(self._sess)
        unused = {value.name for value in source.graph.inputs if not value.uses and value not in source.graph.outputs}
        for port in inputs_of(self._sess):
            if port.name in given or "optional" in port.containers:
                continue
            if port.name not in unused:
                raise state.Fail(f"Missing Input: {port.name}. It is None, but is not optional")
            shape = [size if isinstance(size, int) else 1 for size in port.shape or ()]
            given[port.name] = [] if port.containers else np.zeros(shape, port.dtype)
        return given

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        feed = {name: value.numpy() for name, value in input_dict_ort_values.items()}
        return [OrtValue(result) for result in InferenceSession.run(self, output_names, feed, run_options)]

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run in another thread, which then calls `callback(outputs, user_data, error_text)`."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, problem = InferenceSession.run(self, output_names, feed, run_options), ""
            except FuselineError as error:
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if run_options is None:
            return iobinding.run(self._sess, lambda names, feed: InferenceSession.run(self, names, feed))
        with run_options._cancellation:
            if run_options.terminate:
                raise Refused(TERMINATED)
            return InferenceSession.run_with_iobinding(self, iobinding)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [CPU_MEMORY] * len(self._inputs_meta)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [CPU_MEMORY] * len(self._outputs_meta)

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        return get_ep_devices() * len(self._inputs_meta)

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in source_of(self._sess).defaults]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(metadata_of(self._sess))

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Providers = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        warn_of_missing(providers)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    def enable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """The CPU's provider has none."""

    def get_tuning_results(self) -> list[Any]:
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        """Only providers for GPUs are tuned."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Only providers for GPUs capture graphs."""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def end_profiling(self) -> str:
        """No profile is written, so there is no file to name."""
        return ""


def _as_declared(value: Any, port: Port | None) -> Any:
    """onnxruntime does not check a scalar's rank, so clients pass one with shape (1,)."""
    is_scalar = port is not None and port.shape == () and not port.containers
    if is_scalar and isinstance(value, (np.ndarray, OrtValue)) and np.asarray(value).size == 1:
        return np.asarray(value).reshape(())
    return value[0] if is_scalar and isinstance(value, list) and len(value) == 1 else value
