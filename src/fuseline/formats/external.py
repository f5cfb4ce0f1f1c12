"""Where an ONNX model's external data may be. The rule is onnxruntime's: a model cannot name a file elsewhere."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from fuseline.errors import FormatError


def data_folders(model: Path) -> tuple[Path, Path]:
    """The model's folder, and that of the file it links to. Hugging Face's cache keeps the data in the second."""
    return Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent


def locate(location: str, folders: Sequence[Path]) -> Path:
    """The file that `location` names in the first of `folders`. With its links followed, it must be under one."""
    what = f"external data file '{location}'"
    path = Path(os.path.realpath(folders[0] / location))
    if PureWindowsPath(location).anchor or not any(map(path.is_relative_to, folders)):
        raise FormatError(
            f"{what} is outside the model's folder: its path must be relative and stay inside, links included. "
            f"Move or copy the data into '{folders[0]}'"
        )
    # The name is tested as written: `realpath` stops following links at a cycle, and may give a path that exists.
    if not os.path.isfile(folders[0] / location):
        raise FormatError(f"{what} is missing: it must be beside the model, in '{folders[0]}'")
    return path
