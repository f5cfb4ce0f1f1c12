"""Starting an ONNX model from the code of another that differs only in its weights, without compiling anything.

A recipe has that code, and the steps that made its weights from the file's. Each must turn out as it did then.
`recorder.py` makes one.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from fuseline import log
from fuseline.cpu.launch.links import Weight
from fuseline.ir.sealed import Slot, Step, types_of
from fuseline.parallel import map_in_shares
from fuseline.runtime.store.cache import key_prefix

if TYPE_CHECKING:
    from fuseline.formats import Port
    from fuseline.formats.onnx.parsed import ParsedModel
    from fuseline.ir.types import DType
    from fuseline.prims.define import Array
    from fuseline.runtime.code_cache import VersionData
    from fuseline.runtime.session import Session


class _Unfit(Exception):
    """The recipe does not hold for these weights."""


class Job(NamedTuple):
    """Steps that need no other job's results. Each comes with the weights that are needed no more after it."""

    steps: list[tuple[Step, list[int]]]
    bytes_read: int
    name: str  # Of the first constant that it reads.


class Recipe(NamedTuple):
    """The model's own arrays are the weights with the first numbers."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    pinned: dict[int, bytes]  # The digest of each array that no other can replace.
    jobs: list[Job]
    placed: dict[Weight, int]  # The weight that each of these links is packed from.
    version: VersionData  # With the rest of its weights.

    def follow(self, arrays: Sequence[Array], session: Session) -> VersionData | None:
        """The version with other weights, if it holds for them."""
        weights = dict(enumerate(arrays))
        try:
            if any(digest_of(arrays[number]) != digest for number, digest in self.pinned.items()):
                raise _Unfit("a tensor that is compiled in has other values")
            sizes = [job.bytes_read for job in self.jobs]
            map_in_shares(lambda: partial(_run, weights), self.jobs, sizes, session.threads)
        except Exception as error:  # A step may run before the question that rules out its error.
            log.write("cache", f"the code of a model with other weights does not fit: {error}")
            return None
        links = [link for link in self.version.program.links if isinstance(link, Weight)]
        wanted = [
            (weights[self.placed[link]], link.packing) if link in self.placed else (self.version.weights[link], _copied)
            for link in links
        ]
        weights.clear()
        packed = session.weights.place_all(wanted, session.threads)
        return replace(self.version, weights=dict(zip(links, packed, strict=True)))


def recipe_key(model: ParsedModel, session: Session) -> str:
    return f"{hashlib.sha256(key_prefix(session, None).encode() + model.architecture()).hexdigest()[:32]}.recipe"


def digest_of(array: Array) -> bytes:
    content = ascii(array.tolist()).encode() if array.dtype == object else array.reshape(-1).view("u1").data
    return hashlib.sha256(content).digest()


def _run(weights: dict[int, Array], job: Job) -> None:
    for step, finished in job.steps:
        results = step.function(*[weights[x.number] if type(x) is Slot else x for x in step.operands])
        if (repr(results) if step.results is None else types_of(results)) != step.outcome:
            raise _Unfit(f"it assumed something of '{job.name}' that does not hold ({step.function.__name__})")
        if step.results:
            weights.update(zip(step.results, results, strict=True))
        for number in finished:
            del weights[number]


def _copied(array: Array, allocate: Callable[[tuple[int, ...], DType], Array]) -> Array:
    """For a weight that is packed already, but not aligned."""
    (placed := allocate(array.shape, array.dtype))[...] = array
    return placed
