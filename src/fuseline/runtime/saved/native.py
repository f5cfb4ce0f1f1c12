"""The half of a `.fsl` file that is a cache: machine code and packed weights, for one build on one kind of CPU.

Only the build that wrote it ever reads it, so its layout is no part of the format's promise.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import llvmlite
import numpy as np

from fuseline import system
from fuseline.cpu.launch.links import Descriptor, Link, Program, Service, Weight
from fuseline.formats.fsl.container import Json, Reader, Span, Writer
from fuseline.formats.fsl.signature import decode_dim, encode_dim
from fuseline.runtime.premises import Premises, Step
from fuseline.runtime.shelf import Compiled, Label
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


def tag_of(target: Target) -> Json:
    """All that must be the same for stored code to run."""
    return {
        "build": running_build(),
        "python": f"{sys.implementation.cache_tag}{getattr(sys, 'abiflags', '')}",
        "numpy": np.__version__,
        "llvmlite": llvmlite.__version__,
        "target": dataclasses.asdict(target),
    }


def write_versions(versions: Iterable[Compiled], writer: Writer) -> Span:
    return writer.add_json([_encode(compiled, writer) for compiled in versions])


def read_versions(span: Span, reader: Reader) -> list[tuple[Label, functools.partial[Compiled]]]:
    """Each version's label, and a function that reads the rest."""
    labels = [(_decode_label(record["label"]), record) for record in reader.json(span)]
    return [(label, functools.partial(_decode, label, record, reader)) for label, record in labels]


def _encode(compiled: Compiled, writer: Writer) -> Json:
    def encode_link(link: Link) -> Json:
        if isinstance(link, Weight):
            weight = compiled.weights[link]
            is_table = link.packing is None and weight.nbytes > system.HUGE_PAGE
            return ["table" if is_table else "weight", writer.add(weight, compiled.checksums.get(link))]
        if isinstance(link, Descriptor):
            return ["dtype", link.dtype.name]
        assert isinstance(link, Service)
        return ["service", link.name]

    program = compiled.program
    return {
        "label": _encode_label(compiled.label),
        "image": writer.add_bytes(program.image),
        "pool": writer.add_bytes(compiled.pool),
        "links": list(map(encode_link, program.links)),
        "messages": program.messages,
        "counts": [program.kernels, compiled.launches, compiled.arena_bytes],
    }


def _decode(label: Label, record: Json, reader: Reader) -> Compiled:
    links: list[Link] = []
    weights = {}
    for kind, detail in record["links"]:  # First, so that a table of embeddings is never resident beside the rest.
        if kind == "table":
            reader.check_only(detail)
    for place, (kind, detail) in enumerate(record["links"]):
        if kind in ("weight", "table"):
            links.append(Weight(place))
            weights[Weight(place)] = reader.blob(detail)
        else:
            links.append(Descriptor(np.dtype(detail)) if kind == "dtype" else Service[detail])
    kernels, launches, arena_bytes = record["counts"]
    program = Program(reader.blob(record["image"]).tobytes(), tuple(links), tuple(record["messages"]), kernels)
    return Compiled(label, program, weights, launches, arena_bytes, pool=reader.blob(record["pool"]).tobytes())


def _encode_label(label: Label) -> Json:
    inputs = [[name, dtype.name, list(map(encode_dim, shape))] for name, dtype, shape in label.premises.inputs]
    steps = [[s.kind, s.origin, s.place, list(map(encode_dim, s.sizes)), s.content] for s in label.premises.steps]
    return [inputs, steps, label.is_whole_call, label.trace, label.symbols]


def _decode_label(encoded: Json) -> Label:
    inputs, steps, is_whole_call, trace, symbols = encoded
    premises = Premises(
        tuple((name, np.dtype(dtype), tuple(map(decode_dim, shape))) for name, dtype, shape in inputs),
        tuple(Step(kind, at, place, tuple(map(decode_dim, sizes)), text) for kind, at, place, sizes, text in steps),
    )
    return Label(premises, is_whole_call, trace, tuple(map(tuple, symbols)))
