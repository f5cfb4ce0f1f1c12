"""The half of a `.fsl` file that is a cache: machine code and packed weights, for one build on one kind of CPU.

Only the build that wrote it ever reads it, so its layout is no part of the format's promise.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import io
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

import llvmlite
import numpy as np

from fuseline import system
from fuseline.cpu.launch.links import Dtypes, KeyStream, Link, Program, Service, Weight
from fuseline.errors import FuselineError
from fuseline.formats.fsl.container import Json, Reader, Span, Writer
from fuseline.formats.fsl.signature import decode_dim, encode_dim
from fuseline.runtime.code_cache import VersionData, VersionKey
from fuseline.runtime.signature import Guard, Signature
from fuseline.target import Target


def digest_of_package() -> str:
    """Every start pays for this, so it does without a `Path` for each file."""
    root, digest = str(Path(__file__).parents[2]), hashlib.sha256()
    paths = []
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__"]
        # A frozen application ships bytecode in place of source.
        paths += [folder + os.sep + name for name in names if name.endswith((".py", ".pyc"))]
    for path in sorted(paths):
        with open(path, "rb", buffering=0) as file:
            content = file.readall()
        digest.update(b"%a%d:%b" % (path[len(root) :], len(content), content))
    return digest.hexdigest() if paths else _UNKNOWN_BUILD


_UNKNOWN_BUILD = os.urandom(16).hex()  # Matches no other process.
running_build = functools.cache(digest_of_package)


def require_one_build() -> None:
    """Modules are imported late, so after an upgrade in place this process may be a mixture of two builds."""
    if digest_of_package() != running_build():
        raise FuselineError("Fuseline's own files have changed since the process started")


def _onnx_version() -> str:
    return getattr(sys.modules.get("onnx"), "__version__", None) or system.package_version("onnx")


def tag_of(target: Target) -> Json:
    """All that must be the same for stored code to run."""
    return {
        "build": running_build(),
        "python": f"{sys.implementation.cache_tag}{getattr(sys, 'abiflags', '')}",
        "numpy": np.__version__,
        "llvmlite": llvmlite.__version__,
        "onnx": _onnx_version(),  # Its schemas define some operators.
        "target": dataclasses.asdict(target),
    }


def write_versions(versions: Iterable[VersionData], whole_calls: Collection[VersionKey], writer: Writer) -> Span:
    return writer.add_json([_encode(data, data.key in whole_calls, writer) for data in versions])


def read_versions(span: Span, reader: Reader) -> list[tuple[VersionKey, bool, functools.partial[VersionData]]]:
    """Each version's key, whether it is a whole call, and a function that reads the rest."""
    keys = [(_decode_key(record["key"]), record) for record in reader.json(span)]
    return [(key, record["is_whole_call"], functools.partial(_decode, key, record, reader)) for key, record in keys]


def _encode(data: VersionData, is_whole_call: bool, writer: Writer) -> Json:
    def encode_link(link: Link) -> Json:
        if isinstance(link, Weight):
            weight = data.weights[link]
            is_table = link.packing is None and weight.nbytes > system.HUGE_PAGE
            return ["table" if is_table else "weight", writer.add(weight, data.checksums.get(link))]
        if isinstance(link, Dtypes):
            return ["dtypes", [dtype.name for dtype in link.dtypes]]
        if isinstance(link, KeyStream):
            return ["stream", link.name]
        assert isinstance(link, Service)
        return ["service", link.name]

    program = data.program
    return {
        "key": _encode_key(data.key),
        "is_whole_call": is_whole_call,
        "image": writer.add_bytes(b"".join(program.objects)),
        "object_sizes": list(map(len, program.objects)),
        "pool": writer.add_bytes(data.pool),
        "links": list(map(encode_link, program.links)),
        "messages": program.messages,
        "counts": [program.kernels, data.launches, data.arena_bytes],
    }


def _decode(key: VersionKey, record: Json, reader: Reader) -> VersionData:
    links: list[Link] = []
    weights = {}
    for kind, detail in record["links"]:  # First, so that a table of embeddings is never resident beside the rest.
        if kind == "table":
            reader.check_only(detail)
    for place, (kind, detail) in enumerate(record["links"]):
        if kind in ("weight", "table"):
            links.append(Weight(place))
            weights[Weight(place)] = reader.blob(detail)
        elif kind == "dtypes":
            links.append(Dtypes(tuple(map(np.dtype, detail))))
        else:
            links.append(KeyStream(detail) if kind == "stream" else Service[detail])
    kernels, launches, arena_bytes = record["counts"]
    image = io.BytesIO(reader.blob(record["image"]).tobytes())
    program = Program(tuple(map(image.read, record["object_sizes"])), tuple(links), tuple(record["messages"]), kernels)
    return VersionData(key, program, weights, launches, arena_bytes, pool=reader.blob(record["pool"]).tobytes())


def _encode_key(key: VersionKey) -> Json:
    inputs = [[name, dtype.name, list(map(encode_dim, shape))] for name, dtype, shape in key.signature.inputs]
    guards = [[s.kind, s.origin, s.place, list(map(encode_dim, s.sizes)), s.content] for s in key.signature.guards]
    aliases = [[place, list(map(encode_dim, extent))] for place, extent in key.signature.aliases]
    return [inputs, guards, aliases, key.digest, key.symbols, key.route]


def _decode_key(encoded: Json) -> VersionKey:
    inputs, guards, aliases, digest, symbols, route = encoded
    signature = Signature(
        tuple((name, np.dtype(dtype), tuple(map(decode_dim, shape))) for name, dtype, shape in inputs),
        tuple(Guard(kind, at, place, tuple(map(decode_dim, sizes)), text) for kind, at, place, sizes, text in guards),
        tuple((place, tuple(map(decode_dim, extent))) for place, extent in aliases),
    )
    return VersionKey(signature, digest, tuple(map(tuple, symbols)), route)
