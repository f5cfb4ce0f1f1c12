"""Readers and writers of model files. `read` picks the reader by a file's content, never by its name."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from fuseline import ir
from fuseline.errors import FormatError, FuselineError
from fuseline.formats.external import data_folders
from fuseline.formats.source import Port, Source

if TYPE_CHECKING:
    from fuseline.formats.onnx.parsed import ParsedModel

ModelFile: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview"

_HEAD = 4096
_BOM = rb"(\xef\xbb\xbf)?"
_IR_TEXT = re.compile(_BOM + rb"\s*(#|//|graph\s*\()")
_NOT_MODELS = {
    rb"\Z": "is empty",
    _BOM + rb"version https://git-lfs": "is a Git LFS pointer, not the model itself. Run `git lfs pull` to fetch it",
    _BOM + rb"\s*<(?i:!doctype|html|head|body|!--)": "is an HTML page, not a model. Download the raw file instead",
    _BOM + rb"\s*<\?xml": "is an XML document, such as a server's error message, not a model",
    rb"\x89FSL": "is a damaged .fsl file. Was it cut short, or copied as text?",
    rb'(?s:.{4})\0{4}\{\s*["}]': "is a safetensors file, which holds weights but no graph. Export the model to ONNX",
    rb"\x80[\x02-\x05]": "is a Python pickle, such as a state_dict, which holds no graph. Export the model to ONNX",
    _BOM + rb'\s*[{\[]\s*["{]': "is JSON, not a model",
    rb"GGUF": "is a GGUF file, which holds weights but no graph. Export the model to ONNX",
    rb"\x93NUMPY": "is a NumPy array, not a model",
    rb"\x89HDF": "is an HDF5 file, such as a Keras model. Convert it to ONNX",
    rb"(?s:.{4})TFL3": "is a TensorFlow Lite model. Convert it to ONNX",
    rb"(?s:.{4})ORTM": "is in onnxruntime's own .ort format. Use the .onnx file that it was made from",
    rb"\x1f\x8b": "is compressed with gzip. Unpack it first",
    rb"\xff\xfe|\xfe\xff": "is UTF-16 text. Save IR text as UTF-8",
}


def read(model: ModelFile | ir.Graph, threads: int = 1) -> Source:
    """The model in a file, in its bytes, or in a graph."""
    parsed = parse(model, threads)
    return parsed if isinstance(parsed, Source) else source_from(parsed, label_of(model))


def parse(model: ModelFile | ir.Graph, threads: int = 1) -> Source | ParsedModel:
    """The half of `read` that needs the files. An ONNX model's graph is left for `source_from`."""
    if isinstance(model, ir.Graph):
        from fuseline.formats.graphs import read_graph

        return _with_operators(read_graph(model))
    if not isinstance(model, (str, os.PathLike, bytes, bytearray, memoryview)):
        raise FormatError(f"a model is given as a path, as bytes or as an ir.Graph, not as {type(model).__name__}")
    path = Path(model) if isinstance(model, (str, os.PathLike)) else None
    try:
        with io.BytesIO(model) if path is None else path.open("rb") as file:  # type: ignore[arg-type]
            parsed = _parse_file(file, path, label_of(model), threads)
    except OSError as error:
        raise FormatError(f"cannot read {label_of(model)}: {error.strerror or error}") from None
    return _with_operators(parsed) if isinstance(parsed, Source) else parsed


def source_from(parsed: ParsedModel, label: str) -> Source:
    from fuseline.formats.onnx.reader import read_onnx

    with _loading(label):
        source = read_onnx(parsed)
    return _with_operators(source)


def _with_operators(source: Source) -> Source:
    from fuseline.formats.onnx.functions import define_operators

    define_operators(source.graph)
    return source


def label_of(model: object) -> str:
    return f"'{Path(model)}'" if isinstance(model, (str, os.PathLike)) else "the model"


def _parse_file(file: BinaryIO, path: Path | None, label: str, threads: int) -> Source | ParsedModel:
    head = file.read(_HEAD)
    file.seek(0)
    for pattern, problem in _NOT_MODELS.items():
        if re.match(pattern, head):
            raise FormatError(f"{label} {problem}")
    with _loading(label):
        if head.startswith(b"PK"):
            from fuseline.formats.torchscript.reader import read_zip

            return read_zip(file)
        if _IR_TEXT.match(head):
            return Source.from_graph(ir.parse(file.read().decode("utf-8-sig")))
        from fuseline.formats.onnx.parsed import ParsedModel

        return ParsedModel(file, data_folders(path) if path else (), threads=threads)


@contextmanager
def _loading(label: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise FormatError(f"cannot load {label}: its text is not UTF-8") from None
    except FuselineError as error:
        error.args = (f"cannot load {label}: {error}",)
        raise
