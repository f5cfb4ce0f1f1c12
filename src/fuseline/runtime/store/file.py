"""A `.fsl` file as a whole: writing one, and what can be had from one without reading its graph."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

from fuseline import formats
from fuseline.errors import FormatError, UnsupportedError
from fuseline.formats.fsl.container import MAGIC, Json, Reader, Writer, reporting_damage
from fuseline.formats.fsl.signature import decode_port, encode_port
from fuseline.runtime.store import native

if TYPE_CHECKING:
    from fuseline.formats import ModelFile, Source
    from fuseline.runtime.code_cache import VersionData, VersionKey
    from fuseline.runtime.session import Session


def write(
    file: BinaryIO,
    source: Source | None,
    versions: Sequence[VersionData],
    whole_calls: Collection[VersionKey],
    session: Session,
    **more: Json,
) -> None:
    """An entry of the disk cache has a `key`. It may be without a `source`, and holds no weight in two forms."""
    from fuseline.formats.fsl.source_writer import write_source
    from fuseline.runtime.store.unpacking import PackedStorages

    writer, index, is_entry = Writer(file), {"bounds": session.bounds, **more}, "key" in more
    if session.requested_threads == 1:
        index["threads"] = 1
    if session.precision:
        index["precision"] = session.precision
    if versions:  # First, so that a start reads one stretch of the file.
        tag, threads = native.tag_of(session.target), session.threads
        index["native"] = {
            "tag": tag,
            "threads": threads,
            "versions": native.write_versions(versions, whole_calls, writer),
        }
    if source is not None:
        index["inputs"], index["outputs"] = (list(map(encode_port, ports)) for ports in (source.inputs, source.outputs))
        index["source"] = write_source(
            source, writer, PackedStorages(session.weights, versions, writer) if is_entry else None
        )
        if is_entry and type(source) is formats.Source:
            index["metadata"] = dict(source.metadata)
    writer.finish(index)


class SavedFile:
    """For a file of the cache, `original` gives what it stands for, unless that has changed since."""

    def __init__(
        self, reader: Reader, original: Callable[[], ModelFile | None] | None = None, is_entry: bool = False
    ) -> None:
        self.reader, self._original, self._is_entry = reader, original, is_entry
        with reporting_damage(reader.label):
            self.has_source = "source" in reader.index
            self.inputs = tuple(map(decode_port, reader.index.get("inputs", ())))
            self.outputs = tuple(map(decode_port, reader.index.get("outputs", ())))
            self.threads = 1 if reader.index.get("threads") == 1 else None
            self.precision: str | None = reader.index.get("precision")
            self.operators = [str(kind) for kind in reader.index.get("operators", ())]
            self.graph_metadata: dict[str, str] | None = reader.index.get("metadata")  # Of a cached graph, no module.
            self.bounds = {name: int(size) for name, size in reader.index["bounds"].items()}

    @classmethod
    def open(cls, model: ModelFile) -> SavedFile | None:
        """None for anything but a `.fsl` file. The other readers say what is wrong with that."""
        if isinstance(model, (bytes, bytearray, memoryview)):
            return cls(Reader.copying(io.BytesIO(model), "the saved model")) if model[: len(MAGIC)] == MAGIC else None
        if not isinstance(model, (str, os.PathLike)) or not os.path.isfile(model):
            return None
        try:
            with open(model, "rb") as file:
                return cls(Reader.copying(file, f"'{model}'")) if file.read(len(MAGIC)) == MAGIC else None
        except OSError as error:
            raise FormatError(f"cannot read '{model}': {error.strerror or error}") from None

    def source(self) -> Source:
        from fuseline.formats.fsl.source_reader import read_source
        from fuseline.runtime.store.unpacking import read_packed

        if not self.has_source:
            raise FormatError(f"{self.reader.label} holds no graph. If it is from the disk cache, load the original")
        try:
            unpack = partial(read_packed, self.reader) if self._is_entry else None
            return read_source(self.reader, self.inputs, self.outputs, unpack)
        except FormatError:
            if self._original is None:
                raise
        if (original := self._original()) is None:
            raise FormatError("the model's file has changed, and its cached copy is damaged. Load it again")
        saved = SavedFile.open(original)
        return saved.source() if saved else formats.read(original)

    def require_operators(self, session: Session) -> None:
        if missing := [kind for kind in self.operators if kind not in session.operators.functions]:
            raise UnsupportedError(
                f"{self.reader.label} has custom operators. Load it with `operators` for {', '.join(missing)}"
            )

    def offer_code(self, session: Session) -> bool:
        """Offer the session this file's code, if that fits it and is whole. Tells whether it did."""
        with suppress(FormatError), reporting_damage(self.reader.label):
            code = self.reader.index["native"]
            # Code that was made for several threads runs on any number of them.
            is_wide_enough = code["threads"] > 1 or session.threads == 1
            has_same_options = (self.bounds, self.precision) == (session.bounds, session.precision)
            if code["tag"] == native.tag_of(session.target) and has_same_options and is_wide_enough:
                session.code.add_stored(native.read_versions(code["versions"], self.reader))
                return True
        return False
