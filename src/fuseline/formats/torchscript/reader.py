"""Tells PyTorch's zip files apart, and reads the TorchScript ones."""

from __future__ import annotations

from contextlib import suppress
from typing import BinaryIO

from fuseline.errors import FormatError, FuselineError, UnsupportedError
from fuseline.formats.archive import Archive
from fuseline.formats.program import ModuleSource
from fuseline.formats.torchscript.code import CodeTable
from fuseline.formats.torchscript.unpickler import TRACED_INPUTS, Unpickler, names_in
from fuseline.ir.objects import ScriptObject
from fuseline.ir.types import TensorType

_NEWEST_VERSION = 10
_INSTEAD = "Build the module in Python and pass it to fuseline.compile, or save it with torch.export.save"
_PLAIN_DATA = ("torch._utils.", "torch._tensor.", "collections.", "numpy.", "argparse.", "_codecs.", "__builtin__.")


def read_zip(file: BinaryIO) -> ModuleSource:
    archive = Archive(file)
    records = archive.records
    if "archive_format" in records or "serialized_exported_program.json" in records:
        from fuseline.formats.fx.reader import read_exported

        return read_exported(archive)
    if ".data/extern_modules" in records:
        raise FormatError(f"it is a torch.package file, which holds Python code that is never run here. {_INSTEAD}")
    if "constants.pkl" in records and "data.pkl" in records:
        return _read_torchscript(archive)
    if "data.pkl" in records:
        raise FormatError(_describe_checkpoint(archive.read("data.pkl")))
    if "model.json" in records:
        raise UnsupportedError("it was saved by PyTorch 1.2 or older. Load and save it again with a later release")
    if all(entry.filename.endswith(".npy") for entry in records.values()) and records:
        raise FormatError("it is an .npz file of arrays, not a model")
    raise FormatError("it is a zip archive that holds no model that Fuseline can read")


def traced_input_types(file: BinaryIO) -> list[TensorType]:
    """Of the tensors that `forward` was traced with. None, for any other file or any other kind of argument."""
    with suppress(FuselineError):
        archive = Archive(file)
        traced = Unpickler(archive, CodeTable(archive, _NEWEST_VERSION)).load(TRACED_INPUTS)
        inputs = traced.get("forward") if isinstance(traced, dict) else None
        if isinstance(inputs, list) and all(isinstance(x, TensorType) for x in inputs):
            return inputs
    return []


def _describe_checkpoint(pickle: bytes) -> str:
    try:
        first = next(names_in(pickle), "")
        names = list(names_in(pickle))
    except ValueError:
        return "it is a damaged torch.save file"
    if any(name.startswith("torch.nn.") for name in names) or (
        pickle[2:3] == b"c" and not first.startswith(_PLAIN_DATA)
    ):
        return f"it is a whole module from torch.save, which needs the Python source of its classes. {_INSTEAD}"
    return f"it is a state_dict or checkpoint from torch.save, which holds weights but no graph. {_INSTEAD}"


def _read_torchscript(archive: Archive) -> ModuleSource:
    text = archive.read(".data/version" if ".data/version" in archive.records else "version").strip()
    if not text.isdigit() or len(text) > 9:
        raise FormatError("its version record is damaged")
    if int(text) > _NEWEST_VERSION:
        raise UnsupportedError(f"it has format version {int(text)}, and the newest known is {_NEWEST_VERSION}")
    code = CodeTable(archive, int(text))
    unpickler = Unpickler(archive, code)
    code.constants = unpickler.load("constants")
    root = unpickler.load("data")
    if not isinstance(root, ScriptObject):
        raise FormatError("'data.pkl' does not hold a module")
    extra = {name.removeprefix("extra/"): archive.read(name) for name in archive.records if name.startswith("extra/")}
    return ModuleSource.of(root, unrestored=unpickler.unrestored, extra_files=extra)
