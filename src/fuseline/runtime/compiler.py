"""From a primitive graph to machine code with its weights in place."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from fuseline.collection import without_collection
from fuseline.cpu.launch.links import Link, Service, Weight
from fuseline.errors import reporting_memory
from fuseline.formats.fsl.container import checksum
from fuseline.interrupts import whole_imports
from fuseline.ir.sealed import placed
from fuseline.runtime.code_cache import Symbols, VersionData, VersionKey
from fuseline.runtime.signature import Signature

if TYPE_CHECKING:
    from fuseline.ir.graph import Graph, Node
    from fuseline.passes.buffers import MemoryPlan
    from fuseline.prims.define import Array
    from fuseline.runtime.session import Session

# One compilation at a time in a process, and none under way at a fork, whose child would inherit LLVM half-way.
COMPILING = threading.RLock()
_LINKING = threading.RLock()
if hasattr(os, "register_at_fork"):
    for _lock in _LINKING, COMPILING:  # A fork takes the last one first, as a compilation does.
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def linking() -> Iterator[None]:
    """Around work that only links stored code, and so need not wait for another model's compilation."""
    with _LINKING, whole_imports(), reporting_memory():
        yield


@contextmanager
def compiling() -> Iterator[None]:
    """Around whatever reads a source, traces or compiles: the work that imports the rest of Fuseline."""
    with COMPILING, whole_imports(), reporting_memory(), without_collection():
        yield


def place_weights(links: Sequence[Link], plan: MemoryPlan, session: Session) -> dict[Weight, Array]:
    """Takes the arrays out of the plan's constants, so that a folded weight is freed as soon as it is packed."""
    from fuseline.cpu.launch.guard_pages import guarded_copy

    wanted = [link for link in links if isinstance(link, Weight)]
    constants = [cast("Node", plan.constants[link.number].node) for link in wanted]
    arrays = [(placed(node.attrs["value"], link), link.packing) for node, link in zip(constants, wanted, strict=True)]
    for constant in constants:
        constant.attrs = {}
    packed, side = session.weights.place_all(arrays, session.threads), session.target.guard_pages
    return {link: guarded_copy(array, side) if side else array for link, array in zip(wanted, packed, strict=True)}


def borrowed_checksums(weights: dict[Weight, Array], session: Session) -> dict[Weight, int]:
    return {link: checksum(x) for link, x in weights.items() if session.weights.is_borrowed(x)}


def compile_graph(
    graph: Graph, session: Session, digest: str | None = None, symbols: Symbols = (), route: str = ""
) -> VersionData:
    """Uses up `graph`. `digest`, `symbols` and `route` are for the version's key."""
    session.backend.optimize(graph)
    return compile_optimized(graph, session, digest, symbols, route)


def compile_optimized(
    graph: Graph, session: Session, digest: str | None = None, symbols: Symbols = (), route: str = ""
) -> VersionData:
    """As `compile_graph`, for a graph that has been through the passes."""
    weights: dict[Weight, Array] = {}
    compilation = session.backend.generate(
        graph, lambda links, plan: weights.update(place_weights(links, plan, session))
    )
    program, plan = compilation.program, compilation.plan
    checksums = borrowed_checksums(weights, session) if digest else {}
    key = VersionKey(Signature.of(graph), digest, symbols, route)
    graph.clear()  # Nodes form cycles, which would keep folded weights alive until the next collection.
    pool = session.backend.pool_image() if Service.POOL in program.links else b""
    session.stats.compilations += 1
    return VersionData(key, program, weights, len(compilation.launches), plan.arena_bytes, checksums, pool)
