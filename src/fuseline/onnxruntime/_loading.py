"""Loading a model as its `SessionOptions` ask."""

from __future__ import annotations

import os

from fuseline import files
from fuseline.errors import FuselineError
from fuseline.onnxruntime._errors import translate
from fuseline.onnxruntime._options import SessionOptions, settings_of
from fuseline.onnxruntime.capi import onnxruntime_pybind11_state as state
from fuseline.runtime.loading import load
from fuseline.runtime.model import Model


def open_model(model: str | bytes, options: SessionOptions) -> Model:
    if isinstance(model, str) and not os.path.exists(model):
        raise state.NoSuchFile(f"cannot load '{model}': the file doesn't exist")
    entries, edits = settings_of(options)
    if entries.get("session.disable_cpu_ep_fallback") == "1":
        raise state.Fail("session.disable_cpu_ep_fallback forbids running on the CPU, which is the only provider")
    data_folder = entries.get("session.model_external_initializers_file_folder_path")
    if edits or options.optimized_model_filepath or data_folder:
        from fuseline.onnxruntime._editing import edit

        model = edit(model, edits, data_folder)
    try:
        loaded = load(model, threads=options.intra_op_num_threads if options.intra_op_num_threads > 0 else None)
    except FuselineError as error:
        raise translate(error) from None
    if options.optimized_model_filepath and isinstance(model, bytes):
        try:  # Callers load this file next time, so it must exist. Fuseline has no use for a rewritten one.
            with files.writing(options.optimized_model_filepath) as file:
                file.write(model)
        except FuselineError as error:
            raise state.Fail(*error.args) from None
    return loaded
