"""A `.fsl` file as a whole: writing one, and what can be had from one without reading its graph."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO

from fuseline import files
from fuseline.errors import FormatError
from fuseline.formats.fsl.container import MAGIC, Json, Reader, Writer, reporting_damage
from fuseline.formats.fsl.signature import decode_port, encode_port
from fuseline.runtime.saved import native

if TYPE_CHECKING:
    from fuseline.formats import ModelFile, Source
    from fuseline.runtime.session import Session
    from fuseline.runtime.shelf import Compiled


def write(file: BinaryIO, source: Source | None, versions: Sequence[Compiled], session: Session, **more: Json) -> None:
    """Only an entry of the disk cache can be without a `source`."""
    from fuseline.formats.fsl.source_writer import write_source

    writer, index = Writer(file), {"bounds": session.bounds, **more}
    if session.requested_threads == 1:
        index["threads"] = 1
    if versions:  # First, so that a start reads one stretch of the file.
        tag, threads = native.tag_of(session.target), session.threads
        index["native"] = {"tag": tag, "threads": threads, "versions": native.write_versions(versions, writer)}
    if source is not None:
        index["inputs"], index["outputs"] = (list(map(encode_port, ports)) for ports in (source.inputs, source.outputs))
        index["source"] = write_source(source, writer)
    writer.finish(index)


def save(path: str | os.PathLike[str], source: Source, versions: Sequence[Compiled], session: Session) -> None:
    with files.writing(path) as stream:
        write(stream, source, versions, session)


class SavedFile:
    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        with reporting_damage(reader.label):
            self.has_source = "source" in reader.index
            self.inputs = tuple(map(decode_port, reader.index.get("inputs", ())))
            self.outputs = tuple(map(decode_port, reader.index.get("outputs", ())))
            self.threads = 1 if reader.index.get("threads") == 1 else None
            self.bounds = {name: int(size) for name, size in reader.index["bounds"].items()}

    @classmethod
    def open(cls, model: ModelFile) -> SavedFile | None:
        """None for anything but a `.fsl` file. The other readers say what is wrong with that."""
        if isinstance(model, (bytes, bytearray, memoryview)):
            return cls(Reader.of_bytes(model)) if model[: len(MAGIC)] == MAGIC else None
        if not isinstance(model, (str, os.PathLike)) or not os.path.isfile(model):
            return None
        try:
            with open(model, "rb") as file:
                return cls(Reader.of_file(file, f"'{model}'")) if file.read(len(MAGIC)) == MAGIC else None
        except OSError as error:
            raise FormatError(f"cannot read '{model}': {error.strerror or error}") from None

    def source(self) -> Source:
        from fuseline.formats.fsl.source_reader import read_source

        if not self.has_source:
            raise FormatError(f"{self.reader.label} holds no graph. If it is from the disk cache, load the original")
        return read_source(self.reader, self.inputs, self.outputs)

    def stock(self, session: Session) -> bool:
        """Offer the session this file's code, if that fits it and is whole. Tells whether it did."""
        with suppress(FormatError), reporting_damage(self.reader.label):
            code = self.reader.index["native"]
            # Code that was made for several threads runs on any number of them.
            is_wide_enough = code["threads"] > 1 or session.threads == 1
            if code["tag"] == native.tag_of(session.target) and self.bounds == session.bounds and is_wide_enough:
                session.shelf.stock(native.read_versions(code["versions"], self.reader))
                return True
        return False
