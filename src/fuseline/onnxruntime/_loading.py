"""Loading a model as its `SessionOptions` ask."""

from __future__ import annotations

import os

from fuseline.collection import without_collection
from fuseline.errors import FuselineError, reporting_memory
from fuseline.interrupts import whole_imports
from fuseline.onnxruntime._environment import global_threads
from fuseline.onnxruntime._errors import translate
from fuseline.onnxruntime._options import SessionOptions, settings_of
from fuseline.onnxruntime.capi import onnxruntime_pybind11_state as state
from fuseline.runtime.loading import load, runner_for
from fuseline.runtime.model import Model, model_of
from fuseline.runtime.session import Session


def open_model(model: str | bytes, options: SessionOptions) -> Model:
    if isinstance(model, str) and not os.path.exists(model):
        raise state.NoSuchFile(f"cannot load '{model}': the file doesn't exist")
    entries, edits = settings_of(options)
    if entries.get("session.disable_cpu_ep_fallback") == "1":
        raise state.Fail("session.disable_cpu_ep_fallback forbids running on the CPU, which is the only provider")
    copy = os.fspath(options.optimized_model_filepath)
    if copy and entries.get("session.save_model_format", "ORT" if copy.endswith(".ort") else "ONNX") == "ORT":
        raise state.Fail(f"cannot write '{copy}': Fuseline does not have onnxruntime's .ort format")
    data_folder = entries.get("session.model_external_initializers_file_folder_path")
    threads = max(options.intra_op_num_threads if options.use_per_session_threads else global_threads(), 0) or None
    try:
        if not (edits or copy or data_folder):
            loaded = load(model, threads=threads)
        else:
            with whole_imports(), reporting_memory(), without_collection():
                from fuseline.onnxruntime._editing import EditedModel

                edited = EditedModel(model, edits, data_folder)
                loaded = model_of(runner_for(edited.source(), Session(threads)))
                if copy:  # Callers load this file next time, so it must exist. Fuseline has no use for a rewritten one.
                    edited.save(copy)
    except FuselineError as error:
        raise translate(error) from None
    if options._is_load_cancelled:
        raise state.ModelLoadCanceled("loading was cancelled by set_load_cancellation_flag")
    return loaded
