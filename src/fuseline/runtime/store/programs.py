"""The disk cache for graphs whose weights come from no file: their code alone, which any weights of the kind can use.

The passes run in every process, since they fold the weights. The key is what they leave, without the weights' values.
"""

from __future__ import annotations

import hashlib
import pickle
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fuseline.cpu.kernel_cache import variant_of
from fuseline.cpu.launch.pool import shared_pool
from fuseline.errors import FuselineError
from fuseline.formats.fsl.container import Reader
from fuseline.passes.groups import FUSED
from fuseline.passes.memory import plan_memory
from fuseline.runtime.code_cache import VersionData, VersionKey
from fuseline.runtime.compiler import borrowed_checksums, compile_optimized, place_weights
from fuseline.runtime.fingerprint import fingerprint
from fuseline.runtime.signature import Signature
from fuseline.runtime.store import native, partitions

if TYPE_CHECKING:
    from fuseline.ir.graph import Graph
    from fuseline.runtime.code_cache import Symbols
    from fuseline.runtime.session import Session
    from fuseline.runtime.store.folder import Store


def recall_or_compile(store: Store, graph: Graph, session: Session, digest: str, symbols: Symbols) -> VersionData:
    """As `compile_graph`."""
    (backend := session.backend).optimize(graph)
    groups = (node for node in graph.walk() if node.kind == FUSED and 0 not in node.output.shape)
    variants = [variant_of(group, backend.kernels, session.target)[1] for group in groups]
    structure = hashlib.sha256(ascii((fingerprint(graph, with_weights=False), variants)).encode()).hexdigest()
    if (stored := _read(store, session, structure)) is None:
        data = compile_optimized(graph, session, digest, symbols)
        # In the place of each weight stands its link, which says which constant it is and how that is packed.
        links = {link: np.frombuffer(pickle.dumps(link), np.uint8) for link in data.weights}
        partitions.keep(session, replace(data, key=replace(data.key, digest=structure), weights=links, checksums={}))
        return data
    stand_ins = {link: pickle.loads(array.data) for link, array in stored.weights.items()}
    program = replace(stored.program, links=tuple(stand_ins.get(x, x) for x in stored.program.links))  # type: ignore[arg-type]
    weights = place_weights(program.links, plan_memory(graph, False), session)
    key = VersionKey(Signature.of(graph), digest, symbols)
    graph.clear()
    if stored.pool:
        shared_pool(session.threads, stored.pool)
    return replace(stored, key=key, program=program, weights=weights, checksums=borrowed_checksums(weights, session))


def _read(store: Store, session: Session, structure: str) -> VersionData | None:
    name = partitions.entry_name(session, structure)
    with suppress(OSError, FuselineError), store.open(name, is_public=False) as stream:
        reader = Reader.copying(stream, "the cached code")
        if reader.index.get("key") == name:  # In a shared folder another user could rename a file.
            ((_, _, read),) = native.read_versions(reader.index["native"]["versions"], reader)
            return read()
    return None
